"""NumPy arrays, including the bfloat16 of the ml_dtypes package."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from opkiln._adapters import Adapter, TensorInfo
from opkiln._errors import ArgumentError
from opkiln._graph.numpy_ops import NumPyOps, numpy_dtype
from opkiln._graph.plain_ops import PlainOps


class NumPyAdapter(Adapter):
    name = "numpy"
    tensor_name = "NumPy array"
    address = attrgetter("ctypes.data")

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def describe(self, tensor: Any, label: str) -> TensorInfo:
        if hasattr(tensor, "mask"):
            raise ArgumentError(f"{label} is a masked array, and its mask would be lost. Pass its .filled().")
        if not tensor.dtype.isnative:
            raise ArgumentError(f"{label} has another machine's byte order. Convert it with .astype().")
        read_only = None if tensor.flags.writeable else "is a read-only array"
        return TensorInfo(tensor.dtype.name, tensor.shape, tensor.strides, "cpu", read_only=read_only)

    def device(self, tensor: Any) -> str:
        return "cpu"

    def fingerprint(self, values: Sequence[Any]) -> Hashable:
        key: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is np.ndarray or kind is np.memmap:
                key += (value.dtype, value.shape, value.strides, value.flags.writeable)
            elif value is None or isinstance(value, float | int | str | np.number):
                key.append(kind)
            else:
                return None
        return tuple(key)

    def allocator(self, sizes: tuple[int, ...], dtype: str, device: str) -> Callable[[], Any]:
        return partial(np.empty, sizes, numpy_dtype(dtype))

    def plain_ops(self, device: str) -> PlainOps:
        return NumPyOps()

    def copy(self, tensor: Any) -> Any:
        return np.array(tensor, order="K")

    def to_numpy(self, tensor: Any) -> Any:
        return np.asarray(tensor, None if tensor.dtype.kind in "iub" else np.float64)

    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        return NumPyOps().fresh(values, dtype)

    def _view(self, flat: Any, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return np.lib.stride_tricks.as_strided(flat[offset:], sizes, [stride * flat.itemsize for stride in strides])
