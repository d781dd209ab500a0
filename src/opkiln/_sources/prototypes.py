"""Reads a C function's parameters and result from its definition. What is not plain is never guessed."""

import ctypes
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from opkiln._sources import scan

_INTEGERS: dict[str, Any] = {
    **{f"{u}int{bits}_t": getattr(ctypes, f"c_{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: getattr(ctypes, f"c_{name.replace(' ', '')}") for name in ("short", "int", "long", "long long")},
    **{f"unsigned {name}": getattr(ctypes, f"c_u{name}") for name in ("short", "int", "long")},
    "unsigned long long": ctypes.c_ulonglong,
    "signed char": ctypes.c_int8,
    "unsigned char": ctypes.c_uint8,
    **dict.fromkeys(("ssize_t", "ptrdiff_t", "intptr_t"), ctypes.c_ssize_t),
    **dict.fromkeys(("size_t", "uintptr_t"), ctypes.c_size_t),
}
_ADDRESSES = ("cudaStream_t", "hipStream_t", "aclrtStream", "sdaaStream_t", "cnrtQueue_t", "GM_ADDR")
_VALUES: dict[str, Any] = {
    **_INTEGERS,
    "char": ctypes.c_byte,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    **dict.fromkeys(("bool", "_Bool"), ctypes.c_bool),
    **dict.fromkeys(("cudaError_t", "hipError_t", "aclError"), ctypes.c_int),
    **dict.fromkeys(_ADDRESSES, ctypes.c_void_p),
}
NUMBERS = frozenset(_VALUES.values()) - {ctypes.c_void_p}
# The dtype that a pointer to each of these is for. Any other pointer takes any dtype.
_DTYPES = {
    **{name: f"{'u' * (each(-1).value > 0)}int{8 * ctypes.sizeof(each)}" for name, each in _INTEGERS.items()},
    "float": "float32",
    "double": "float64",
    **dict.fromkeys(("bool", "_Bool"), "bool"),
    **dict.fromkeys(("half", "__half", "_Float16", "__fp16"), "float16"),
    **dict.fromkeys(("__nv_bfloat16", "nv_bfloat16", "__hip_bfloat16", "bfloat16_t", "__bf16"), "bfloat16"),
}
_KEYWORDS = ("signed", "unsigned", "short", "long", "char", "int", "float", "double")  # in their usual order
_NOT_NAMES = (*_KEYWORDS, "__int128", "_Complex", "complex")
_NOISE = re.compile(
    r'extern\s*""|__attribute__\s*\(\(.*?\)\)+|\[\[.*?\]\]|\bstd::'
    r"|\b(extern|volatile|register|struct|_*restrict_*|__host__|__gm__)\b"
)
_DECLARATION = re.compile(r"([\w:\s]+)((?:[*&](?:\s*const\b)?\s*)*)(\w*)\s*((?:\[[^][]*\]\s*)*)(?:=[^;?]*)?")
_DIRECTIVE = re.compile(r"(\b(?:signed|unsigned|short|long)\s*)?^[ \t]*#.*", re.MULTILINE)
_EXPORT_MACRO = re.compile(r"^\s*[A-Z][A-Z\d_]*\s+(?=(?!const\b)\w)")


class Parameter(NamedTuple):
    name: str
    ctype: Any
    dtype: str | None = None  # of what it points to
    is_written: bool = False


class Prototype(NamedTuple):
    result: Any
    parameters: list[Parameter]


def _usual_spelling(words: Sequence[str]) -> str:
    """C lets `unsigned long` be written `long unsigned int`, and in other ways."""
    if not set(words) <= set(_KEYWORDS):
        return " ".join(words)
    spelling = " ".join(sorted(words, key=_KEYWORDS.index))
    if spelling.endswith("signed"):
        spelling += " int"
    return re.sub(r"^signed (?!char)|(?:(?<=short)|(?<=long)) int$", "", spelling)


def _parameter(text: str, number: int) -> Parameter | None:
    if not (found := _DECLARATION.fullmatch(text.strip())):
        return None
    specifiers, stars, name, brackets = found[1].split(), re.findall("[*&]", found[2]), found[3], found[4]
    words = [word for word in specifiers if word != "const"]
    if not stars and len(words) > 1 and words[-1] not in _NOT_NAMES:
        name = words.pop()
    label, kind = repr(name) if name else f"argument {number}", _usual_spelling(words)
    if not stars and not brackets:
        return Parameter(label, _VALUES[kind], None, kind == "GM_ADDR") if kind in _VALUES else None
    holds_pointers = len(stars) + bool(brackets) > 1
    return Parameter(label, ctypes.c_void_p, None if holds_pointers else _DTYPES.get(kind), "const" not in specifiers)


def _prototype(before: str, listed: str) -> Prototype | None:
    before = _EXPORT_MACRO.sub("", _NOISE.sub(" ", before))
    texts = [] if listed.strip() in ("", "void") else _NOISE.sub(" ", listed).split(",")
    parameters = [each for number, text in enumerate(texts, 1) if (each := _parameter(text, number))]
    if len(parameters) < len(texts):
        return None
    if before.split()[-1:] == ["void"]:
        return Prototype(None, parameters)
    if re.search(r"\b(const\s+char|char\s+const)\s*\*\s*$", before):
        return Prototype(ctypes.c_char_p, parameters)
    result = _parameter(f"{before} result", 0)
    return result and Prototype(result.ctype, parameters)


def find(name: str, texts: Sequence[str]) -> Prototype | None:
    """None unless the sources define the function plainly, and in one way."""
    definition = re.compile(rf"\b{re.escape(name)}\s*\(([^()]*)\)\s*(?:noexcept\s*)?\{{")
    found = []
    for text in texts:
        # A directive ends a declaration, and spoils it if it falls among the parameters or within a type.
        text = _DIRECTIVE.sub(lambda each: "?" if each[1] else ";", scan.without_literals(text))
        for each in definition.finditer(text):
            start = max(text.rfind(mark, 0, each.start()) for mark in ";{}") + 1
            found.append(_prototype(text[start : each.start()], each[1]))
    return found[0] if found and all(each == found[0] for each in found) else None
