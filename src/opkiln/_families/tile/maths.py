"""The language's functions of floats, made from a chip's exp, log and sqrt.

Vendors' own tanh, erf and the like take on-chip memory that we could not plan for. What their maximum
and minimum do with NaN is undocumented, so those are comparisons here.
"""

import math
from collections.abc import Callable, Sequence

from opkiln._families.tile.arithmetic import Arithmetic, Condition, Number
from opkiln._families.tile.listing import Tile
from opkiln._graph.nodes import ELEMENT, ROW

# Highest power first. log(erfc(a)) / a for 0 <= a <= 4:
_LOG_ERFC = [-3.48196481e-05, 0.000343513908, -0.00116145425, -0.00030922037, 0.0193799324, -0.10282924]
_LOG_ERFC += [-0.636615157, -1.12837923]
# (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2, in r^2, for |r| <= pi / 4:
_SINE = (-0.000195184082, 0.0083321901, -0.166666552)
_COSINE = (2.44306611e-05, -0.00138873013, 0.0416666456, -0.5)
# These add up to pi / 2. The first three have 11 bits, so their multiples below 2^13 are exact.
_QUARTER_TURN = tuple(map(float.fromhex, ("0x1.92p0", "0x1.fb4p-12", "0x1.444p-24", "0x1.68c234p-39")))


def _polynomial(m: Arithmetic, x: Number, coefficients: Sequence[float]) -> Number:
    total: Number = coefficients[0]
    for coefficient in coefficients[1:]:
        total = m.add(m.mul(total, x), coefficient)
    return total


def _extreme(m: Arithmetic, test: str, a: Number, b: Number) -> Tile:
    if not isinstance(a, Tile):
        a, b = b, a
    a = m.tile(a)
    other = m.where(Condition("EQ", a, a), b, a)  # a failed comparison then gives NaN, whichever it was
    return m.where(Condition(test, a, b), a, other)


def maximum(m: Arithmetic, a: Number, b: Number) -> Tile:
    return _extreme(m, "GT", a, b)


def minimum(m: Arithmetic, a: Number, b: Number) -> Tile:
    return _extreme(m, "LT", a, b)


def _at_most(m: Arithmetic, x: Number, limit: float) -> Tile:
    return m.where(Condition("GT", x, limit), limit, x)


def sign(m: Arithmetic, x: Number) -> Tile:
    return m.where(Condition("GT", x, 0.0), 1.0, m.where(Condition("LT", x, 0.0), -1.0, 0.0))


def rsqrt(m: Arithmetic, x: Number) -> Tile:
    return m.div(1.0, m.unary("sqrt", x))  # a chip's own is good to about 1e-4


def sigmoid(m: Arithmetic, x: Number) -> Tile:
    return m.div(1.0, m.add(m.unary("exp", m.neg(x)), 1.0))


def expm1(m: Arithmetic, x: Number) -> Tile:
    series = m.mul(_polynomial(m, x, [1 / math.factorial(n) for n in range(6, 0, -1)]), x)
    return m.where(Condition("LT", m.unary("abs", x), 0.25), series, m.add(m.unary("exp", x), -1.0))


def tanh(m: Arithmetic, x: Number) -> Tile:
    grown = expm1(m, m.mul(_at_most(m, x, 10.0), 2.0))
    return m.div(grown, m.add(grown, 2.0))


def erf(m: Arithmetic, x: Number) -> Tile:
    size = _at_most(m, m.unary("abs", x), 4.0)
    negative = expm1(m, m.mul(_polynomial(m, size, _LOG_ERFC), size))
    return m.where(Condition("LT", x, 0.0), negative, m.neg(negative))


def log1p(m: Arithmetic, x: Number) -> Tile:
    total = m.add(x, 1.0)
    lost = m.div(m.sub(x, m.add(total, -1.0)), total)  # what rounding the sum took from the logarithm
    return m.add(m.unary("log", total), m.where(Condition("EQ", lost, lost), lost, 0.0))


def _is_odd(m: Arithmetic, x: Number) -> Condition:
    half = m.mul(x, 0.5)
    return Condition("EQ", m.sub(half, m.unary("floor", half)), 0.5)


def _near_angles(m: Arithmetic, x: Number) -> Tile:
    """The same angles, with whole turns taken off those that are too large for float arithmetic to do it."""
    angles, largest = m.mul(x, 1.0), Tile("f32", ROW if m.level == ELEMENT else m.level)
    m.listing.add("chip.reduce<OKL_AMAX>({}, {}, {});", largest, m.unary("abs", angles), m.span)
    m.listing.add("core.shorten_angles({}, {}, {});", angles, largest, m.span)
    return angles


def _turned_sine(m: Arithmetic, x: Number, quarters: float) -> Tile:
    rest = _near_angles(m, x)
    turns = m.unary("round", m.mul(rest, 2 / math.pi))
    for part in _QUARTER_TURN:
        rest = m.add(rest, m.mul(turns, -part))
    square = m.mul(rest, rest)
    sine = m.add(m.mul(m.mul(_polynomial(m, square, _SINE), square), rest), rest)
    cosine = _polynomial(m, square, (*_COSINE, 1.0))
    turns = m.add(turns, quarters)
    value = m.where(_is_odd(m, turns), cosine, sine)
    return m.where(_is_odd(m, m.unary("floor", m.mul(turns, 0.5))), m.neg(value), value)


def power(m: Arithmetic, x: Number, y: Number) -> Tile:
    x, y = m.tile(x), m.tile(y)
    size = m.unary("abs", x)
    result = m.where(Condition("EQ", size, 1.0), 1.0, m.unary("exp", m.mul(m.unary("log", size), y)))
    # Adding the reciprocal keeps the sign of zero and of infinity.
    signed = m.where(Condition("LT", m.add(x, m.div(1.0, x)), 0.0), m.neg(result), result)
    whole = m.where(_is_odd(m, y), signed, result)
    undefined = m.where(Condition("EQ", size, math.inf), result, math.nan)
    fractional = m.where(Condition("LT", x, 0.0), undefined, result)
    return m.where(Condition("EQ", y, 0.0), 1.0, m.where(Condition("EQ", m.unary("floor", y), y), whole, fractional))


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "maximum": maximum,
    "minimum": minimum,
    "sign": sign,
    "rsqrt": rsqrt,
    "sigmoid": sigmoid,
    "expm1": expm1,
    "tanh": tanh,
    "erf": erf,
    "log1p": log1p,
    "sin": lambda m, x: _turned_sine(m, x, 0.0),
    "cos": lambda m, x: _turned_sine(m, x, 1.0),
    "pow": power,
    "fma": lambda m, a, b, c: m.add(m.mul(a, b), c),
    "add": Arithmetic.add,
    "sub": Arithmetic.sub,
    "mul": Arithmetic.mul,
    "div": Arithmetic.div,
    "neg": Arithmetic.neg,
}
