"""Spells a reducer for the device templates, which have no list of them."""

import struct
from collections.abc import Iterable

from opkiln._families.host import DEVICE_TYPES
from opkiln._graph.primitives import PRIMITIVES, REDUCERS
from opkiln._lowering.c_text import literal
from opkiln._lowering.instructions import Instruction

_STRUCT = """struct {name} {{
    typedef {type} type;
    static constexpr int64_t identity_bits = {bits};
    static OKL_DEVICE type combine(type a, type b) {{ return {combination}; }}
}};"""
_WRAPPING = frozenset({"add", "sub", "mul", "shift_left"})  # signed overflow is undefined in C++


def binary(op: str, type: str, a: str, b: str) -> str:
    """An operator, maximum or minimum, on two scalars."""
    spelling, c_type = PRIMITIVES[op].c or f"okl_{op}({{}}, {{}})", DEVICE_TYPES[type]
    if type != "f32" and op in _WRAPPING:
        return f"({c_type})({spelling.format(f'(u{c_type}){a}', f'(u{c_type}){b}')})"
    return spelling.format(a, b)


def struct_name(reduction: Instruction) -> str:
    return f"okl_{reduction.op}_{reduction.type}"


def structs(reductions: Iterable[Instruction]) -> list[str]:
    texts = set()
    for reduction in reductions:
        reducer, type = REDUCERS[reduction.op], reduction.type
        start = reducer.start(type == "f32")
        bits = hex(int.from_bytes(struct.pack(">f", start), "big")) if type == "f32" else literal(int(start))
        combination = binary(reducer.combine.name, type, "a", "b")
        texts.add(
            _STRUCT.format(name=struct_name(reduction), type=DEVICE_TYPES[type], bits=bits, combination=combination)
        )
    return sorted(texts)
