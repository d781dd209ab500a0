"""`opkiln.check` with the user's own reference, a tolerance, hand-written gradients and NaN."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opkiln
from opkiln import lang as kl
from opkiln import ops

pytestmark = pytest.mark.filterwarnings("error:opkiln.check")
FLOAT32 = [{"x": kl.float32}]


@opkiln.op(weights=[])
def ema(avg: kl.InOut, x: kl.Tensor, decay: float):
    avg[...] = decay * avg + (1 - decay) * x


@opkiln.op(standard=FLOAT32)
def rounded(x: kl.Tensor):
    return kl.round(x)


rounded.gradient(lambda grad, result: grad)


def straight_through(x):
    return x + (x.round() - x).detach()


def rms_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_right_reference_passes_with_its_gradients(dtype, launches):
    x, weight = leaf(300, 33, dtype=dtype), leaf(33, dtype=dtype)
    report = opkiln.check(ops.rms_norm, x, eps=0.1, weight=weight, reference=rms_norm)
    assert launches and report.gradients == ("x", "weight") and x.grad is None
    assert "the gradient of 'weight' agrees with the given reference" in str(report)
    # Its gradient reads the rounded result.
    assert opkiln.check(ops.softmax, x, reference=lambda x: x.softmax(-1)).gradients == ("x",)
    labels = torch.randint(33, (300,))
    assert "logits" in opkiln.check(ops.cross_entropy, x, labels, reference=F.cross_entropy).gradients


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x, w: rms_norm(x, w) * 1.001, "'result0' differs from the given reference in 13. of 132"),
        (lambda x, w: rms_norm(x, w.detach()), "the gradient of 'weight' differs from the given reference"),
        (lambda x, w: rms_norm(x, w).detach(), "the gradient of 'x' differs from the given reference"),
        (lambda x, w: rms_norm(x, w)[None], r"has shape \(4, 33\), but the given reference gives \(1, 4, 33\)"),
        (lambda x, w: rms_norm(x, w) * torch.nan, "instead of nan"),
        (lambda x, w: (rms_norm(x, w), x), "it has 1 results, but the given reference returns 2"),
        (lambda x, w: None, "returns 0"),
    ],
)
def test_a_reference_that_differs_fails(reference, words):
    with pytest.raises(opkiln.CheckError, match=words):
        opkiln.check(ops.rms_norm, leaf(4, 33), leaf(33), reference=reference)


def test_a_composite_is_compared_as_a_whole():
    x, labels = leaf(6, 9), torch.randint(9, (6,))
    with pytest.raises(opkiln.CheckError, match="cross_entropy: 'result0' differs"):
        opkiln.check(ops.cross_entropy, x, labels, reference=lambda *args: F.cross_entropy(*args, reduction="sum"))
    with pytest.raises(opkiln.CheckError, match="cross_entropy: the gradient of 'logits' differs"):
        opkiln.check(ops.cross_entropy, x, labels, reference=lambda x, y: F.cross_entropy(2 * x - x.detach(), y))


def test_writes_are_compared_item_by_item_whether_made_or_returned():
    averages, x = [torch.randn(5, 7), torch.randn(7).bfloat16()], torch.randn(7)
    before = [each.clone() for each in averages]

    def in_place(avg, x, decay):
        avg.lerp_(x, 1 - decay)

    opkiln.check(ema, averages, x, [0.9, 0.5], reference=in_place)
    opkiln.check(ema, averages, x, decay=0.9, reference=lambda avg, x, decay: avg.lerp(x, 1 - decay))
    for wrong in (lambda avg, x, decay: None, lambda avg, x, decay: in_place(avg, x, 0.9)):
        with pytest.raises(opkiln.CheckError, match="'avg' differs from the given reference"):
            opkiln.check(ema, averages, x, [0.9, 0.5], reference=wrong)
    torch.testing.assert_close(averages, before, rtol=0, atol=0)


def test_integers_are_compared_exactly():
    @opkiln.op
    def successor(i: kl.IntTensor):
        return i + 1

    i = torch.tensor([2**24 + 1, 2**60])
    opkiln.check(successor, i, reference=lambda i: i + 1)
    for wrong in (lambda i: i + 2, lambda i: i.double() + 1):
        with pytest.raises(opkiln.CheckError):
            opkiln.check(successor, i, reference=wrong, tolerance=0.1)


def test_a_numpy_reference_and_no_gradient():
    x = np.random.default_rng(0).normal(size=(3, 9)).astype(np.float32)
    report = opkiln.check(ops.softmax, x, reference=lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True))
    assert "no gradient was compared with the given reference" in str(report)
    with pytest.raises(opkiln.CheckError):
        opkiln.check(ops.softmax, x, reference=np.exp)


def test_the_tolerance_loosens_and_tightens_results_and_gradients():
    def off_by(factor):
        return lambda x, weight: rms_norm(x, weight) * factor

    arguments = ops.rms_norm, leaf(4, 33), leaf(33)
    assert 0.05 < opkiln.check(*arguments, reference=off_by(1.001), tolerance=1e-2).worst < 0.1
    opkiln.check(*arguments, reference=off_by(1 + 5e-6))
    with pytest.raises(opkiln.CheckError):
        opkiln.check(*arguments, reference=off_by(1 + 5e-6), tolerance=1e-6)


@pytest.mark.parametrize("option", [{"reference": 3}, *({"tolerance": each} for each in (-1, np.nan, np.inf, "1"))])
def test_a_bad_option_is_refused(option):
    with pytest.raises(opkiln.ArgumentError, match=f"as its {next(iter(option))}"):
        opkiln.check(ops.softmax, torch.randn(3), **option)


def test_an_ops_own_reference_and_tolerance_stay_its_own():
    @opkiln.op(standard=[{"x": kl.float32, "reference": kl.float32}])
    def excess(x: kl.Tensor, reference: kl.Tensor, tolerance: float = 0.0):
        return x - reference - tolerance

    @opkiln.composite(excess)
    def forwards(x, **options):
        return excess(x, **options)

    x, y = torch.randn(2, 9)
    for op in (excess, forwards):
        opkiln.check(op, x, reference=y, tolerance=-2.0)
        opkiln.check(op, x, reference=y, tolerance=2.0, check_reference=lambda x, reference, tolerance: x - y - 2)
        options = {"reference": y, "tolerance": 2.0, "check_reference": lambda x, **_: x - y - 2.001}
        opkiln.check(op, x, **options, check_tolerance=0.1)
        with pytest.raises(opkiln.CheckError):
            opkiln.check(op, x, **options)
    opkiln.check(excess, x, y, 2.0, reference=lambda x, y, margin: x - y - 2.001, tolerance=0.1)


def test_the_report_is_still_three_fields():
    report = opkiln.check(ops.softmax, leaf(3, 9))
    route, worst, gradients = report
    assert report == (route, worst, gradients) == tuple(report._asdict().values())
    assert report.notes == ("softmax: the hand-written gradient of 'x' agrees with the derived one.",)
    assert pickle.loads(pickle.dumps(report)).notes == report.notes


def test_a_hand_written_gradient_that_differs_is_reported_and_warned_of():
    differs = "the hand-written gradient of 'x' differs from the derived one in 9 of 9"
    with pytest.warns(UserWarning, match=differs) as heard:
        assert differs in str(opkiln.check(rounded, [leaf(9), leaf(9)]))
    assert [each.filename for each in heard] == [__file__]
    assert differs in str(opkiln.check(rounded, torch.randn(9)))
    assert differs in str(opkiln.check(rounded, leaf(9), reference=straight_through))
    with pytest.raises(opkiln.CheckError, match="the gradient of 'x' differs from the given reference"):
        opkiln.check(rounded, leaf(9), reference=torch.round)
    assert "hand-written gradient was not compared" in str(opkiln.check(rounded, leaf(0)))


def test_a_slip_in_one_hand_written_gradient_is_told_from_the_other():
    @opkiln.op(standard=[{"x": kl.float32, "y": kl.float32}])
    def product(x: kl.Tensor, y: kl.Tensor):
        return x * y

    product.gradient(lambda grad, result, x, y: (grad * y, grad * x * 1.001))
    with pytest.warns(UserWarning, match="of 'y' differs"):
        assert "of 'x' agrees" in opkiln.check(product, leaf(5, 9), leaf(9)).notes[0]


def test_an_inlined_hand_written_gradient_is_compared_too():
    @opkiln.op(standard=FLOAT32)
    def outer(x: kl.Tensor):
        return rounded(x * 4) / 4

    with pytest.warns(UserWarning, match="outer: the hand-written gradient of 'x' differs from the derived one"):
        opkiln.check(outer, leaf(9))
    assert opkiln.check(outer, leaf(9), reference=lambda x: straight_through(x * 4) / 4).gradients == ("x",)


def test_data_that_is_all_nan_does_not_pass():
    nan, x = torch.full((3, 8), torch.nan), torch.randn(3, 8)
    for op, *arguments in [
        (ops.softmax, nan),
        (ops.softmax, torch.full((3, 8), -torch.inf)),
        (ops.rms_norm, nan, x[0]),
        (ops.quantize, nan),
        (ema, x, nan, 0.5),
    ]:
        with pytest.raises(opkiln.CheckError, match="all NaN"):
            opkiln.check(op, *arguments)
    with pytest.raises(opkiln.CheckError, match="all NaN"):
        opkiln.check(ops.softmax, nan, reference=lambda x: x.softmax(-1))


def test_some_nan_passes_and_what_it_hides_is_named():
    x = torch.randn(3, 8)
    x[0, 0] = torch.nan
    assert opkiln.check(ops.rms_norm, x, x[1]).notes == ()
    with pytest.warns(UserWarning, match="the gradient of 'weight' was not compared"):
        assert opkiln.check(ops.rms_norm, x.requires_grad_(), leaf(8)).gradients == ("x",)
