"""Run by test_mindspore.py: these modes change the state of the whole process."""

import inspect
import os
import sys

import numpy as np
import pytest

import opkiln
from opkiln.ops import rms_norm

inspect.getmembers(rms_norm)
assert "mindspore" not in sys.modules
os.environ.update(MS_DEV_SAVE_GRAPHS="1", MS_DEV_SAVE_GRAPHS_PATH="graphs")

import mindspore as ms  # noqa: E402

x, other = (ms.Tensor(each) for each in np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32))


def own(x):
    return (x * ms.ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-6) * other[0]).sum()


def fused(x):
    return rms_norm(x, other[0]).sum()


def traced(x):
    return fused(x)


class Network(ms.nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm, self.weight = rms_norm, ms.Parameter(other[0].copy())

    def construct(self, x):
        return self.norm(x, self.weight).sum()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.asnumpy(), expected.asnumpy(), 1e-5, 1e-5)


gradient = ms.grad(own)(x)
for mode in ("bytecode", "trace"):
    compiled = ms.jit(fused, capture_mode=mode)
    for each in (x, other):
        assert_close(compiled(each), own(each))
assert_close(ms.grad(ms.jit(fused, capture_mode="bytecode"))(x), gradient)

ms.set_context(mode=ms.GRAPH_MODE)
assert_close(ms.grad(Network())(x), gradient)
ms.set_context(mode=ms.PYNATIVE_MODE)

with pytest.raises(opkiln.ArgumentError, match="keeps no gradient"):
    ms.grad(ms.jit(traced, capture_mode="trace"))(x)
os._exit(0)  # after any exception in a trace, MindSpore hangs at exit
