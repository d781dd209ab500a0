"""Calls templates/scan.c, which needs torch's DLPack exchange API and the places of a few of its fields.

torch promises nothing about those places, so they are found by looking for known values in sample tensors.
Unless each is in exactly one place there is no matcher, and tensors are asked from Python.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_POINTER = ctypes.c_void_p
_SCAN = ctypes.PYFUNCTYPE(ctypes.c_int64)  # converting declared arguments would cost more than scanning two tensors
_CAPSULE_POINTER = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)
_TENSOR_BYTES, _STORAGE_BYTES = 176, 80  # how far to look into a TensorImpl and a StorageImpl


class _ExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier_members", _POINTER * 4),
        ("dltensor_from_py_object_no_sync", _POINTER),
    )


def _view_function() -> int | None:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    unwrap = _CAPSULE_POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))
    api = _ExchangeAPI.from_address(unwrap(capsule, b"dlpack_exchange_api"))
    return api.dltensor_from_py_object_no_sync if api.major == 1 else None


def _keys(tensor: Any) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def _candidates(sample: Any) -> list[set[int]]:
    """For each of scan.c's offsets, the places that hold the right value."""

    def holding(value: int, start: int, size: int) -> set[int]:
        return {8 * n for n, word in enumerate((ctypes.c_uint64 * (size // 8)).from_address(start)) if word == value}

    storage, header = sample.untyped_storage(), torch._C.TensorBase.__basicsize__
    return [
        holding(id(type(sample)), id(sample), header),
        holding(sample._cdata, id(sample), header),
        holding(_keys(sample), sample._cdata, _TENSOR_BYTES),
        holding(storage._cdata, sample._cdata, _TENSOR_BYTES),
        holding(storage.data_ptr(), storage._cdata, _STORAGE_BYTES),
        holding(storage.nbytes(), storage._cdata, _STORAGE_BYTES),
    ]


@cache
def _setup() -> Any:
    """scan.c's `torch_setup`, or None."""
    if not (view_of := _view_function()):
        return None
    with torch.inference_mode(False):  # an inference tensor lacks some of the plain keys
        plain = torch.empty(1237, dtype=torch.int16, device="cpu")
        unlike = torch._neg_view(plain.new_empty(0).set_(plain.untyped_storage()[64:998])[3:])
    try:
        places = [first & second for first, second in zip(_candidates(plain), _candidates(unlike), strict=True)]
    except AttributeError:
        return None
    if any(len(each) != 1 for each in places):
        return None
    item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, _POINTER).value or 0
    words = [item, view_of, id(torch.Tensor), id(torch.nn.Parameter), _keys(plain), *map(min, places)]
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
