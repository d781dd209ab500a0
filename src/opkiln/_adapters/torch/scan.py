"""Calls templates/scan.c, which needs torch's DLPack exchange API and the places of a few of its fields.

torch promises nothing about those places, so they are found by looking for known values in sample tensors.
If one is not found there is no matcher, and tensors are asked from Python.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

_POINTER = ctypes.c_void_p
_SCAN = ctypes.PYFUNCTYPE(ctypes.c_int64)  # converting declared arguments would cost more than scanning two tensors
_CAPSULE_POINTER = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)
# How far to look. A storage's context, a little after its memory, is often the same address.
_TENSOR_BYTES, _STORAGE_BYTES, _MEMORY_BYTES = 176, 80, 24


class _ExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier_members", _POINTER * 4),
        ("dltensor_from_py_object_no_sync", _POINTER),
    )


class _Places(NamedTuple):
    """Offsets in bytes, in the order of scan.c."""

    type_at: int
    tensor_at: int
    keys_at: int
    storage_at: int
    memory_at: int
    size_at: int


def _view_function() -> int | None:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    unwrap = _CAPSULE_POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))
    api = _ExchangeAPI.from_address(unwrap(capsule, b"dlpack_exchange_api"))
    return api.dltensor_from_py_object_no_sync if api.major == 1 else None


def _keys(tensor: Any) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def _places(sample: Any) -> _Places:
    """Raises ValueError unless each value is in exactly one place."""

    def place(value: int, start: int, size: int) -> int:
        [found] = [8 * n for n, word in enumerate((ctypes.c_uint64 * (size // 8)).from_address(start)) if word == value]
        return found

    storage, header = sample.untyped_storage(), torch._C.TensorBase.__basicsize__
    return _Places(
        place(id(type(sample)), id(sample), header),
        place(sample._cdata, id(sample), header),
        place(_keys(sample), sample._cdata, _TENSOR_BYTES),
        place(storage._cdata, sample._cdata, _TENSOR_BYTES),
        place(storage.data_ptr(), storage._cdata, _MEMORY_BYTES),
        place(storage.nbytes(), storage._cdata, _STORAGE_BYTES),
    )


@cache
def _setup() -> Any:
    """scan.c's `torch_setup`, or None."""
    if not (view_of := _view_function()):
        return None
    try:
        with torch.inference_mode(False):  # an inference tensor lacks some of the plain keys
            plain, other = (torch.empty(size, dtype=torch.int16, device="cpu") for size in (1237, 4321))
            [places] = {_places(plain), _places(torch._neg_view(other[3:]))}
    except (AttributeError, ValueError):
        return None
    item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, _POINTER).value
    words = item, view_of, id(torch.Tensor), id(torch.nn.Parameter), _keys(plain), *places
    return (ctypes.c_uint64 * len(words))(*words)


def matcher(
    tensors: list[Any], okl_scan: int | None, is_watched: Callable[[], bool]
) -> Callable[[list[Any]], Any] | None:
    """As `Adapter._matcher`, for plain CPU tensors that need no gradient."""
    if not okl_scan or (setup := _setup()) is None:
        return None
    scan, count, room = _SCAN(okl_scan), ctypes.c_ssize_t(len(tensors)), ctypes.c_int64 * len(tensors)
    as_object, grad_enabled = ctypes.py_object, torch.is_grad_enabled
    if not (expected := scan(setup, as_object(tensors), count, room())):
        return None

    def match(others: list[Any]) -> Any:
        addresses = room()
        try:
            if is_watched() or scan(setup, as_object(others), count, addresses) != expected:
                return None
        except (RuntimeError, BufferError, TypeError):  # a tensor that DLPack cannot describe
            return None
        if grad_enabled():
            for tensor in others:  # any() takes twice as long
                if tensor.requires_grad:
                    return None
        return addresses

    return match
