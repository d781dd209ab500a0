"""NumPy arrays, including the bfloat16 of the ml_dtypes package."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from opkiln._errors import ArgumentError
from opkiln._graph.evaluate import PlainOps
from opkiln._runtime.adapter import Adapter, TensorInfo
from opkiln._runtime.descriptors import DTYPE_CODES
from opkiln._runtime.tables import Maker, View

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "round": np.rint,
    "stop_gradient": np.asarray,
}
_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "amax": np.maximum, "amin": np.minimum}


def _round_to_bfloat16(value: Any) -> Any:
    """NumPy itself has no such type, and an op may cast to it whatever its arguments are."""
    single = np.asarray(value, np.float32)
    bits = single.view(np.uint32).astype(np.uint64)
    rounded = np.asarray((bits + 0x7FFF + (bits // 0x10000 % 2)) // 0x10000 * 0x10000).astype(np.uint32)
    return np.where(np.isnan(single), single, rounded.view(np.float32))


def _dtype(name: str) -> Any:
    if name != "bfloat16":
        return np.dtype(name)
    from ml_dtypes import bfloat16

    return np.dtype(bfloat16)


class NumPyOps(PlainOps):
    def scalar(self, value: float, dtype: str) -> Any:
        return np.array(value, dtype)

    def arange(self, count: int) -> Any:
        return np.arange(count, dtype=np.int64)

    def astype(self, value: Any, dtype: str) -> Any:
        return _round_to_bfloat16(value) if dtype == "bfloat16" else np.asarray(value).astype(dtype, copy=False)

    def apply(self, op: str, *values: Any) -> Any:
        return (_FUNCTIONS.get(op) or getattr(np, op))(*values)

    def reduce(self, op: str, value: Any, axes: tuple[int, ...], identity: float) -> Any:
        return _REDUCERS[op].reduce(value, axes, keepdims=True, initial=identity)

    def broadcast(self, value: Any, sizes: tuple[int, ...]) -> Any:
        return np.broadcast_to(value, sizes)

    def concatenate(self, values: Sequence[Any]) -> Any:
        return np.concatenate(values, -1)

    def fresh(self, value: Any, dtype: str) -> Any:
        with np.errstate(all="ignore"):
            return np.array(value, _dtype(dtype), order="C")

    def is_visibly_false(self, condition: Any) -> bool:
        return not np.all(condition)


_CODES = {np.dtype(name): code for name, code in DTYPE_CODES.items() if name != "bfloat16"}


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

    def _read(self, tensor: Any) -> View | None:
        if type(tensor) is not np.ndarray or tensor.dtype not in _CODES:
            return super()._read(tensor)
        geometry = tensor.ctypes.data, tensor.shape, tensor.strides, 1
        return _CODES[tensor.dtype], 0, *geometry, False, not tensor.flags.writeable

    def _maker(self, dtype: str, device: str) -> Maker:
        kind = _dtype(dtype)
        return (lambda sizes, strides: np.empty(sizes, kind),)

    def allocator(self, sizes: tuple[int, ...], dtype: str, device: str) -> Callable[[], Any]:
        return partial(np.empty, sizes, _dtype(dtype))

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
