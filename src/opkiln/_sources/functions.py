"""A library's extern "C" functions, called with tensors, arrays and numbers as their prototypes say."""

import ctypes
import numbers
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opkiln._errors import ArgumentError
from opkiln._graph.shapes import is_dense
from opkiln._runtime.adapter import Adapter, adapter_for, type_name
from opkiln._sources import prototypes
from opkiln._sources.prototypes import Parameter, Prototype

_REALS = (ctypes.c_float, ctypes.c_double)
# C has no types for these, so its code handles their bits as integers.
_HELD_AS = {"uint8": ("bool", "float8", "float4"), "uint16": ("float16", "bfloat16")}


class Function:
    """Set `argtypes` and `restype`, as in ctypes, where the prototype is not known."""

    def __init__(self, name: str, address: Any, prototype: Prototype | None, device_type: str) -> None:
        self.__name__, self._call, self._device_type = name, address, device_type
        self._parameters: list[Parameter] | None
        self._call.restype, self._parameters = prototype or (None, None)

    def __repr__(self) -> str:
        return f"<C function {self.__name__}>"

    @property
    def restype(self) -> Any:
        return self._call.restype

    @restype.setter
    def restype(self, ctype: Any) -> None:
        self._call.restype = ctype

    @property
    def argtypes(self) -> list[Any] | None:
        return None if self._parameters is None else [each.ctype for each in self._parameters]

    @argtypes.setter
    def argtypes(self, ctypes_: Sequence[Any]) -> None:
        self._parameters = [Parameter(f"argument {number}", each) for number, each in enumerate(ctypes_, 1)]

    def __call__(self, *values: Any) -> Any:
        if self._parameters is None:
            raise ArgumentError(
                f"{self.__name__}'s prototype cannot be read from the sources. It takes a struct, `...` or an unusual "
                "type, or no compiler has described it and a macro, typedef or #if leaves it in doubt. "
                "Set its argtypes and restype, as in ctypes."
            )
        if len(values) != len(self._parameters):
            raise ArgumentError(f"{self.__name__} takes {len(self._parameters)} arguments, but got {len(values)}.")
        written: list[tuple[Adapter, Any]] = []
        try:
            passed = [self._converted(*each, written) for each in zip(self._parameters, values, strict=True)]
        except ArgumentError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        for adapter, tensor in written:
            adapter.mark_written([tensor])
        return self._call(*passed)

    def _converted(self, parameter: Parameter, value: Any, written: list[tuple[Adapter, Any]]) -> Any:
        name, ctype = parameter.name, parameter.ctype
        if isinstance(value, ctype):
            return value
        if ctype is ctypes.c_void_p and hasattr(value, "shape"):
            return ctype(self._address(parameter, value, written))
        if ctype in prototypes.NUMBERS:
            if not isinstance(value, numbers.Real if ctype in _REALS else numbers.Integral):
                raise ArgumentError(f"{name} must be {'a number' if ctype in _REALS else 'an integer'}, not {value!r}.")
            if ctype not in _REALS and ctype(value).value != value:
                raise ArgumentError(f"{name} is {value}, which does not fit in {ctypes.sizeof(ctype) * 8} bits.")
            return ctype(value)
        if isinstance(value, str | bytes) and parameter.is_written:
            raise ArgumentError(f"{name} is not a pointer to const, and a string may not change. Pass a ctypes buffer.")
        if isinstance(value, str) and parameter.dtype not in (None, "int8", "uint8"):
            raise ArgumentError(f"{name} points to {parameter.dtype}, not to text.")
        try:
            return ctype.from_param(value.encode() if isinstance(value, str) else value)
        except TypeError:
            wanted = "a tensor, an array, an address or None" if ctype is ctypes.c_void_p else ctype.__name__
            raise ArgumentError(f"{name} must be {wanted}, not {type_name(value)}.") from None

    def _address(self, parameter: Parameter, tensor: Any, written: list[tuple[Adapter, Any]]) -> int:
        name = parameter.name
        adapter = adapter_for(tensor, name)
        info = adapter.describe(tensor, name)
        if info.plain_only:
            raise ArgumentError(f"{name} {info.plain_only}.")
        if info.staged:
            raise ArgumentError(f"{name} is being traced, and has no address. Call this outside compiled code.")
        if (dtype := parameter.dtype) and dtype != info.dtype and not info.dtype.startswith(_HELD_AS.get(dtype, ())):
            raise ArgumentError(f"{name} points to {dtype}, but the tensor is {info.dtype}.")
        if info.device.partition(":")[0] not in ("cpu", self._device_type):
            raise ArgumentError(f"{name} is on {info.device}, but the library is for {self._device_type}.")
        item_size = _item_size(info.dtype, name)
        if not is_dense(info.sizes, info.strides, item_size):
            raise ArgumentError(f"{name} is not contiguous, and a pointer carries no strides. Pass a contiguous copy.")
        if parameter.is_written:
            if info.read_only and not info.needs_gradient:
                raise ArgumentError(f"{name} is not a pointer to const, but {info.read_only}.")
            written.append((adapter, tensor))
        adapter.check_memory(tensor, name)
        address = adapter.address(tensor)
        if dtype and address % item_size and 0 not in info.sizes:
            raise ArgumentError(f"{name} does not start at a multiple of {item_size} bytes, as C needs. Pass a copy.")
        return address


def _item_size(dtype: str, name: str) -> int:
    """Any dtype of any framework may be passed as `void *`, and the first number in its name is its bits."""
    if bits := re.search(r"\d+", dtype):
        return max(int(bits[0]) // 8, 1)
    if dtype != "bool":
        raise ArgumentError(f"{name} has the dtype {dtype}, which means nothing to C. Convert it to numbers.")
    return 1


class Functions:
    """What `load_sources` returns. Its attributes are the library's extern "C" functions."""

    def __init__(
        self, name: str, file: Path, handle: ctypes.CDLL, find: Callable[[str], Prototype | None], device_type: str
    ) -> None:
        self.__name__, self.__file__ = name, str(file)
        self.__handle, self.__find, self.__device_type = handle, find, device_type

    def __repr__(self) -> str:
        return f"<opkiln library {self.__name__} from {self.__file__}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Functions__")):
            raise AttributeError(name)
        try:
            address = self.__handle[name]
        except AttributeError:
            raise AttributeError(
                f'{self.__name__} exports no function {name!r}. It must not be static, and in C++ it needs extern "C".'
            ) from None
        setattr(self, name, function := Function(name, address, self.__find(name), self.__device_type))
        return function
