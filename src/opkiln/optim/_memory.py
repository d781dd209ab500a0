"""Allocates optimizer state so that a step streams through it well: together, and on huge pages."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opkiln import _machine

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64


def _is_plain_cpu(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


def _huge_storage(size: int) -> torch.UntypedStorage:
    storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
    if size >= _HUGE_PAGE:
        _machine.prefer_huge_pages(storage.data_ptr(), size)
    return storage


def _empty_like(params: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype]) -> Iterator[torch.Tensor]:
    """Small tensors lie side by side in one slab, but each has a storage of its own, and is saved alone."""
    sizes = [param.numel() * dtype.itemsize for param, dtype in zip(params, dtypes, strict=True)]
    room = [
        size + -size % _ALIGNMENT if _is_plain_cpu(param) and size < _HUGE_PAGE else 0
        for param, size in zip(params, sizes, strict=True)
    ]
    slab, used = _huge_storage(sum(room)), 0
    for param, dtype, size, taken in zip(params, dtypes, sizes, room, strict=True):
        if _is_plain_cpu(param):
            storage = slab[used : used + size] if taken else _huge_storage(size)
            strides = param.stride() if param.is_contiguous() else torch.empty_like(param, device="meta").stride()
            yield torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, param.shape, strides)
        else:
            yield torch.empty_like(param, dtype=dtype)
        used += taken


def new_state(
    params: Sequence[torch.Tensor], dtypes: Sequence[torch.dtype], values: Sequence[Any]
) -> list[torch.Tensor]:
    """A tensor laid out like each parameter, holding a value: a number, or a copy of a tensor."""
    with torch.no_grad():
        return [
            tensor.copy_(value)
            if isinstance(value, torch.Tensor)
            else tensor.fill_(complex(value, value) if tensor.is_complex() else value)
            for tensor, value in zip(list(_empty_like(params, dtypes)), values, strict=True)
        ]
