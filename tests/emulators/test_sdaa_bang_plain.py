"""The functions and conversions of templates/tile/plain.h, against NumPy."""

import ctypes
import subprocess

import ml_dtypes
import numpy as np
import pytest

from opkiln._build import templates

pytestmark = pytest.mark.emulated

SOURCE = """
#define OKL_DEVICE inline
#define OKL_LAUNCH_WORDS 64
#include "plain.h"

struct okl_chip : okl_plain_chip<okl_chip> {
    okl_chip() : okl_plain_chip(0, 0, 0, 0) {}
};
#define CALL(name, call) extern "C" void name(char *to, char *x, int32_t n) { okl_chip().call; }
#define UNARY(name) CALL(plain_##name, name(to, x, n))
#define BOTH_WAYS(name, dtype) \\
    CALL(from_##name, to_float<dtype>(to, x, 0, n)) CALL(to_##name, from_float<dtype>(to, x, 0, n))
UNARY(exp) UNARY(log) UNARY(sqrt) UNARY(round) UNARY(floor) UNARY(abs)
BOTH_WAYS(float16, OKL_FLOAT16) BOTH_WAYS(bfloat16, OKL_BFLOAT16)
"""
NARROW = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "plain.cpp").write_text(SOURCE)
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing", "-nostdinc++"]
    flags += ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    flags += [f"-I{templates.path(name)}" for name in (".", "device", "tile")]
    subprocess.run(["g++", *flags, "plain.cpp", "-o", "plain.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "plain.so"))

    def run(name, x, dtype=np.float32):
        result = np.empty(x.shape, dtype)
        library[name](ctypes.c_void_p(result.ctypes.data), ctypes.c_void_p(x.ctypes.data), x.size)
        return result

    return run


@pytest.fixture(scope="module")
def floats():
    """Every exponent, with the ties of each narrower type, their neighbours, and random bits."""
    high = np.arange(2**20, dtype=np.uint32) << 12
    rest = np.random.default_rng(0).integers(0, 2**12, high.size, np.uint32)
    return np.concatenate([high, high + 1, high + 0xFFF, high + rest]).view(np.float32)


def assert_same_bits(got, expected):
    unsigned = f"u{got.itemsize}"
    both_nan = np.isnan(got.astype(np.float32)) & np.isnan(expected.astype(np.float32))
    assert (both_nan | (got.view(unsigned) == expected.view(unsigned))).all()


@pytest.mark.parametrize("name", ["exp", "log", "sqrt"])
@np.errstate(all="ignore")
def test_a_function_is_within_two_units_in_the_last_place(call, floats, name):
    exact = getattr(np, name)(floats.astype(np.float64))
    rounded, got = exact.astype(np.float32), call(f"plain_{name}", floats)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert (np.abs(got - exact) <= 2 * np.abs(np.spacing(rounded).astype(np.float64)))[finite].all()


@pytest.mark.parametrize("name", ["round", "floor", "abs"])
@np.errstate(all="ignore")
def test_rounding_is_exact(call, floats, name):
    assert_same_bits(call(f"plain_{name}", floats), getattr(np, name)(floats))


@pytest.mark.parametrize("name", NARROW)
@np.errstate(all="ignore")
def test_16_bit_floats_convert_exactly(call, floats, name):
    every = np.arange(2**16, dtype=np.uint16).view(NARROW[name])
    assert_same_bits(call(f"from_{name}", every), every.astype(np.float32))
    assert_same_bits(call(f"to_{name}", floats, NARROW[name]), floats.astype(NARROW[name]))
