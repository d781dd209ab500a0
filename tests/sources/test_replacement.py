import math

import numpy as np
import pytest
import torch

import opkiln
from opkiln import _selftest
from opkiln import lang as kl

SOURCE = """
#include <math.h>
#include <stdint.h>

void norm(const float *x, const float *weight, float *y, int64_t rows, int64_t width, double eps) {
    for (int64_t row = 0; row < rows; row++, x += width, y += width) {
        double sum = 0;
        for (int64_t i = 0; i < width; i++) sum += (double)x[i] * x[i];
        float scale = 1 / sqrt(sum / width + eps);
        for (int64_t i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
    }
}
void blend(float *average, const float *x, int64_t count, double decay) {
    for (int64_t i = 0; i < count; i++) average[i] = decay * average[i] + (1 - decay) * x[i];
}
void spill(float *y, int64_t count) { y[count] = 0; }
"""


@opkiln.op(standard=[{"x": kl.float32, "weight": kl.float32}])
def norm(x: kl.Tensor, weight: kl.Tensor, eps: float = 1e-6):
    return x * kl.rsqrt(kl.mean(x * x) + eps) * weight


@opkiln.op(standard=[{"average": kl.float32, "x": kl.float32}])
def blend(average: kl.InOut, x: kl.Tensor, decay: float):
    average[...] = decay * average + (1 - decay) * x


def suits(x, weight):
    return x.dtype == weight.dtype == "float32" and len(x.shape) > 0 and weight.shape == x.shape[-1:]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = tmp_path_factory.mktemp("kernels") / "kernels.c"
    source.write_text(SOURCE)
    return opkiln.load_sources("kernels", source)


@pytest.fixture(autouse=True)
def _restored():
    yield
    for op in (norm, blend):
        op.kernel("cpu")(None)


@pytest.fixture
def calls(library):
    """Replaces norm's kernel, and lists the shapes that it has run on."""
    shapes = []

    @norm.kernel("cpu", when=suits)
    def my_norm(x, weight, eps, out):
        shapes.append(tuple(x.shape))
        library.norm(x, weight, out, math.prod(x.shape[:-1]), x.shape[-1], eps)

    return shapes


def expected(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps) * weight


def test_it_never_sees_a_misaligned_array():
    seen = []
    norm.kernel("cpu")(lambda x, out: seen.append(x.flags.aligned) or out.fill(0))
    misaligned = np.zeros(13, np.uint8)[1:].view(np.float32)
    assert not misaligned.flags.aligned
    norm(misaligned, np.ones(3, np.float32))
    assert seen == [True]


def test_calls_take_it_whatever_the_layout_until_it_is_removed(calls):
    x, weight = torch.randn(9, 5).T, torch.randn(18)[::2]
    for _ in range(3):
        torch.testing.assert_close(norm(x, weight, eps=0.5), expected(x, weight, 0.5))
    np.testing.assert_allclose(norm(x.numpy(), weight.numpy()), expected(x, weight), rtol=1e-5)
    assert calls == [(5, 9)] * 4
    assert norm.explain(x, weight).endswith(": the hand-written cpu kernel my_norm.")
    opkiln.get_builder(norm).load()(x, weight)
    norm.kernel("cpu")(None)
    torch.testing.assert_close(norm(x, weight), expected(x, weight))
    assert len(calls) == 4
    assert "a fused cpu kernel" in norm.explain(x, weight)


def test_it_replaces_a_kernel_that_has_run_before():
    x = torch.ones(3)
    for _ in range(4):
        norm(x, x)
    norm.kernel("cpu")(lambda out: out.fill_(7))
    assert norm(x, x).tolist() == [7, 7, 7]


def test_a_declined_call_and_another_backends_kernel_leave_the_generated_one(calls):
    norm.kernel("ascend")(lambda out: pytest.fail("it is for another backend"))
    x, per_row = torch.randn(4, 6), torch.randn(4, 1)
    torch.testing.assert_close(norm(x, per_row), expected(x, per_row))
    assert "my_norm declines this call, so a fused cpu kernel" in norm.explain(x, per_row)
    assert calls == []
    norm([x, x], [per_row, torch.ones(6)])
    assert calls == [(4, 6)]


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_still_come_from_the_definition(calls, compiled):
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    call = torch.compile(lambda *args: norm(*args), backend="eager", fullgraph=True) if compiled else norm
    cotangent = torch.randn(3, 8)
    found = torch.autograd.grad(call(x, weight), (x, weight), cotangent)
    torch.testing.assert_close(found, torch.autograd.grad(expected(x, weight), (x, weight), cotangent))
    assert calls == [(3, 8)]


def test_writes_in_place_reach_strided_tensors_and_need_no_generated_kernel(library, monkeypatch):
    monkeypatch.setenv("OPKILN_JIT", "0")
    blend.kernel("cpu")(lambda average, x, decay: library.blend(average, x, math.prod(x.shape), decay))
    memory, other = torch.zeros(6), torch.zeros(2)
    blend([memory[::2], other], [torch.ones(3), torch.ones(2)], [0.75, 0.5])
    assert (memory.tolist(), other.tolist()) == ([0.25, 0] * 3, [0.5, 0.5])
    with pytest.raises(opkiln.ArgumentError, match="shares memory"):
        blend(memory[1:], memory[:-1], 0.5)


def test_check_and_selftest_pass_a_right_kernel(calls):
    assert "hand-written cpu kernel my_norm" in opkiln.check(norm, torch.randn(4, 33), torch.randn(33)).route
    report = _selftest.run([norm], "cpu", dtypes=["float32"], cases=["width-33", "stepped", "broadcast-columns"])
    assert report.passed, report
    assert "2 of its 3 cases ran the hand-written cpu kernel my_norm" in str(report)


@pytest.mark.parametrize(("fault", "words"), [("eps", "differs from the float64"), ("spill", "outside its bounds")])
def test_check_and_selftest_catch_a_wrong_kernel(library, fault, words):
    @norm.kernel("cpu", when=suits)
    def wrong(x, weight, eps, out):
        library.norm(x, weight, out, math.prod(x.shape[:-1]), x.shape[-1], eps + 0.01 * (fault == "eps"))
        if fault == "spill":
            library.spill(out, math.prod(x.shape))

    [report] = _selftest.run([norm], "cpu", dtypes=["float32"], cases=["width-7"]).ops
    assert report.result == "failed"
    assert report.failures[0].problem.startswith("with the hand-written cpu kernel wrong, the result ")
    assert words in report.failures[0].problem
    if fault == "eps":
        with pytest.raises(opkiln.CheckError, match="hand-written cpu kernel wrong"):
            opkiln.check(norm, torch.randn(4, 7), torch.randn(7))


def test_selftest_does_not_pass_a_kernel_that_it_never_ran():
    norm.kernel("cpu", when=lambda x: x.shape == (1234,))(lambda out: None)
    report = _selftest.run([norm], "cpu", dtypes=["float32"], cases=["width-7"])
    assert not report.passed
    assert "declined every case" in str(report)


def test_a_wrong_signature_is_explained():
    with pytest.raises(opkiln.ArgumentError, match=r"cannot be given 'wieght'\. Did you mean 'weight'"):
        norm.kernel("cpu")(lambda x, wieght, out: None)
    with pytest.raises(opkiln.ArgumentError, match="`when` cannot be given 'eps'"):
        norm.kernel("cpu", when=lambda eps: True)(lambda out: None)
    with pytest.raises(opkiln.UnknownNameError, match="Did you mean 'cuda'"):
        norm.kernel("cudda")
    for kernel, words in ((lambda x: None, "must take `out`"), (lambda x, out: x + 1, "returned a value")):
        norm.kernel("cpu")(kernel)
        with pytest.raises(opkiln.ArgumentError, match=words):
            norm(torch.ones(2), torch.ones(2))
