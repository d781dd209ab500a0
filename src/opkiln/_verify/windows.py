"""Strided views of a framework's dense tensors, so that the first-use check needs none of the framework's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opkiln._dtypes import SIZES
from opkiln._graph.shapes import dense_strides
from opkiln._runtime.adapter import Adapter, Device, TensorInfo


class _Place(NamedTuple):
    dtype: str
    device: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # these and the offset count elements
    offset: int = 0


class Window:
    def __init__(self, whole: Any, place: _Place) -> None:
        self.whole, self.place = whole, place


class WindowAdapter(Adapter):
    tensor_name = "window"

    def __init__(self, inner: Adapter) -> None:
        self.name = f"windows on {inner.name}"
        self._inner = inner

    def owns(self, value: object) -> bool:
        return isinstance(value, Window)

    def describe(self, tensor: Window, label: str) -> TensorInfo:
        dtype, device, sizes, strides, _ = tensor.place
        return TensorInfo(dtype, sizes, tuple(stride * SIZES[dtype] for stride in strides), device)

    def address(self, tensor: Window) -> int:
        return self._inner.address(tensor.whole) + tensor.place.offset * SIZES[tensor.place.dtype]

    def allocator(self, sizes: tuple[int, ...], dtype: str, device: str) -> Callable[[], Window]:
        allocate = self._inner.allocator(sizes, dtype, device)
        return lambda: Window(allocate(), _Place(dtype, device, sizes, dense_strides(sizes, 1)))

    def plain_ops(self, device: str) -> NoReturn:
        raise AssertionError("the first-use check runs only kernels")

    def to_numpy(self, tensor: Window) -> Any:
        flat, place = np.ascontiguousarray(self._inner.to_numpy(tensor.whole)).reshape(-1), tensor.place
        strides = [stride * flat.itemsize for stride in place.strides]
        return np.lib.stride_tricks.as_strided(flat[place.offset :], place.sizes, strides)

    def from_numpy(self, values: Any, dtype: str, device: str) -> Window:
        place = _Place(dtype, device, values.shape, dense_strides(values.shape, 1))
        return Window(self._inner.from_numpy(values, dtype, device), place)

    def open_device(self, device: str) -> Device:
        return self._inner.open_device(device)

    def _view(self, flat: Window, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Window:
        return Window(flat.whole, flat.place._replace(sizes=tuple(sizes), strides=tuple(strides), offset=offset))
