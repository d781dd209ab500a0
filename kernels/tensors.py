"""What composites ask of any framework's tensors, in plain Python that torch.compile can trace."""

import sys
from typing import Any


def dtype_name(dtype: Any) -> str:
    """As NumPy spells it, from a name or from a framework's dtype."""
    return (dtype.__name__ if isinstance(dtype, type) else str(dtype)).rpartition(".")[2].lower()


def is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def is_autocast(tensor: Any) -> bool:
    return is_torch(tensor) and not tensor.is_meta and sys.modules["torch"].is_autocast_enabled(tensor.device.type)
