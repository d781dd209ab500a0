"""Times ops, forward and backward, and AdamW's step against Paddle's own eager forms on the CPU."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from tabulate import tabulate

import opkiln.paddle
from opkiln import ops
from opkiln._timing import race

SHAPE, EPS = (512, 2048), 1e-6
TOLERANCES = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}  # of the largest value
OWN = {
    "rms_norm": {
        "fused": lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, EPS)[0],
        "plain": lambda x, weight: x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + EPS) * weight,
    },
    "swiglu": {"fused": F.swiglu, "plain": lambda gate, up: F.silu(gate) * up},
}
MODELS = {
    "24 of 1024x1024": [(1024, 1024)] * 24,
    "a 12-layer encoder, 256 wide": ([(256, 256), (256,)] * 4 + [(256, 1024), (1024,), (1024, 256)] + [(256,)] * 5)
    * 12,
}


def through_float32(function, *inputs):
    """Paddle has next to no 16-bit arithmetic on the CPU."""
    return function(*[each.astype("float32") for each in inputs]).astype(inputs[0].dtype)


def both_passes(function, inputs, cotangent):
    for each in inputs:
        each.clear_gradient(False)
    result = function(*inputs)
    result.backward(cotangent)
    return [result, *[each.grad for each in inputs]]


def check(found, expected, tolerance):
    for ours, own in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, own, 0, tolerance * np.abs(own).max())


def as_arrays(tensors):
    return [each.astype("float32").numpy() for each in tensors]


def op_row(name, dtype):
    inputs = [paddle.randn(shape).astype(dtype) for shape in (SHAPE, SHAPE if name == "swiglu" else SHAPE[1:])]
    for each in inputs:
        each.stop_gradient = False
    timed = partial(partial, both_passes, inputs=inputs, cotangent=paddle.randn(SHAPE).astype(dtype))
    rivals = {"opkiln": timed(getattr(ops, name))}
    found = as_arrays(rivals["opkiln"]())
    for form, function in OWN[name].items():
        for label, run in ((form, timed(function)), (f"{form}, in float32", timed(partial(through_float32, function)))):
            try:
                expected = as_arrays(run())
            except RuntimeError as error:
                if "NotFound" not in str(error):  # Paddle has no such kernel
                    raise
            else:
                check(found, expected, TOLERANCES[dtype])
                rivals[label] = run
                break
    return row(name, dtype, race(rivals))


def optimizer_row(name, shapes):
    rivals, results = {}, []
    for label, optimizer_class in (("opkiln", opkiln.paddle.AdamW), ("AdamW", paddle.optimizer.AdamW)):
        paddle.seed(0)
        parameters = [paddle.create_parameter(shape, "float32") for shape in shapes]
        for each in parameters:
            each.grad = paddle.randn(each.shape)
        rivals[label] = optimizer_class(parameters=parameters).step
        rivals[label]()
        results.append(as_arrays(parameters))
    check(*results, TOLERANCES["float32"])
    return row(f"AdamW, {name}", "float32", race(rivals))


def row(name, dtype, seconds):
    ours = seconds.pop("opkiln")
    best = min(seconds, key=seconds.get)
    return name, dtype, ours * 1e3, seconds[best] * 1e3, best, seconds[best] / ours


if __name__ == "__main__":
    paddle.set_device("cpu")  # where every op has finished when it returns
    rows = [op_row(name, dtype) for name in OWN for dtype in TOLERANCES]
    rows += [optimizer_row(*model) for model in MODELS.items()]
    print(tabulate(rows, ["", "dtype", "opkiln, ms", "Paddle, ms", "its faster form", "ratio"], "github", ".2f"))
