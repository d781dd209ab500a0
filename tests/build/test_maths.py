"""The accuracy of the vector maths, on this CPU's own tier."""

import pytest

import maths_accuracy
import opkiln


def load(op):
    return opkiln.get_builder(op).load()


@pytest.fixture(scope="module")
def evaluated():
    return maths_accuracy.evaluate(load, per_exponent=2048)


@pytest.mark.parametrize("name", maths_accuracy.ULPS)
def test_function_keeps_its_error_bound_and_exact_limits(evaluated, name):
    x, results = evaluated
    maths_accuracy.assert_accurate(name, x, results[name])


def test_every_16_bit_float_widens_exactly():
    maths_accuracy.assert_widening_is_exact(load)


def test_narrowing_rounds_as_torch_does():
    maths_accuracy.assert_narrowing_rounds_as_torch(load)
