"""The adapters for torch_npu's fused ops, through its real schemas, autograd formulas and Meta kernels."""

from functools import partial

import pytest
import torch
from opkiln.builders.npu import NPUOpBuilder

import opkiln
from npu import references
from npu.references import compare
from npu.stand_in.device import watching
from opkiln import lang as kl
from opkiln import ops
from support import FLOATS, assert_matches

pytestmark = pytest.mark.npu

X, ROW = (2, 3, 40), (40,)


def of_halves(function, order=1):
    return lambda x: function(*x.chunk(2, -1)[::order])


def both(name, wrap=lambda function: function, **options):
    return [wrap(partial(getattr(module, name), **options)) for module in (ops, references)]


def random(shapes, dtype=torch.float32):
    return [torch.randn(each).to(dtype) if isinstance(each, tuple) else each for each in shapes]


ROTARY = ("npu_rotary_mul", "npu_rotary_mul_backward")
LAYER_NORM = ("native_layer_norm", "native_layer_norm_backward")
GEGLU = ("npu_geglu", "npu_geglu_grad")
TAKEN = {
    "rms_norm": (both("rms_norm", eps=0.3), [X, ROW], ("npu_rms_norm", "npu_rms_norm_backward")),
    "rms_norm of a view": (
        both("rms_norm", lambda function: lambda x, weight: function(x.transpose(0, 1), weight)),
        [X, ROW],
        ("npu_rms_norm", "npu_rms_norm_backward"),
    ),
    "add_rms_norm": (both("add_rms_norm", eps=0.3), [X, X, ROW], ("npu_add_rms_norm",)),
    "layer_norm": (both("layer_norm", eps=0.3), [X, ROW, ROW], LAYER_NORM),
    "layer_norm alone": (both("layer_norm"), [X, None, None], LAYER_NORM),
    "softmax": (both("softmax"), [X], ("_softmax", "_softmax_backward_data")),
    "swiglu": (both("swiglu", of_halves), [X], ("npu_swiglu", "npu_swiglu_backward")),
    "swiglu of one row": (both("swiglu", of_halves), [ROW], ("npu_swiglu", "npu_swiglu_backward")),
    "geglu": (both("geglu", of_halves), [X], GEGLU),
    "geglu with tanh": (both("geglu", of_halves, approximate="tanh"), [X], GEGLU),
    "geglu with the gate second": (both("geglu", partial(of_halves, order=-1)), [X], GEGLU),
    "rope BNSD": (both("rope"), [(2, 3, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8)], ROTARY),
    "rope with short tables": (both("rope"), [(2, 3, 5, 8), (5, 8), (5, 8)], ROTARY),
    "rope TND": (both("rope"), [(5, 3, 8), (5, 1, 8), (5, 1, 8)], ROTARY),
    "rope interleaved": (both("rope", interleaved=True), [(2, 5, 3, 8), (5, 1, 8), (5, 1, 8)], ROTARY),
}


@pytest.mark.parametrize("case", TAKEN)
def test_a_vendor_op_comes_first_and_means_the_same(case):
    functions, shapes, names = TAKEN[case]
    for dtype in FLOATS:
        # A vendor's backward pass reads rounded results, so in 16 bits it is more than one rounding off.
        gradients = len(names) == 2 and (dtype == torch.float32 or case.startswith(("rope", "swiglu", "geglu")))
        passes = compare(*functions, random(shapes, dtype), gradients, device="npu:1")
        for seen, name in zip(filter(None, passes), names, strict=False):
            assert seen.operators[name] == 1 and not seen.launches


def test_one_setting_puts_the_generated_kernel_first(prefer_generated):
    forward, backward = compare(ops.rms_norm, references.rms_norm, random([(7, 24), (24,)]))
    assert forward.launches and backward.launches
    assert not forward.operators and not backward.operators


def test_a_call_that_is_refused_goes_on_to_the_generated_kernel():
    forward, backward = compare(ops.add_rms_norm, references.add_rms_norm, random([X, X, ROW]))
    assert forward.launches and backward.launches and not forward.operators


def empty(*shape, dtype=torch.float32, grad=False):
    return torch.empty(shape, dtype=dtype, device="npu", requires_grad=grad)


def accepts(name, *args, **kwargs):
    op = getattr(ops, name)
    signature = op._definition.signature
    return NPUOpBuilder.vendor_op(op).accepts(dict(zip(signature.names, signature.bind(args, kwargs), strict=True)))


def test_what_the_norms_refuse():
    x, row = empty(4, 8), empty(8)
    for name, call in [
        ("rms_norm", lambda x, weight, **options: accepts("rms_norm", x, weight, **options)),
        ("add_rms_norm", lambda x, weight, **options: accepts("add_rms_norm", x, x, weight, **options)),
        ("layer_norm", lambda x, weight, **options: accepts("layer_norm", x, row, weight, **options)),
    ]:
        assert call(x, row), name
        assert call(x, None) == (name == "layer_norm")
        for weight in (empty(4, 8), empty(1), empty(1, 8), empty(8, dtype=torch.float16)):
            assert not call(x, weight), name
        assert not call(x, row, eps=empty())
        assert not call(empty(*[1] * 8, 8), row)
    assert not accepts("rms_norm", row, row)
    assert not accepts("add_rms_norm", x, row, row)
    assert not accepts("add_rms_norm", x, empty(4, 8, dtype=torch.float16), row)
    assert not accepts("add_rms_norm", x, x, empty(8, grad=True))
    with torch.no_grad():
        assert accepts("add_rms_norm", x, x, empty(8, grad=True))


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_gates_must_be_the_halves_of_one_tensor(name):
    x, wide = empty(6, 8), empty(6, 12)
    assert accepts(name, *x.chunk(2, -1))
    assert accepts(name, *x[2:].chunk(2, -1))
    assert accepts(name, x[:, 4:], x[:, :4]) == (name == "geglu")
    for gate, up in [
        (empty(6, 4), empty(6, 4)),
        (x[:, :4], empty(6, 8)[:, 4:]),
        (x[:, :4], x[:1, 4:]),
        (x[:, ::2], x[:, 1::2]),
        (wide[:, :4], wide[:, 4:8]),
        x.chunk(2, 0),
        x[::2].chunk(2, -1),
    ]:
        assert not accepts(name, gate, up)


def test_the_gradient_of_a_gate_reaches_each_half():
    values = torch.randn(X)
    gate, up = values.npu().requires_grad_().chunk(2, -1)
    # This stores each half by itself, as offloading does.
    with watching() as seen, torch.autograd.graph.saved_tensors_hooks(torch.Tensor.cpu, torch.Tensor.npu):
        found = torch.autograd.grad(ops.swiglu(gate, up).sum(), (gate, up))
    assert seen.operators["npu_swiglu_backward"] == 1
    halves = values.double().requires_grad_().chunk(2, -1)
    for ours, theirs in zip(found, torch.autograd.grad(references.swiglu(*halves).sum(), halves), strict=True):
        assert_matches(ours.cpu(), theirs)


def test_what_rope_refuses():
    def takes(x, table, grad=False, **options):
        return accepts("rope", empty(*x), empty(*table, grad=grad), empty(*table), **options)

    assert takes((2, 3, 5, 894), (5, 894)) and not takes((2, 3, 5, 896), (5, 896))
    assert takes((999, 2, 3, 2), (3, 2)) and not takes((1000, 2, 3, 2), (3, 2))
    assert takes((32, 32, 3, 2), (3, 2), grad=True) and not takes((33, 32, 3, 2), (3, 2), grad=True)
    assert takes((27, 37, 3, 2), (3, 2), interleaved=True) and not takes((25, 40, 3, 2), (3, 2), interleaved=True)
    assert takes((2, 3, 5, 8), (2, 1, 5, 8)) and not takes((2, 3, 5, 8), (2, 1, 5, 8), interleaved=True)
    for x, table in [((2, 3, 5, 8), (3, 5, 8)), ((2, 3, 5, 8), (8,)), ((1, 8), (5, 8)), ((2, 2, 3, 5, 8), (5, 8))]:
        assert not takes(x, table)
    x, table = empty(2, 3, 5, 8), empty(5, 8)
    assert not accepts("rope", x, table, empty(2, 1, 5, 8))
    assert not accepts("rope", empty(2, 3, 5, 8, dtype=torch.bfloat16), table, table)  # it would round the tables


def test_what_adam_refuses():
    def takes(**changes):
        tensors = {name: empty(3, 4) for name in ("param", "grad", "exp_avg", "exp_avg_sq")}
        return accepts("adam_step", **tensors | {"step": 1, "weight_decay": 0.1} | changes)

    assert takes() and takes(decoupled_weight_decay=False, weight_decay=0) and takes(max_exp_avg_sq=empty(3, 4))
    for name, value in {
        "decoupled_weight_decay": False,
        "grad_scale": 0.5,
        "master": empty(3, 4),
        "param": empty(3, 4, dtype=torch.bfloat16),
        "max_exp_avg_sq": empty(3, 4, dtype=torch.float16),
        "grad": empty(4),
        "lr": empty(),
        "step": 0,
        "beta2": 1 - 1e-8,
    }.items():
        assert not takes(**{name: value}), name


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.8, 0.5), "eps": 0.1}])
def test_adamw_is_one_fused_call_for_each_device_and_step_count(options):
    starts = random([(9, 7), (3,), (40,), (2, 2)])
    devices = ("npu:0", "npu:1", "npu:0", "npu:0")
    params = [each.to(device).requires_grad_() for each, device in zip(starts, devices, strict=True)]
    expected = [each.double().requires_grad_() for each in starts]
    optimizer = opkiln.optim.AdamW(params, lr=0.01, weight_decay=0.1, **options)
    reference = torch.optim.AdamW(expected, lr=0.01, weight_decay=0.1, **options)
    # The last parameter joins late. A step with a scaled gradient is not the vendor's to take.
    for active, grad_scale, fused_calls in [(3, 1, 2), (4, 1, 3), (4, 0.5, 0), (4, 1, 3)]:
        for param, other in zip(params[:active], expected, strict=False):
            grad = torch.randn(param.shape)
            param.grad, other.grad = grad.to(param.device), grad.double() * grad_scale
        with watching() as seen:
            optimizer.step(grad_scale=grad_scale)
        reference.step()
        assert (seen.operators["_fused_adamw_"], bool(seen.launches)) == (fused_calls, not fused_calls)
    for param, other in zip(params, expected, strict=True):
        assert_matches(param.cpu(), other)
        assert_matches(optimizer.state[param]["exp_avg_sq"].cpu(), reference.state[other]["exp_avg_sq"])


def test_autograd_hears_of_a_fused_step():
    param = torch.randn(6).npu().requires_grad_()
    loss = (param * param).sum()
    with torch.no_grad(), watching() as seen:
        ops.adam_step(param, *(torch.ones(6).npu() for _ in range(3)), 1)
    assert seen.operators["_fused_adamw_"] == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lists_may_mix_routes():
    xs, weights = random([(3, 8), (8,), (2, 16)]), random([(8,), (8,), (16,)])
    call = partial(ops.rms_norm, [each.npu() for each in xs], [each.npu() for each in weights])
    call()
    with watching() as seen:
        ys = call()
    assert (seen.operators["npu_rms_norm"], seen.launches) == (2, 1)
    for y, x, weight in zip(ys, xs, weights, strict=True):
        assert_matches(y.cpu(), references.rms_norm(x.double(), weight.double()))


def test_autocast_changes_no_dtype():
    x, row = random([X, ROW], torch.bfloat16)
    with torch.autocast("npu", torch.bfloat16), watching() as seen:
        assert ops.layer_norm(x.npu(), row.npu(), None).dtype == torch.bfloat16
    assert seen.operators["native_layer_norm"] == 1


def test_a_users_op_of_the_same_name_is_not_the_vendors():
    @opkiln.op(standard=[{"x": kl.float32, "weight": kl.float32}])
    def rms_norm(x: kl.Tensor, weight: kl.Tensor | None, eps: float = 1e-6):
        return x * weight + eps

    forward, _ = compare(rms_norm, lambda x, weight: x * weight + 1e-6, random([X, ROW]), False)
    assert forward.launches and not forward.operators


def test_the_preference_is_read_at_each_call(monkeypatch):
    x, weight = (tensor.npu() for tensor in random([X, ROW]))
    for preferred in ("1", "0", "1"):
        monkeypatch.setenv("OPKILN_PREFER_GENERATED", preferred)
        with watching() as seen:
            ops.rms_norm(x, weight)
        assert seen.operators["npu_rms_norm"] == (preferred == "0")
