"""opkiln against MindSpore's own eager ops and AdamW, on the CPU. Run it in the environment of ci/frameworks."""

import os
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore.experimental import optim

from opkiln._timing import race
from opkiln.mindspore import AdamW
from opkiln.ops import rms_norm, swiglu

SHAPE = (512, 2048)
TOLERANCES = {ms.float32: 1e-4, ms.float16: 1e-2, ms.bfloat16: 3e-2}  # of the largest value


def own_rms_norm(x, weight):
    return x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 1e-6) * weight


def own_swiglu(gate, up):
    return ops.silu(gate) * up


def widened(function):
    return lambda *tensors: function(*(each.astype(ms.float32) for each in tensors)).astype(tensors[0].dtype)


def both_passes(function, tensors, cotangent):
    differentiate = ops.GradOperation(get_all=True, sens_param=True)(lambda first, second: function(first, second))

    def run():
        gradients = differentiate(*tensors, cotangent)
        gradients[-1].data_ptr()  # waits for all that is queued
        return gradients

    return run


def assert_close(actual, expected, dtype):
    for found, wanted in zip(actual, expected, strict=True):
        found, wanted = (each.astype(ms.float32).asnumpy() for each in (found, wanted))
        np.testing.assert_allclose(found, wanted, 0, TOLERANCES[dtype] * np.abs(wanted).max())


def show(name, times):
    fused = times.pop("opkiln")
    rival = min(times, key=times.get)
    print(
        f"| {name} | {fused * 1e3:.2f} | {times[rival] * 1e3:.2f} ({rival}) | {times[rival] / fused:.2f} |", flush=True
    )


def time_op(op, own, shapes, dtype, random):
    *tensors, cotangent = (ms.Tensor(random.normal(size=shape), ms.float32).astype(dtype) for shape in (*shapes, SHAPE))
    forms = {"opkiln": op}
    if dtype != ms.bfloat16:  # for which MindSpore's CPU has hardly any op
        forms["plain ops"] = own
    if dtype != ms.float32:
        forms["plain ops in float32"] = widened(own)
    runs = {name: both_passes(form, tensors, cotangent) for name, form in forms.items()}
    exact = list(forms)[-1]
    assert_close([op(*tensors), *runs["opkiln"]()], [forms[exact](*tensors), *runs[exact]()], dtype)
    show(f"{op.__name__}, {dtype}", race(runs))


def time_adamw(jit, random):
    values = [random.normal(size=shape).astype(np.float32) for shape in [(512, 1024), (1024,)] * 8]
    gradients = tuple(map(ms.Tensor, values))

    def synchronised(step, optimizer):
        step(*gradients)
        optimizer.parameters[-1].data_ptr()

    def rival(optimizer_class):
        optimizer = optimizer_class([ms.Parameter(ms.Tensor(each.copy()), f"p{n}") for n, each in enumerate(values)])

        def step(*gradients):
            return optimizer(gradients)

        run = partial(synchronised, ms.jit(step) if jit else step, optimizer)
        run()
        return optimizer.parameters, run

    (actual, fused), (expected, own) = rival(AdamW), rival(optim.AdamW)
    assert_close(actual, expected, ms.float32)
    show(f"AdamW, 4.2M values{', under ms.jit' * jit}", race({"opkiln": fused, "experimental.optim": own}))


def main():
    os.environ["OPKILN_FALLBACK"] = "0"
    ms.set_device("CPU")
    random = np.random.default_rng(0)
    print("| Forward and backward, or a step | opkiln (ms) | MindSpore (ms) | Times as fast |\n|---|---|---|---|")
    for dtype in TOLERANCES:
        time_op(rms_norm, own_rms_norm, [SHAPE, SHAPE[1:]], dtype, random)
        time_op(swiglu, own_swiglu, [SHAPE, SHAPE], dtype, random)
    for jit in (False, True):
        time_adamw(jit, random)


if __name__ == "__main__":
    main()
