"""Refuses in-place arguments that share memory with themselves or with another argument."""

from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from opkiln._adapters import TensorInfo
from opkiln._dtypes import SIZES
from opkiln._errors import ArgumentError

_MOST_WORK: Any = 100_000  # for NumPy's exact test, which is exponential at worst


def span(info: TensorInfo) -> tuple[int, int]:
    """The bytes that a tensor reaches, relative to its address."""
    if 0 in info.sizes:
        return 0, 0
    reaches = [stride * (size - 1) for size, stride in zip(info.sizes, info.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + SIZES[info.dtype]


def check_self_overlap(info: TensorInfo, label: str) -> None:
    reach = SIZES[info.dtype]
    for stride, size in sorted((abs(stride), size) for stride, size in zip(info.strides, info.sizes, strict=True)):
        if size > 1 and stride < reach and 0 not in info.sizes:
            raise ArgumentError(
                f"{label} is written in place, but its elements share memory, as in an expanded tensor. "
                "Pass a contiguous copy."
            )
        reach += stride * (size - 1)


def _stand_in(info: TensorInfo, address: int) -> Any:
    """An array at that address, for NumPy's arithmetic on strides. It is never read."""
    interface = {"shape": info.sizes, "strides": info.strides, "typestr": f"|V{SIZES[info.dtype]}"}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (address, True), "version": 3}))


class OverlapCheck:
    """Made once for some tensors' shapes, and run on their addresses at every call."""

    def __init__(self, infos: Sequence[TensorInfo], written: Sequence[bool], label: Callable[[int], str]) -> None:
        self._infos = infos
        self._written = written
        self._label = label
        self._spans = [(n, *span(info)) for n, info in enumerate(infos) if 0 not in info.sizes]

    @cached_property
    def _table(self) -> Any:
        return np.array([(*each, self._written[each[0]]) for each in self._spans], np.int64).reshape(-1, 4).T

    def _writers_stand_apart(self, addresses: Any) -> bool:
        """The usual case, decided for thousands of tensors at once."""
        numbers, low, high, is_written = self._table
        addresses = addresses[numbers]
        order = np.argsort(addresses + low, kind="stable")
        starts, ends, writes = (addresses + low)[order], (addresses + high)[order], is_written[order] > 0
        meets_earlier = starts[1:] < np.maximum.accumulate(ends)[:-1]
        meets_next = starts[1:] < ends[:-1]
        return not ((meets_earlier & writes[1:]) | (meets_next & writes[:-1])).any()

    def __call__(self, addresses: Any) -> None:
        """`addresses` are a list, or for many tensors an array."""
        if isinstance(addresses, np.ndarray):
            if self._writers_stand_apart(addresses):
                return
            addresses = addresses.tolist()
        ranges = sorted([(addresses[n] + low, addresses[n] + high, n) for n, low, high in self._spans])
        # The earlier ranges that may reach this one. Readers may overlap each other freely.
        writers: list[tuple[int, int]] = []
        readers: list[tuple[int, int]] = []
        reach = 0
        for start, end, n in ranges:
            if start >= reach:
                writers, readers = [], []
            elif self._written[n]:
                writers, readers = ([each for each in some if each[0] > start] for some in (writers, readers))
                for _, other in writers + readers:
                    self._check_exactly(n, other, addresses)
            else:
                writers = [each for each in writers if each[0] > start]
                for _, other in writers:
                    self._check_exactly(other, n, addresses)
            (writers if self._written[n] else readers).append((end, n))
            reach = max(reach, end)

    def _check_exactly(self, written: int, other: int, addresses: Sequence[int]) -> None:
        """Columns of one matrix interleave without sharing a byte."""
        first, second = (_stand_in(self._infos[n], addresses[n]) for n in (written, other))
        if np.may_share_memory(first, second, _MOST_WORK):
            raise ArgumentError(
                f"{self._label(written)} is written in place, but shares memory with {self._label(other)}. "
                "Pass a copy of one of them."
            )
