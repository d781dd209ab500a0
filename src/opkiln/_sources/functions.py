"""A library's extern "C" functions, called with tensors, arrays and numbers as their prototypes say."""

import ctypes
import numbers
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._adapters import Adapter, adapter_for
from opkiln._errors import ArgumentError
from opkiln._runtime.arguments import type_name
from opkiln._runtime.layout import dense_strides
from opkiln._sources import scan

_NUMBERS: dict[str, Any] = {
    **{f"{u}int{bits}_t": getattr(ctypes, f"c_{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: getattr(ctypes, f"c_{name}") for name in ("float", "double", "bool", "short", "int", "long", "size_t")},
    **{f"unsigned {name}": getattr(ctypes, f"c_u{name}") for name in ("short", "int", "long")},
    "long long": ctypes.c_longlong,
    "unsigned long long": ctypes.c_ulonglong,
    "unsigned": ctypes.c_uint,
    "signed char": ctypes.c_int8,
    "unsigned char": ctypes.c_uint8,
    "char": ctypes.c_byte,
    "_Bool": ctypes.c_bool,
    "ssize_t": ctypes.c_ssize_t,
    "ptrdiff_t": ctypes.c_ssize_t,
    "intptr_t": ctypes.c_ssize_t,
    "uintptr_t": ctypes.c_size_t,
    **dict.fromkeys(("cudaError_t", "hipError_t", "aclError"), ctypes.c_int),
    **dict.fromkeys(("cudaStream_t", "hipStream_t", "aclrtStream", "sdaaStream_t", "cnrtQueue_t"), ctypes.c_void_p),
    "GM_ADDR": ctypes.c_void_p,
}
_DTYPES = {"float": "float32", "double": "float64", "bool": "bool", "int": "int32", "long": "int64"}
_DTYPES |= {"long long": "int64", "int32_t": "int32", "int64_t": "int64", "half": "float16", "__half": "float16"}
_DTYPES |= dict.fromkeys(("__nv_bfloat16", "nv_bfloat16", "__hip_bfloat16", "bfloat16_t"), "bfloat16")
_DTYPES |= {"short": "int16", "int16_t": "int16"}
_NOISE = re.compile(r'extern\s*"C"|__attribute__\s*\(\(.*?\)\)+|\bstd::|\b(extern|volatile|_*restrict_*|__host__)\b')
_REALS = (ctypes.c_float, ctypes.c_double)


class Parameter(NamedTuple):
    name: str
    ctype: Any
    dtype: str | None = None  # that a tensor must have
    is_written: bool = False


def _parameter(text: str, number: int) -> Parameter | None:
    is_pointer = bool(re.search(r"[*&\[]", text))
    is_const = bool(re.search(r"\bconst\b", re.split(r"[*&\[]", text)[0]))
    words = [word for word in re.findall(r"[\w:]+", re.sub(r"\[.*|=.*", "", text)) if word != "const"]
    is_named = len(words) > 1 and " ".join(words) not in _NUMBERS
    name = repr(words.pop()) if is_named else f"argument {number}"
    kind = re.sub(r"(long|short) int$", r"\1", " ".join(words))
    if is_pointer:
        dtype = _DTYPES.get(kind) if len(re.findall(r"[*&\[]", text)) == 1 else None
        return Parameter(name, ctypes.c_void_p, dtype, not is_const)
    return Parameter(name, _NUMBERS[kind], None, kind == "GM_ADDR") if kind in _NUMBERS else None


def prototype(name: str, texts: Sequence[str]) -> tuple[Any, list[Parameter]] | None:
    """The result's type and the parameters, if the sources define the function plainly, and in one way."""
    found = []
    definition = re.compile(rf"\b{re.escape(name)}\s*\(([^()]*)\)\s*(?:noexcept\s*)?\{{")
    for text in texts:
        text = re.sub(r"^\s*#.*", ";", scan.code(text), flags=re.MULTILINE)
        for each in definition.finditer(text):
            before = _NOISE.sub(" ", re.split(r"[;{}]", text[max(each.start() - 300, 0) : each.start()])[-1])
            # An export macro may come first.
            result = _parameter(re.sub(r"^\s*[A-Z][A-Z\d_]*\s+(?=\w)", "", before) + " result", 0)
            listed = [] if each[1].strip() in ("", "void") else _NOISE.sub(" ", each[1]).split(",")
            parameters = [_parameter(text, number) for number, text in enumerate(listed, 1)]
            if None in parameters or not (result or before.split()[-1:] == ["void"]):
                return None
            is_text = re.search(r"\bconst\s+char\s*\*\s*$", before)
            found.append((ctypes.c_char_p if is_text else result and result.ctype, list(filter(None, parameters))))
    return found[0] if found and all(each == found[0] for each in found) else None


class Function:
    """Set `argtypes` and `restype`, as in ctypes, where the prototype cannot be read from the source."""

    def __init__(self, name: str, address: Any, texts: Sequence[str], device_type: str) -> None:
        self.__name__, self._call, self._device_type = name, address, device_type
        self._parameters: list[Parameter] | None
        self._call.restype, self._parameters = prototype(name, texts) or (None, None)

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
                f"{self.__name__}'s prototype cannot be read from the sources, as with a macro, a typedef or a struct. "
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
        if ctype in _NUMBERS.values() and ctype is not ctypes.c_void_p:
            if not isinstance(value, numbers.Real if ctype in _REALS else numbers.Integral):
                raise ArgumentError(f"{name} must be {'a number' if ctype in _REALS else 'an integer'}, not {value!r}.")
            if ctype not in _REALS and ctype(value).value != value:
                raise ArgumentError(f"{name} is {value}, which does not fit in {ctypes.sizeof(ctype) * 8} bits.")
            return ctype(value)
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
        if parameter.dtype not in (None, info.dtype):
            raise ArgumentError(f"{name} points to {parameter.dtype}, but the tensor is {info.dtype}.")
        if info.device.partition(":")[0] not in ("cpu", self._device_type):
            raise ArgumentError(f"{name} is on {info.device}, but the library is for {self._device_type}.")
        if not is_dense(info.sizes, info.strides, tensor.itemsize):
            raise ArgumentError(f"{name} is not contiguous, and a pointer carries no strides. Pass a contiguous copy.")
        if parameter.is_written:
            if info.read_only and not info.needs_gradient:
                raise ArgumentError(f"{name} is not a pointer to const, but {info.read_only}.")
            written.append((adapter, tensor))
        adapter.check_memory(tensor, name)
        return adapter.addresses([tensor])[0]


def is_dense(sizes: Sequence[int], strides: Sequence[int], item_size: int) -> bool:
    dense = dense_strides(sizes, item_size)
    return 0 in sizes or all(size == 1 or a == b for size, a, b in zip(sizes, strides, dense, strict=True))


class Functions:
    """What `load_sources` returns. Its attributes are the library's extern "C" functions."""

    def __init__(self, name: str, file: Path, handle: ctypes.CDLL, texts: Sequence[str], device_type: str) -> None:
        self.__name__, self.__file__ = name, str(file)
        self.__handle, self.__texts, self.__device_type = handle, texts, device_type

    def __repr__(self) -> str:
        return f"<opkiln library {self.__name__} from {self.__file__}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Functions__")):
            raise AttributeError(name)
        try:
            function = Function(name, self.__handle[name], self.__texts, self.__device_type)
        except AttributeError:
            raise AttributeError(
                f'{self.__name__} exports no function {name!r}. It must not be static, and in C++ it needs extern "C".'
            ) from None
        setattr(self, name, function)
        return function
