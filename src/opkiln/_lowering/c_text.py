"""The C that every template family shares: literals, and the arithmetic among scalars on the host."""

import math
import re
from collections.abc import Sequence

from opkiln._dtypes import INTEGER_RANGES
from opkiln._lowering.instructions import Instruction

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "and": "&", "or": "|", "xor": "^"}
INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shift_left": "<<", "shift_right": ">>"}
HOST_TYPES = {"f64": "double", "i64": "int64_t", "bool": "int"}
_HOST_HELPERS = frozenset({"maximum", "minimum", "abs", "sign", "round", "rsqrt", "sigmoid"})


def literal(value: str | int) -> str:
    """A const's attribute: an integer, or a float's text."""
    if isinstance(value, int):
        return "INT64_MIN" if value == INTEGER_RANGES["int64"][0] else str(value)
    number = float(value)
    if math.isfinite(number):
        return value
    return "OKL_NAN" if math.isnan(number) else "OKL_INFINITY" if number > 0 else "-OKL_INFINITY"


def comment(text: str) -> str:
    """An op's own words reach its source only through this, or as a string literal."""
    return re.sub(r"[^\w ,=:'.-]", lambda found: f"<{ord(found[0]):x}>", text, flags=re.ASCII)


def word_member(instruction: Instruction) -> str:
    """The member of an okl_word that holds such a value."""
    return "real" if instruction.type in ("f32", "f64") else "integer"


def host_expression(instruction: Instruction, names: Sequence[str], owner: str = "") -> str:
    """`names` are the inputs'. `owner` goes before the arrays `scalars` and `extents`."""
    op = instruction.op
    if op in INFIX:
        return f"{names[0]} {INFIX[op]} {names[1]}"
    match op:
        case "neg":
            return f"-{names[0]}"
        case "not":
            return f"{'!' if instruction.type == 'bool' else '~'}{names[0]}"
        case "const":
            return literal(instruction.attribute)
        case "scalar":
            word = f"{owner}scalars[{instruction.attribute}].{word_member(instruction)}"
            return f"{word} != 0" if instruction.type == "bool" else word
        case "extent":
            return f"{owner}extents[{instruction.attribute}]"
        case "to_float":
            return f"(double){names[0]}"
        case "where":
            return "{} ? {} : {}".format(*names)
    return f"{'okl_host_' if op in _HOST_HELPERS else '__builtin_'}{op}({', '.join(names)})"
