"""What composites ask of any framework's tensors, in plain Python that torch.compile can trace."""

import sys
from typing import Any

_CHUNK_LOGITS = 1 << 24
_FEWEST_CHUNK_ROWS = 64  # below this, the matrix products lose their speed


def dtype_name(dtype: Any) -> str:
    """As NumPy spells it, from a name or from a framework's dtype."""
    return (dtype.__name__ if isinstance(dtype, type) else str(dtype)).rpartition(".")[2].lower()


def is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def is_autocast(tensor: Any) -> bool:
    return is_torch(tensor) and not tensor.is_meta and sys.modules["torch"].is_autocast_enabled(tensor.device.type)


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing the class takes a second


def chunks_of(rows: int, classes: int, size: int | None) -> list[slice]:
    """At least one. By default they are of equal size, so that the last is not a sliver."""
    if size is None:
        count = max(1, -(-rows // max(_FEWEST_CHUNK_ROWS, _CHUNK_LOGITS // max(classes, 1))))
        size = max(1, -(-rows // count))
    return [slice(first, first + size) for first in range(0, max(rows, 1), size)]
