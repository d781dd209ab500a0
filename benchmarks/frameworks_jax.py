"""Times rms_norm and swiglu, forward plus backward, against JAX's own forms: eagerly, and both under jit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

from opkiln import ops
from opkiln._timing import race

ROWS, WIDTH = 512, 2048
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-7, "float16": 2**-10}  # of the largest value


def rms_norm(x: Any, weight: Any) -> Any:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def swiglu(gate: Any, up: Any) -> Any:
    return jax.nn.silu(gate) * up


CASES = [(ops.rms_norm, rms_norm, (WIDTH,)), (ops.swiglu, swiglu, (ROWS, WIDTH))]


def both_passes(function: Callable[..., Any], first: Any, second: Any, cotangent: Any) -> list[Any]:
    result, pull = jax.vjp(function, first, second)
    return [result, *pull(cotangent)]


def finished(function: Callable[..., Any], *arrays: Any) -> Any:
    return jax.block_until_ready(function(*arrays))


def main() -> None:
    random, lines = np.random.default_rng(0), []
    for op, peer, second_shape in CASES:
        for dtype, tolerance in TOLERANCES.items():
            shapes = (ROWS, WIDTH), second_shape, (ROWS, WIDTH)
            arrays = [jnp.asarray(random.normal(size=shape), dtype) for shape in shapes]
            expected = both_passes(peer, *[each.astype("float32") for each in arrays])
            for mode, prepare in (("eager", lambda function: function), ("jit", jax.jit)):
                ours, theirs = (partial(finished, prepare(partial(both_passes, each)), *arrays) for each in (op, peer))
                for found, wanted in zip(ours(), expected, strict=True):
                    np.testing.assert_allclose(found.astype("float32"), wanted, 0, tolerance * abs(wanted).max())
                seconds = race({"opkiln": ours, "jax": theirs}, turn_seconds=0.05)
                times = seconds["opkiln"] * 1e3, seconds["jax"] * 1e3
                lines.append([op.__name__, dtype, mode, *times, times[1] / times[0]])
    print(f"JAX {jax.__version__} on {jax.default_backend()}, {ROWS}x{WIDTH}, forward plus backward\n")
    print(tabulate(lines, ["op", "dtype", "mode", "opkiln ms", "JAX ms", "speed-up"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
