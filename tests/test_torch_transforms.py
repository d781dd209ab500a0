"""Hand-written gradients under torch.func, tensor subclasses, and the names in a composite's errors."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import opkiln
from opkiln import lang as kl
from opkiln import ops

falls_back = pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")


@opkiln.op(standard=[{"x": kl.float32, "step": kl.float32}])
def snapped(x: kl.Tensor, step: kl.Tensor):
    levels = kl.round(x / step)
    return levels * step, kl.sum(x * x), kl.cast(levels, kl.int32)


@snapped.gradient
def _straight_through(grads, results, x, step):
    return grads[0] + 2 * x * grads[1], grads[0] * (results[0] - x) / step


def ours(x, step):
    y, squares, _ = snapped(x, step)
    return y.sin() * squares


def theirs(x, step):
    levels = x / step
    return ((levels + (levels.round() - levels).detach()) * step).sin() * (x * x).sum(-1, keepdim=True)


def summed(f):
    return lambda *tensors: f(*tensors).sum()


def in_forward_mode(f, x, step):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), step)).tangent


def backward_after(f, *tensors):
    leaves = [each.clone().requires_grad_() for each in tensors]
    return torch.autograd.grad(f(*leaves).sum(), leaves)


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f, *xs: func.grad(summed(f), BOTH)(*xs),
    "vjp": lambda f, x, step: func.vjp(f, x, step)[1](x),
    "jacrev": lambda f, *xs: func.jacrev(f, BOTH)(*xs),
    "jvp": lambda f, *xs: func.jvp(f, xs, xs),
    "jacfwd": lambda f, *xs: func.jacfwd(f, 1)(*xs),
    "dual": in_forward_mode,
    "vmap of grad": lambda f, *xs: func.vmap(func.grad(summed(f), BOTH), (0, None))(*xs),
    "grad of vmap": lambda f, *xs: func.grad(summed(func.vmap(f, (0, None))), BOTH)(*xs),
    "jvp of vmap": lambda f, *xs: func.jvp(func.vmap(f, (0, None)), xs, xs),
    "backward after vmap": lambda f, *xs: backward_after(func.vmap(f, (0, None)), *xs),
    "an outer grad": lambda f, x, step: func.grad(lambda x: func.grad(lambda c: (c * f(x, step)).sum())(x).sum())(x),
    "hessian": lambda f, *xs: func.hessian(summed(f))(*xs),
    "reverse twice": lambda f, *xs: func.jacrev(func.jacrev(summed(f)))(*xs),
    "forward twice": lambda f, *xs: func.jacfwd(func.jacfwd(summed(f)))(*xs),
    "forward twice of vmap": lambda f, *xs: func.jacfwd(func.jacfwd(summed(func.vmap(f, (0, None)))))(*xs),
    "reverse of forward": lambda f, *xs: func.jacrev(func.jacfwd(summed(f)))(*xs),
    "linearize": lambda f, x, step: func.linearize(lambda x: f(x, step), x)[1](x),
    "negated view": lambda f, *xs: backward_after(lambda x, step: f(x._neg_view(), step), *xs),
    "wrapper": lambda f, x, step: backward_after(f, TwoTensor(x, x), TwoTensor(step, step))[0].a,
}


@falls_back
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_hand_written_gradient_holds_under(name, allow_fallback):
    tensors = torch.randn(2, 3), torch.rand(3) + 0.2
    torch.testing.assert_close(*(TRANSFORMS[name](f, *tensors) for f in (ours, theirs)), rtol=1e-4, atol=1e-5)


@falls_back
@pytest.mark.parametrize("name", ["grad", "jvp", "vmap of grad"])
def test_transforms_compile(name, allow_fallback):
    tensors = torch.randn(2, 3), torch.rand(3) + 0.2
    torch.compiler.reset()
    compiled = torch.compile(lambda *xs: TRANSFORMS[name](ours, *xs), backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), TRANSFORMS[name](theirs, *tensors), rtol=1e-4, atol=1e-5)


def test_functionalize_runs_and_says_that_it_cannot_keep_the_gradient(allow_fallback):
    x = torch.randn(2, 3)
    with pytest.warns(opkiln.FallbackWarning, match="does not use its hand-written gradient"):
        torch.testing.assert_close(func.functionalize(ops.softmax)(x), x.softmax(-1))


class Tagged(torch.Tensor):
    pass


class Labelled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            result.made_by = function.__name__
        return result


def test_a_subclass_survives_a_call(launches):
    x, w, target = torch.randn(3, 8, requires_grad=True), torch.randn(8), torch.tensor([0, 1, 2])
    expected = F.rms_norm(x, (8,), w, 1e-6)
    ops.rms_norm(x, w)  # a remembered entry must not catch the next calls
    launches.clear()
    for _ in range(2):
        for y in (ops.rms_norm(x.as_subclass(Tagged), w), ops.rms_norm(x, w.as_subclass(Tagged))):
            assert type(y) is Tagged
            torch.testing.assert_close(y, expected)
            cotangent = x.detach().as_subclass(Tagged)
            gradients = [torch.autograd.grad(each, x, cotangent, retain_graph=True)[0] for each in (y, expected)]
            torch.testing.assert_close(*gradients)
    assert len(launches) == 8
    tagged = x.detach().as_subclass(Tagged)
    results = [
        *ops.add_rms_norm(tagged, tagged, w),
        *ops.swiglu([tagged] * 2, [tagged] * 2),
        *ops.quantize(tagged),
        ops.cross_entropy(tagged, target),
        ops.linear_cross_entropy(tagged, x, target),
        opkiln.get_builder("swiglu").load()(tagged, tagged),
    ]
    assert {*map(type, results)} == {Tagged}
    assert ops.rms_norm(x.as_subclass(Labelled), w).made_by == "rms_norm"
    assert type(ops.rms_norm(torch.nn.Parameter(x), w)) is torch.Tensor


def test_a_subclass_is_written_in_place():
    parameter = torch.ones(3).as_subclass(Tagged)
    ops.sgd_step(parameter, torch.ones(3), None, lr=0.25)
    assert parameter.tolist() == [0.75] * 3


@opkiln.op(standard=[{"x": kl.float32}])
def _root(x: kl.Tensor):
    return kl.sqrt(kl.require(x, x >= 0, "'x' is negative"))


@opkiln.composite(_root)
def inner(x):
    return _root(x)


@opkiln.composite(inner)
@torch.no_grad()
def outer(x):
    return inner(x)


def test_errors_and_warnings_name_what_was_called(allow_fallback):
    for called in (_root, inner, outer):
        for form in (called, called, called.reference):  # the second call is the binder's
            with pytest.raises(opkiln.DataError, match=rf"^{called.__name__}: 'x' is negative"):
                form(-torch.ones(2))
        with pytest.raises(opkiln.ArgumentError, match=rf"^{called.__name__}: 'x' has dtype int64"):
            called(torch.tensor([1]))
        with pytest.warns(opkiln.FallbackWarning, match=rf"^{called.__name__} runs as plain"):
            called(torch.ones(2, dtype=torch.float64))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("loss", [ops.cross_entropy, ops.linear_cross_entropy])
def test_a_bad_label_names_the_loss(loss, is_compiled):
    tensors = [torch.randn(3, 3, requires_grad=True)] * (1 if loss is ops.cross_entropy else 2)
    torch.compiler.reset()
    call = torch.compile(lambda *xs: loss(*xs), backend="aot_eager", fullgraph=True) if is_compiled else loss
    for _ in range(2):
        with pytest.raises(opkiln.DataError, match=rf"^{loss.__name__}: 'target' holds a class"):
            call(*tensors, torch.tensor([0, 9, 1]))
