"""A C function's parameters and result: as its compiler gave them, or else from a definition that leaves no doubt."""

import ctypes
import re
from collections.abc import Mapping, Sequence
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
POINTER, TEXT = "pointer", "text"
STORED_TYPES: dict[str, Any] = {
    **{name.removesuffix("_t"): each for name, each in _INTEGERS.items() if re.fullmatch(r"u?int\d+_t", name)},
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
    "bool": ctypes.c_bool,
    POINTER: ctypes.c_void_p,
    TEXT: ctypes.c_char_p,
}
# In a manifest: the result's type or None, and a list of each parameter's name, type, dtype and `is_written`.
Stored = list[Any]
# The dtype that a pointer to each of these is for. Any other pointer takes any dtype.
DTYPES = {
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
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\([^)]*\))?(.*)", re.MULTILINE)
_TYPE_NAME = re.compile(r"\btypedef\b(?:[^;{]|\{[^}]*\})*?(\w+)\s*;|\busing\s+(\w+)\s*=")
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(if|endif)", re.MULTILINE)
_CHANGES_A_TYPE = re.compile(r"\b_*(vector_size|ext_vector_type|mode|ms_abi|regcall|vectorcall)_*\b")
_OF_AN_ADDRESS = re.compile(r"\b(\w+)\s*(?:const\s*)?\*|(?<!\[)\[[^][]*\](?!\])")
_BEFORE_A_TYPE = re.compile(r"\b(\w+)\b(?!\s*(const\s*)?\*)")
_MAY_HIDE_ONE = re.compile(r"##|^[ \t]*#[ \t]*if[ \t(]*(0|false)\b", re.MULTILINE)


class Parameter(NamedTuple):
    name: str
    ctype: Any
    dtype: str | None = None  # of what it points to
    is_written: bool = False


class Prototype(NamedTuple):
    result: Any
    parameters: list[Parameter]


def _label(name: str | None, number: int) -> str:
    return repr(name) if name else f"argument {number}"


def from_stored(stored: Stored) -> Prototype:
    result, listed = stored
    parameters = [
        Parameter(_label(name, number), STORED_TYPES[kind], dtype, is_written)
        for number, (name, kind, dtype, is_written) in enumerate(listed, 1)
    ]
    return Prototype(result and STORED_TYPES[result], parameters)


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
    label, kind = _label(name, number), _usual_spelling(words)
    if not stars and not brackets:
        return Parameter(label, _VALUES[kind], None, kind == "GM_ADDR") if kind in _VALUES else None
    holds_pointers = len(stars) + bool(brackets) > 1
    return Parameter(label, ctypes.c_void_p, None if holds_pointers else DTYPES.get(kind), "const" not in specifiers)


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


def _is_as_written(text: str, macros: Mapping[str, Sequence[str]], within: frozenset[str] = frozenset()) -> bool:
    """Whether every macro in it only marks a function, as with an attribute or extern "C"."""
    if _CHANGES_A_TYPE.search(text):
        return False
    # Whatever a pointer's unknown type or an array's length stands for, an address is passed.
    text = _OF_AN_ADDRESS.sub(lambda each: each[0] if each[1] in (*DTYPES, *_KEYWORDS, "const") else " * ", text)
    for word in set(re.findall(r"\w+", text)) & macros.keys() - within - set(_ADDRESSES):
        if word in (*_VALUES, *DTYPES, *_KEYWORDS, "const", "void"):
            return False
        for body in macros[word]:
            rest = _NOISE.sub(" ", re.sub(r"__declspec\s*\(\w+\)", " ", body)).split()
            if not set(rest) <= macros.keys() or not _is_as_written(body, macros, within | {word}):
                return False
    return True


def find(
    name: str, texts: Sequence[str], around: Sequence[str] = (), may_be_elsewhere: bool = False
) -> Prototype | None:
    """From the sources' text. None unless they define it plainly, in one way, and no macro or #if can change that.

    `around` are their own headers, and the flags' macros as directives.
    """
    codes = [scan.without_literals(text) for text in (*texts, *around)]
    everything = "\n".join(codes)
    macros: dict[str, list[str]] = {}
    for macro, body in _DEFINE.findall(everything):
        macros.setdefault(macro, []).append(body)
    for renamed in {old or new for old, new in _TYPE_NAME.findall(everything)} & _VALUES.keys():
        macros.setdefault(renamed, [])
    definition = re.compile(rf"\b{re.escape(name)}\s*\(([^()]*)\)\s*(?:noexcept\s*)?\{{")
    if macros.keys() & set(re.findall(rf"\b(\w+)\s*\((?:[^()]*,)?\s*{re.escape(name)}\s*[,)]", everything)):
        return None  # that macro may define it
    marks = macros.keys() - set(_ADDRESSES)
    found, is_certain, is_in_a_source = [], False, False
    for number, code in enumerate(codes):
        # A directive ends a declaration, and spoils it if it falls among the parameters or within a type.
        text = _DIRECTIVE.sub(lambda each: ("?" if each[1] else ";").rjust(len(each[0])), code)
        for each in definition.finditer(text):
            start = max(text.rfind(mark, 0, each.start()) for mark in ";{}") + 1
            if not _is_as_written(text[start : each.end()], macros):
                return None
            before = _BEFORE_A_TYPE.sub(lambda word: word[0] * (word[1] not in marks), text[start : each.start()])
            found.append(_prototype(before, each[1]))
            conditions = _CONDITION.findall(code, 0, start)
            if number < len(texts):
                is_in_a_source = True
                is_certain |= conditions.count("if") == conditions.count("endif")
    if not is_certain:  # it may have been left out, so nothing else must be able to supply the function
        mentions = len(re.findall(rf"\b{re.escape(name)}\b", everything))
        if may_be_elsewhere or mentions > len(found) or _MAY_HIDE_ONE.search(everything):
            return None
    return found[0] if is_in_a_source and all(each == found[0] for each in found) else None
