"""Bounds on integer values. Integer arithmetic is 64-bit, but runs in 32 bits where that is provably equal."""

import operator
from collections.abc import Callable, Sequence

from opkiln._dtypes import INTEGER_RANGES

Range = tuple[int, int]

INT32 = INTEGER_RANGES["int32"]
_INT64 = INTEGER_RANGES["int64"]

# Each of these takes its extremes at the corners of its inputs' ranges.
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


def fits(bounds: Range, within: Range = INT32) -> bool:
    return within[0] <= bounds[0] and bounds[1] <= within[1]


def value_range(op: str, inputs: Sequence[Range]) -> Range:
    ends = [end for bounds in inputs for end in bounds]
    if op in _MONOTONE:
        corners = [_MONOTONE[op](left, right) for left in inputs[0] for right in inputs[1]]
    elif op == "where":
        corners = ends
    elif op in ("neg", "abs", "sign"):
        corners = [*ends, *(-end for end in ends)]
    elif op in ("and", "or", "xor", "not"):
        limit = 1 << max((end if end >= 0 else ~end).bit_length() for end in ends)
        corners = [-limit, limit - 1]
    else:
        return _INT64
    bounds = min(corners), max(corners)
    return bounds if fits(bounds, _INT64) else _INT64
