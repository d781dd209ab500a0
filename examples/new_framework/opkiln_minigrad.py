"""Lets every op take minigrad's tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import minigrad
import ml_dtypes
import numpy as np

from opkiln.adapter import Adapter, Device, PlainOps, Recording, TensorInfo, adapter_for


class MinigradOps(type(adapter_for(np.empty(0)).plain_ops("cpu"))):
    """minigrad's functions are NumPy's. A real framework supplies each method of PlainOps."""

    def __init__(self, device: str) -> None:
        self._device = device

    def fresh(self, value: Any, dtype: str) -> Any:
        return minigrad.tensor(super().fresh(value, dtype), self._device)


class MinigradDevice(Device):
    chip = "toy1"
    cores = 4

    def __init__(self, name: str) -> None:
        self._name = name

    def made_current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stream(self) -> int:
        return minigrad.streams[self._name]


class MinigradAdapter(Adapter):
    name = "minigrad"
    tensor_name = "minigrad tensor"

    def owns(self, value: object) -> bool:
        return isinstance(value, minigrad.Tensor)

    def describe(self, tensor: Any, label: str) -> TensorInfo:
        return TensorInfo(tensor.dtype.name, tensor.shape, tensor.strides, tensor.place, tensor.tracked)

    def address(self, tensor: Any) -> int:
        return int(tensor.ctypes.data)

    def allocator(self, sizes: tuple[int, ...], dtype: str, device: str) -> Callable[[], Any]:
        return lambda: minigrad.tensor(np.empty(sizes, getattr(ml_dtypes, dtype, dtype)), device)

    def plain_ops(self, device: str) -> PlainOps:
        return MinigradOps(device)

    def to_numpy(self, tensor: Any) -> Any:
        return np.array(tensor, None if tensor.dtype.kind in "iub" else np.float64)

    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        return minigrad.tensor(np.array(values, getattr(ml_dtypes, dtype, dtype), order="C"), device)

    def record(self, recording: Recording, tensors: Sequence[Any], scalars: Sequence[Any]) -> Sequence[Any]:
        results, kept = recording.forward(tensors, scalars)
        for result in results:
            result.tracked = True
        minigrad.tape.append((tensors, results, lambda cotangents: recording.backward(kept, cotangents, scalars)))
        return results

    def open_device(self, device: str) -> Device:
        return MinigradDevice(device) if device in minigrad.streams else super().open_device(device)
