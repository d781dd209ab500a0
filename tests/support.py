"""What several test files share."""

import os
import subprocess
import sys
import textwrap

import torch

from opkiln._runtime import _binder

FLOATS = [torch.float32, torch.float16, torch.bfloat16]

# Half a unit in the last place: all that one rounding of an exact result may cost.
_ROUNDING = {torch.float64: 0, torch.float32: 2.0**-24, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
ARITHMETIC = 2e-6  # a few float32 operations


def assert_matches(actual, expected, scale=None):
    """Element by element against float64: one rounding to the dtype, plus float32 arithmetic.

    The arithmetic's error is relative to each value plus `scale`, the size of the terms that may have
    cancelled in it; by default, the largest finite expected value.
    """
    assert expected.dtype == torch.float64
    assert actual.shape == expected.shape
    expected = expected.detach()
    if scale is None:
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    arithmetic = 1e-13 if actual.dtype == torch.float64 else ARITHMETIC
    subnormal = torch.finfo(actual.dtype).smallest_normal * _ROUNDING[actual.dtype] * 2
    torch.testing.assert_close(
        actual.detach().double(),
        torch.where(expected.to(actual.dtype).isinf(), expected.to(actual.dtype).double(), expected),
        rtol=_ROUNDING[actual.dtype] + arithmetic,
        atol=arithmetic * scale + subnormal,
        equal_nan=True,
    )


MISSED = object()


def by_the_binder(op, *args, **kwargs):
    """The call's results if it needs no Python, and else MISSED."""
    return _binder.call(op._dispatcher.table, lambda args, kwargs: MISSED, args, kwargs)


def run_python(code, *args, env=None, check=True, timeout=120):
    """Run code in a new interpreter. In `env`, None removes a variable."""
    merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env=merged,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
