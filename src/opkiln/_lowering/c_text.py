"""The C that every template family shares: literals, and the arithmetic among scalars on the host."""

import math
import re
from collections.abc import Sequence

from opkiln._dtypes import INTEGER_RANGES
from opkiln._graph.primitives import PRIMITIVES, USUAL_NATIVES
from opkiln._lowering.instructions import Instruction

HOST_TYPES = {"f64": "double", "i64": "int64_t", "bool": "int"}
HOST_NATIVES = frozenset(USUAL_NATIVES) - {"rsqrt", "sigmoid", "sign"}
_HOST_FUNCTIONS = {op: f"okl_host_{op}" for op in ("maximum", "minimum", "abs")} | {"round": "__builtin_nearbyint"}
_LONGEST_NAME = 48


def literal(value: str | int) -> str:
    """A const's attribute: an integer, or a float's text."""
    if isinstance(value, int):
        return "INT64_MIN" if value == INTEGER_RANGES["int64"][0] else str(value)
    number = float(value)
    if math.isfinite(number):
        return value
    return "OKL_NAN" if math.isnan(number) else "OKL_INFINITY" if number > 0 else "-OKL_INFINITY"


def comment(text: str) -> str:
    """An op's own words reach its source only through this or `identifier`, or as a string literal."""
    return re.sub(r"[^\w ,=:'.-]", lambda found: f"<{ord(found[0]):x}>", text, flags=re.ASCII)


def identifier(text: str) -> str:
    """What is safe of an op's name, as the end of a kernel's."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))[:_LONGEST_NAME].rstrip("_") or "op"


def operator(instruction: Instruction) -> str | None:
    """How C spells it among scalars, with a {} for each input, if it is an operator."""
    if instruction.op == "not" and instruction.type == "bool":
        return "!{}"
    return PRIMITIVES[instruction.op].c if instruction.op in PRIMITIVES else None


def word_member(instruction: Instruction) -> str:
    """The member of an okl_word that holds such a value."""
    return "real" if instruction.type in ("f32", "f64") else "integer"


def host_expression(instruction: Instruction, names: Sequence[str], owner: str = "") -> str:
    """`names` are the inputs'. `owner` goes before the arrays `scalars` and `extents`."""
    op = instruction.op
    if spelling := operator(instruction):
        return spelling.format(*names)
    match op:
        case "const":
            return literal(instruction.attribute)
        case "scalar":
            word = f"{owner}scalars[{instruction.attribute}].{word_member(instruction)}"
            return f"{word} != 0" if instruction.type == "bool" else word
        case "extent":
            return f"{owner}extents[{instruction.attribute}]"
        case "saturate":
            x, (low, high) = names[0], map(literal, INTEGER_RANGES[instruction.attribute])
            return f"{x} >= (double){high} ? {high} : {x} <= (double){low} ? {low} : {x} == {x} ? (int64_t){x} : 0"
        case "to_float":
            return f"(double){names[0]}"
    return f"{_HOST_FUNCTIONS.get(op, f'__builtin_{op}')}({', '.join(names)})"
