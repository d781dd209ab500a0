"""What each call of the Ascend emulator should compute, by NumPy and by exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

DTYPES = {
    "float": np.float32,
    "half": np.float16,
    "bfloat16_t": ml_dtypes.bfloat16,
    **{f"{sign}int{bits}_t": getattr(np, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
REALS = ["half", "float"]
NUMBERS = [*REALS, "int16_t", "int32_t"]
SHORTS = ["int16_t", "uint16_t"]
SHIFTED = [*SHORTS, "int32_t", "uint32_t"]
MOVED = [*REALS, "bfloat16_t", *SHIFTED]
COUNT = 1024

DIRECTED = ["RINT", "FLOOR", "CEIL", "ROUND", "TRUNC"]
CASTS = {
    ("float", "half"): [*DIRECTED, "ODD", "NONE"],
    **{("float", to): DIRECTED for to in ("bfloat16_t", "int16_t", "int32_t", "int64_t", "float")},
    **{("half", to): [*DIRECTED, "NONE"] for to in ("int8_t", "uint8_t")},
    **{("half", to): DIRECTED for to in ("int16_t", "int32_t")},
    **{(source, "float"): ["NONE"] for source in ("half", "bfloat16_t", "int16_t")},
    **{(source, "half"): ["NONE"] for source in ("int8_t", "uint8_t")},
    ("bfloat16_t", "int32_t"): DIRECTED,
    ("int16_t", "half"): [*DIRECTED, "NONE"],
    ("int32_t", "float"): [*DIRECTED, "NONE"],
    ("int32_t", "int16_t"): ["NONE"],
    ("int32_t", "int64_t"): ["NONE"],
    ("int64_t", "int32_t"): ["NONE"],
    ("int64_t", "float"): DIRECTED,
}


def is_integer(dtype):
    return np.issubdtype(dtype, np.integer)


def samples(ctype, seed):
    """Values of every size, with ties, limits and specials among them."""
    dtype, random = DTYPES[ctype], np.random.default_rng(seed)
    values = random.integers(0, 256, COUNT * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    if is_integer(dtype):
        limits = np.iinfo(dtype)
        values[::2] >>= random.integers(0, limits.bits, COUNT // 2).astype(dtype)
        ties = [2**24 + 1, 2**24 + 3, 2049, 2051, 2**60 + 2**36, 2**60 + 2**36 + 1, -(2**60) - 1]
        edges = [0, 1, limits.min, limits.max, *(tie for tie in ties if limits.min <= tie <= limits.max)]
    else:
        values[::2] = random.normal(0, 10, COUNT // 2)
        edges = [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1.5, 2.5, -0.5, -2.5, 127.5, 255.5, 65504, 65519, 65520]
        edges += [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1 - 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-14, 2.0**31, 3.4e38]
    with np.errstate(over="ignore"):
        values[7 * seed : 7 * seed + len(edges)] = edges
    return values


def choose(exact, below, above, mode, above_is_even):
    """One of the two neighbours of an inexact value."""
    inward, outward = (below, above) if exact > 0 else (above, below)
    even, odd = (above, below) if above_is_even else (below, above)
    if mode in ("FLOOR", "CEIL", "TRUNC", "ODD"):
        return {"FLOOR": below, "CEIL": above, "TRUNC": inward, "ODD": odd}[mode]
    if exact - below == above - exact:
        return outward if mode == "ROUND" else even
    return below if exact - below < above - exact else above


def to_multiple(exact, step, mode):
    units = math.floor(exact / step)
    return exact if units * step == exact else choose(exact, units * step, (units + 1) * step, mode, units % 2)


def cast_one(value, dtype, mode, whole):
    if is_integer(dtype):
        limits = np.iinfo(dtype)
        if math.isnan(value):
            return 0
        return int(to_multiple(Fraction(min(max(value, limits.min), limits.max)), 1, mode))
    if value == 0 or not math.isfinite(value):
        return value
    limits = ml_dtypes.finfo(dtype)
    exponent = abs(value).bit_length() - 1 if isinstance(value, int) else math.frexp(value)[1] - 1
    step = 1 if whole else Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    result = float(to_multiple(Fraction(value), step, mode))
    if abs(result) <= float(limits.max):
        return math.copysign(result, value)
    stays_finite = mode in ("TRUNC", "ODD", "FLOOR" if value > 0 else "CEIL")
    return math.copysign(float(limits.max) if stays_finite else math.inf, value)


def cast(values, dtype, mode):
    with np.errstate(invalid="ignore"):
        exact = values.tolist() if is_integer(values.dtype) else values.astype(np.float64).tolist()
    return np.array([cast_one(value, dtype, mode, values.dtype == dtype) for value in exact], dtype)


def bits(condition):
    return np.packbits(condition, bitorder="little")


COMPARISONS = {"LT": np.less, "GT": np.greater, "EQ": np.equal, "LE": np.less_equal, "GE": np.greater_equal}
COMPARISONS["NE"] = np.not_equal
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.fmax, "Min": np.fmin}
LESS = "Compare(mask, a, b, CMPMODE::LT, n); Wait();"
REVERSE = """auto at = As<int32_t>(mask); int size = sizeof(a.GetValue(0)); results = n - 1;
    CreateVecIndex(at, 2 - int(n), n); Wait(); Muls(at, at, -size, n); Wait();
    Gather(c, a, As<uint32_t>(at), size, results);"""


def exact_calls():
    """The operands' type, the result's, the body, and the result from the two operands."""
    for name, function in ARITHMETIC.items():
        for ctype in NUMBERS:
            yield ctype, ctype, f"{name}(c, a, b, n);", function
            if name != "Sub":
                yield ctype, ctype, f"{name}s(c, a, {ctype}(3), n);", lambda a, b, f=function: f(a, a.dtype.type(3))
    for ctype in REALS:
        yield ctype, ctype, "Div(c, a, b, n);", np.divide
        yield ctype, ctype, "Abs(c, a, n);", lambda a, b: np.abs(a)
        yield ctype, ctype, "Sqrt(c, a, n);", lambda a, b: np.sqrt(a)
        for mode, test in COMPARISONS.items():
            mask = f"CMPMODE::{mode}, n); results = n / 8;"
            yield ctype, "uint8_t", f"Compare(c, a, b, {mask}", lambda a, b, f=test: bits(f(a, b))
            yield ctype, "uint8_t", f"CompareScalar(c, a, {ctype}(1.5f), {mask}", lambda a, b, f=test: bits(f(a, 1.5))
        body = LESS + "results = n - 3; Select(c, mask, a, b, SELMODE::VSEL_TENSOR_TENSOR_MODE, results);"
        yield ctype, ctype, body, lambda a, b: np.where(a < b, a, b)[:-3]
        body = LESS + f"Select(c, mask, a, {ctype}(7), SELMODE::VSEL_TENSOR_SCALAR_MODE, n);"
        yield ctype, ctype, body, lambda a, b: np.where(a < b, a, a.dtype.type(7))
        for name, place in ("ReduceMax", np.nanargmax), ("ReduceMin", np.nanargmin):
            index_type = "uint16_t" if ctype == "half" else "uint32_t"
            yield ctype, ctype, f"{name}(c, a, work, n); results = 1;", lambda a, b, f=place: a[[f(a)]]
            body = f"{name}(b, a, work, n, true); Drain(); c.SetValue(0, As<{index_type}>(b).GetValue(1)); results = 1;"
            yield ctype, index_type, body, lambda a, b, f=place: np.array([f(a)])
    body = "CompareScalar(c, a, 1, CMPMODE::EQ, n); results = n / 8;"
    yield "int32_t", "uint8_t", body, lambda a, b: bits(a == 1)
    for ctype in SHORTS:
        yield ctype, ctype, "And(c, a, b, n);", np.bitwise_and
        yield ctype, ctype, "Or(c, a, b, n);", np.bitwise_or
        yield ctype, ctype, "Not(c, a, n);", lambda a, b: ~a
    for ctype in SHIFTED:
        for by in (0, 5, np.iinfo(DTYPES[ctype]).bits):
            yield ctype, ctype, f"ShiftRight(c, a, {ctype}({by}), n);", lambda a, b, by=by: a >> by
        body = f"ShiftRight(c, a, {ctype}(5), n); Wait(); ShiftLeft(c, c, {ctype}(3), n);"
        yield ctype, ctype, body, lambda a, b: a >> 5 << 3
    yield "uint32_t", "uint32_t", "ShiftLeft(c, a, 9u, n);", lambda a, b: a << 9
    for ctype in MOVED:
        yield ctype, ctype, "Duplicate(c, x.GetValue(6), n);", lambda a, b: np.full_like(a, a[6])
        yield ctype, ctype, REVERSE, lambda a, b: a[:0:-1]
    for ctype in NUMBERS:
        yield ctype, ctype, f"CreateVecIndex(c, {ctype}(-5), n);", lambda a, b: np.arange(COUNT) - 5
        yield ctype, ctype, f"ArithProgression(c, {ctype}(1), {ctype}(2), n);", lambda a, b: 2 * np.arange(COUNT) + 1
    for (source, to), modes in CASTS.items():
        for mode in modes:
            body = f"Cast(c, a, RoundMode::CAST_{mode}, n);"
            yield source, to, body, lambda a, b, to=to, mode=mode: cast(a, DTYPES[to], mode)
    each = "Drain(); for (uint32_t i = 0; i < n; i++) c.SetValue(i, {}(a.GetValue(i)));"
    yield "float", "half", each.format("half"), lambda a, b: a.astype(np.float16)
    yield "half", "float", each.format("float"), lambda a, b: a.astype(np.float32)
    yield "float", "bfloat16_t", each.format("ToBfloat16"), lambda a, b: a.astype(ml_dtypes.bfloat16)
    yield "bfloat16_t", "float", each.format("ToFloat"), lambda a, b: a.astype(np.float32)
    yield "float", "float", each.format("sqrt"), lambda a, b: np.sqrt(a)
    for ctype in DTYPES:
        yield ctype, ctype, "DataCopy(c, b, n);", lambda a, b: b
    # Three blocks of 5 with gaps of 2, each between pads of 1 and 2, and an untouched unit after each.
    body = """Duplicate(c, 9.0f, 48); Drain(); results = 48;
        DataCopyPad(c, x[41], {3, 20, 8, 1, 0}, DataCopyPadExtParams<float>{true, 1, 2, -1.0f});"""
    rows = [slice(41 + 7 * row, 46 + 7 * row) for row in range(3)]
    yield "float", "float", body, lambda a, b: np.concatenate([[-1, *a[row], -1, -1, *[9] * 8] for row in rows])
    body = "DataCopy(c, x[3], DataCopyParams{2, 2, 1, 0}); results = 32;"
    yield "float", "float", body, lambda a, b: np.concatenate([a[3:19], a[27:43]])
