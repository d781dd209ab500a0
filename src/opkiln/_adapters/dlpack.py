"""Calls templates/scan.c on tensors whose type offers DLPack's C exchange API."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

_POINTER = ctypes.c_void_p
_SCAN = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_ssize_t, _POINTER, _POINTER, _POINTER)
_CAPSULE_POINTER = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)


class _ExchangeAPI(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("earlier_members", _POINTER * 4),
        ("dltensor_from_py_object_no_sync", _POINTER),
    )


def scanner(tensor_type: type, okl_scan: int | None) -> Callable[[list[Any]], Any] | None:
    """Takes a list of such tensors to their addresses, followed by a digest of their forms; or to None."""
    capsule = getattr(tensor_type, "__dlpack_c_exchange_api__", None)
    if not okl_scan or type(capsule).__name__ != "PyCapsule":
        return None
    unwrap = _CAPSULE_POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))
    api = _ExchangeAPI.from_address(unwrap(capsule, b"dlpack_exchange_api"))
    view_of = api.dltensor_from_py_object_no_sync
    if api.major != 1 or not view_of:
        return None
    item, run = ctypes.cast(ctypes.pythonapi.PyList_GetItem, _POINTER), _SCAN(okl_scan)

    def scan(tensors: list[Any]) -> Any:
        words = np.empty(len(tensors) + 1, np.int64)
        try:
            return None if run(tensors, len(tensors), item, view_of, words.ctypes.data) else words
        except (RuntimeError, BufferError, TypeError):  # a tensor that DLPack cannot describe
            return None

    return scan
