"""Reads a library's prototypes from the DWARF that its compiler wrote."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from opkiln._sources.prototypes import DTYPES, POINTER, STORED_TYPES, TEXT, Stored

_Entry = Any  # pyelftools' DIE
_TRANSPARENT = ("typedef", "const_type", "volatile_type", "restrict_type", "enumeration_type")
_POINTERS = ("pointer_type", "reference_type", "rvalue_reference_type")
_ENCODINGS = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint", 16: "uint"}  # DW_ATE_*
_C_LANGUAGES = (0x01, 0x02, 0x0C, 0x1D, 0x2C, 0x3E)  # DW_LANG_C89 to C23
_HALVES = ("float16", "bfloat16")


class _NotPlain(Exception):
    """ctypes cannot pass it by itself."""


def _tag(entry: _Entry | None) -> str:
    return str(entry.tag).removeprefix("DW_TAG_") if entry else "void"


def _value(entry: _Entry, name: str) -> Any:
    found = entry.attributes.get(f"DW_AT_{name}")
    return found and (found.value.decode(errors="replace") if isinstance(found.value, bytes) else found.value)


def _linked(entry: _Entry, name: str) -> _Entry | None:
    return entry.get_DIE_from_attribute(f"DW_AT_{name}") if f"DW_AT_{name}" in entry.attributes else None


def _layers(kind: _Entry | None, through: tuple[str, ...] = _TRANSPARENT) -> list[_Entry | None]:
    """A type, and those that it is made from. The last is the first of another sort."""
    layers = [kind]
    while _tag(layers[-1]) in through and not _value(layers[-1], "GNU_vector"):
        inner = _linked(layers[-1], "type")
        if inner is None and _tag(layers[-1]) == "enumeration_type":
            break
        layers.append(inner)
    return layers


def _number(kind: _Entry | None) -> str | None:
    if _tag(kind) != "base_type" or not (family := _ENCODINGS.get(_value(kind, "encoding"))):
        return None
    name = f"{family}{8 * _value(kind, 'byte_size')}".replace("bool8", "bool")
    return name if name in STORED_TYPES else None


def _dtype(layers: list[_Entry | None]) -> str | None:
    """Of the tensors that a pointer to this type takes. None for any."""
    held = layers[-1]
    if held is None:
        return None
    names = [name for each in layers if (name := _value(each, "name"))]
    half = next((DTYPES[name] for name in names if DTYPES.get(name) in _HALVES), None)
    if half and _value(held, "byte_size") == 2:
        return half
    if (number := _number(held)) is None or names[-1] == "char":
        return None
    # A name of the user's own for unsigned integers, such as `byte` or `word`, stands for raw bits.
    is_renamed = len(names) > 1 and names[0] not in DTYPES
    return None if is_renamed and number.startswith("uint") else number


def _passed(kind: _Entry | None) -> tuple[str, str | None, bool]:
    """Its stored type; for a pointer, also its dtype and whether it may be written through."""
    bare = _layers(kind)[-1]
    if _tag(bare) not in _POINTERS:
        if (number := _number(bare)) is None:
            raise _NotPlain
        return number, None, False
    layers = _layers(_linked(bare, "type"), (*_TRANSPARENT, "array_type"))
    if _tag(layers[-1]) in _POINTERS:
        return POINTER, None, _passed(layers[-1])[2]
    return POINTER, _dtype(layers), "const_type" not in map(_tag, layers)


def _result(kind: _Entry | None) -> str | None:
    if (bare := _layers(kind)[-1]) is None:
        return None
    if _tag(bare) == "pointer_type":
        *layers, held = _layers(_linked(bare, "type"))
        if held and _value(held, "name") == "char" and "const_type" in map(_tag, layers):
            return TEXT
    return _passed(kind)[0]


def _prototype(definition: _Entry, declaration: _Entry) -> Stored | None:
    listed = [each for each in definition.iter_children() if _tag(each).endswith(("_parameter", "_parameters"))]
    is_c = _value(definition.cu.get_top_DIE(), "language") in _C_LANGUAGES
    # A definition in C's old style takes a float as a double.
    is_old_style = listed and is_c and not _value(declaration, "prototyped")
    if is_old_style or _value(declaration, "calling_convention") not in (None, 1):
        return None
    if any(_tag(each) != "formal_parameter" for each in listed):
        return None
    try:
        parameters = [[_value(each, "name"), *_passed(_linked(each, "type"))] for each in listed]
        return [_result(_linked(definition, "type") or _linked(declaration, "type")), parameters]
    except _NotPlain:
        return None


def _definitions(scope: _Entry) -> Iterator[tuple[_Entry, _Entry]]:
    """Each function that is not a member, with the entry that has its name."""
    for entry in scope.iter_children():
        if _tag(entry) == "namespace":
            yield from _definitions(entry)
        elif _tag(entry) == "subprogram" and not _value(entry, "declaration"):
            declaration = _linked(entry, "specification") or entry
            is_copy = "DW_AT_abstract_origin" in entry.attributes  # the original is listed too
            is_free = _tag(declaration.get_parent()) in ("compile_unit", "namespace")
            if is_free and not is_copy and _value(declaration, "external"):
                yield entry, declaration


def _symbol(*entries: _Entry) -> str:
    names = (_value(each, name) for name in ("linkage_name", "MIPS_linkage_name", "name") for each in entries)
    return str(next(filter(None, names), ""))


def read(library: Path) -> dict[str, Stored | None]:
    """For each extern "C" function that is described. None where it is not plain, or is defined in two ways."""
    found: dict[str, list[Stored | None]] = {}
    # pyelftools raises all sorts at a form that it does not know. What is not described is never guessed.
    with contextlib.suppress(Exception), library.open("rb") as file:
        for unit in ELFFile(file).get_dwarf_info(relocate_dwarf_sections=False).iter_CUs():
            for definition, declaration in _definitions(unit.get_top_DIE()):
                if (symbol := _symbol(definition, declaration)).isidentifier() and not symbol.startswith("_Z"):
                    found.setdefault(symbol, []).append(_prototype(definition, declaration))
        return {name: ways[0] if _agree(ways) else None for name, ways in sorted(found.items())}
    return {}


def _agree(ways: list[Stored | None]) -> bool:
    unnamed = [each and (each[0], [parameter[1:] for parameter in each[1]]) for each in ways]
    return all(each == unnamed[0] for each in unnamed)
