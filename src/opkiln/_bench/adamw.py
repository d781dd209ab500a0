"""One AdamW step over a list of tensors, beside each of torch's forms of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opkiln import _settings, optim
from opkiln._bench import Row
from opkiln._bench.devices import Device

_PASSES = 7  # the gradient is read, and the parameter and both moments are read and written
_MOST_COMPILED = 200  # torch.compile unrolls the list, and takes minutes over a longer one


def _step(kind: Callable[..., Any], lengths: Sequence[int], dtype: torch.dtype, device: str, **form: bool) -> Any:
    torch.manual_seed(0)
    params = [torch.randn(length, device=device).to(dtype).requires_grad_() for length in lengths]
    for param in params:
        param.grad = torch.randn_like(param)
    return kind(params, lr=1e-3, weight_decay=0.01, **form).step


def measure(lists: Mapping[str, Sequence[int]], dtypes: Sequence[str], with_compile: bool, device: Device) -> list[Row]:
    """State has the parameters' dtype everywhere, so that every rival moves the same bytes."""
    rows = []
    with device.kernels_of("adam_step"):
        for label, lengths in lists.items():
            _settings.announce(f"timing AdamW at {label}")
            for name in dtypes:
                data = (lengths, getattr(torch, name), device.name)
                traffic = _PASSES * sum(lengths) * data[1].itemsize
                rivals = {
                    "opkiln": _step(optim.AdamW, *data),
                    "eager": _step(torch.optim.AdamW, *data, foreach=True),
                    "fused": _step(torch.optim.AdamW, *data, fused=True),
                    "copy": device.copy_of(traffic),
                }
                if with_compile and len(lengths) <= _MOST_COMPILED:
                    torch.compiler.reset()
                    rivals["compiled"] = torch.compile(_step(torch.optim.AdamW, *data))
                # An optimizer counts its steps on the host, which a graph would leave out.
                rows.append(Row("AdamW", label, name, "step", device.race(rivals, recordable=False), traffic))
    return rows
