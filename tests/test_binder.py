"""What the binder takes with no Python, and that it declines all that it cannot read."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import opkiln
from opkiln import lang as kl
from opkiln import ops
from opkiln._graph.shapes import Shapes
from opkiln._runtime import _binder, descriptors
from opkiln._runtime.adapter import adapter_for
from opkiln._runtime.arguments import Arguments
from support import MISSED, assert_matches, by_the_binder

HAS_EXCHANGE = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


def python_calls(function):
    """The names of the Python functions that run inside it."""
    names = []
    gc.collect()  # or a collection inside might run finalisers
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_one_entry_serves_every_shape_and_way_of_passing():
    op = opkiln.op(ops.layer_norm.__wrapped__)
    op(torch.ones(2, 3), torch.ones(3), torch.ones(3))
    for shape in [(5,), (1, 1), (7, 33), (2, 3, 4, 5), (1,) * 28 + (2, 9)]:
        x, weight, bias = torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]), *torch.randn(2, shape[-1])
        expected = F.layer_norm(x.double(), shape[-1:], weight.double(), bias.double(), 0.25)
        assert_matches(by_the_binder(op, x, weight, bias, 0.25), expected)
        assert_matches(by_the_binder(op, bias=bias, eps=np.float32(0.25), weight=weight, x=x), expected)
        assert_matches(by_the_binder(op, (x, x), weight, [bias, bias], [1, torch.tensor(0.25)])[1], expected)
    assert len(op._dispatcher.table.entries) == 1


@pytest.mark.skipif(not HAS_EXCHANGE, reason="without the exchange API, the adapter reads each tensor")
def test_a_new_shape_runs_no_python_beyond_the_ops_front():
    ops.swiglu(torch.ones(3), torch.ones(3))
    x, many = torch.ones(17, 19), [torch.ones(n) for n in range(1, 50)]
    for call in (lambda: ops.swiglu(x, up=x), lambda: ops.swiglu(many, many)):
        assert python_calls(call) == ["__call__", "is_dynamo_compiling"]


def test_gradients_of_new_shapes_need_no_new_entry():
    op = opkiln.op(ops.rms_norm.__wrapped__)
    op(torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True))
    for shape, weight_shape in [((4, 9), (9,)), ((2, 3, 5), (3, 1)), ((6,), (2, 6)), ((3, 2), ())]:
        ours = [torch.randn(size, requires_grad=True) for size in (shape, weight_shape)]
        x, weight = theirs = [tensor.detach().double().requires_grad_() for tensor in ours]
        result, expected = by_the_binder(op, *ours), F.rms_norm(x, shape[-1:], eps=1e-6) * weight
        cotangent = torch.randn_like(result)
        found = torch.autograd.grad(result, ours, cotangent)
        for actual, reference in zip(found, torch.autograd.grad(expected, theirs, cotangent.double()), strict=True):
            assert_matches(actual, reference, scale=8)
    assert len(op._dispatcher.table.entries) == 1


class Subclass(torch.Tensor):
    pass


def shrunk(x):
    x = x.clone()
    x.untyped_storage().resize_(x.nbytes - 4)
    return x


DECLINED = {
    "dtype": torch.Tensor.half,
    "dtype of the same size": torch.Tensor.int,
    "a dtype that no kernel has": lambda x: x.to(torch.complex64),
    "shape": lambda x: x[:3],
    "too many axes": lambda x: x[(None,) * 29],
    "device": lambda x: x.to("meta"),
    "gradient": lambda x: x.clone().requires_grad_(),
    "negated": torch._neg_view,
    "symbolic zero": lambda x: torch._efficientzerotensor(x.shape),
    "part of a symbolic zero": lambda x: torch._efficientzerotensor(5, 4)[1:],
    "functional": torch._to_functional_tensor,
    "batched": lambda x: torch._C._functorch._add_batch_dim(x[None], 0, 1),
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "lazy": lambda x: torch.nn.UninitializedParameter(False),
    "shrunk": shrunk,
    "numpy": torch.Tensor.numpy,
    "number": lambda x: 1.0,
    "none": lambda x: None,
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_it_takes_just_the_tensors_whose_memory_holds_their_values():
    op, x = opkiln.op(ops.swiglu.__wrapped__), torch.randn(4, 4)
    op(x, x)
    assert (adapter_for(x)._reader.exchange is not None) == HAS_EXCHANGE

    def taken(other):
        calls = by_the_binder(op, x, other), by_the_binder(op, x, [x] * 70 + [other])
        assert calls[1] is MISSED or torch.equal(calls[1][-1], calls[0])
        return {result is not MISSED for result in calls}

    with torch.inference_mode():
        inferred = x.clone()
    for alike in (x.t(), torch.randn(5, 4)[1:], torch.nn.Parameter(x, False), inferred):
        assert taken(alike) == {True}
    subclassed = x.as_subclass(Subclass)
    assert taken(subclassed) == {False}  # until its __torch_function__ has the call
    with torch._C.DisableTorchFunctionSubclass():
        assert taken(subclassed) == {True}
    with torch.no_grad():
        assert taken(torch.nn.Parameter(x)) == {True}
    assert {name: taken(change(x)) for name, change in DECLINED.items()} == {name: {False} for name in DECLINED}
    with torch.autograd.forward_ad.dual_level():
        assert taken(x) == {False}
    with FlopCounterMode(display=False):
        assert taken(x) == {False}


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
def test_a_cotangents_tangent_reaches_the_gradient():
    x, up, cotangent, tangent = torch.randn(4, 5)
    result = ops.swiglu(x.requires_grad_(), up)
    [expected] = torch.autograd.grad(F.silu(x) * up, x, tangent)
    with torch.autograd.forward_ad.dual_level():
        [gradient] = torch.autograd.grad(result, x, torch.autograd.forward_ad.make_dual(cotangent, tangent))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(gradient).tangent, expected)


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
def test_a_saved_reduction_is_guarded_like_any_tensor():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8)
    [expected] = torch.autograd.grad(F.rms_norm(x, (8,), weight, 1e-6).sum(), x)

    def gradient(change):
        def unpack(tensor):
            return change(tensor) if tensor.numel() == 3 else tensor

        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
            return torch.autograd.grad(ops.rms_norm(x, weight).sum(), x)[0]

    torch.testing.assert_close(gradient(lambda tensor: torch._neg_view(-tensor)), expected)
    with pytest.raises(opkiln.ArgumentError, match="storage"):
        gradient(shrunk)


def test_a_scalar_on_the_meta_device_is_refused():
    with pytest.raises(opkiln.ArgumentError, match="'eps' is on the meta device"):
        ops.rms_norm(torch.ones(2), torch.ones(2), torch.empty((), device="meta"))


@opkiln.op(weights=[])
def every_form(whole: kl.Tensor, halves: kl.Tensor, rows: kl.PerRow, state: kl.InOut | None = None):
    low, high = kl.split(halves, 2)
    if state is not None:
        state += low
    return whole + high * rows, kl.per_row(kl.sum(whole)), kl.concat(low, high)


SHAPES = st.lists(st.sampled_from([1, 1, 2, 2, 4, 3]), max_size=3).map(tuple)


@given(st.lists(st.tuples(SHAPES, SHAPES, SHAPES, st.none() | SHAPES), min_size=30, max_size=30))
def test_it_agrees_with_the_python_that_words_shape_errors(cases):
    for case in cases:
        sizes = tuple(shape for shape in case if shape is not None)
        fitting = [np.ones(shape, "f") for shape in ((1,), (2,), (), (1,))[: len(sizes)]]
        arguments = Arguments(every_form._definition, adapter_for(fitting[0]), [*fitting, None][:4])
        descriptor = descriptors.packed(descriptors.words(arguments.program, arguments.buffers, has_rows=True))
        layout = _binder.dense_layout(descriptor, sizes, (True,) * len(arguments.buffers))
        try:
            domain = Shapes(arguments.program, sizes, arguments.labels).domain
        except opkiln.ArgumentError:
            assert layout is None, sizes
        else:
            assert layout[0] * np.prod(layout[2 : 2 + layout[1]]) == np.prod(domain), sizes


def test_calls_leave_no_reference_behind():
    op = opkiln.op(ops.adam_step.__wrapped__)
    tensors = [torch.ones(4) for _ in range(4)]
    rate, leaf = np.float32(0.5), torch.ones(4, requires_grad=True)

    def calls():
        op(*tensors, 1, lr=rate)
        op._dispatcher.prepare(op._dispatcher.bound((*[[tensor] for tensor in tensors], 1), {}))
        torch.autograd.grad(ops.rms_norm(leaf, tensors[0], rate), leaf, tensors[1])
        ops.rms_norm([tensors[0]] * 3, tensors[1])
        for wrong in (tensors[1], torch.ones(3), None):
            with pytest.raises(opkiln.ArgumentError):
                op(wrong, *tensors[1:], 1)

    calls()
    watched = [*tensors, rate, leaf, op._dispatcher.table, *op._dispatcher.table.entries.values()]
    gc.collect()
    before = [*map(sys.getrefcount, watched)]
    for _ in range(20):
        calls()
    gc.collect()
    assert [*map(sys.getrefcount, watched)] == before
    result, definition = weakref.ref(ops.rms_norm([tensors[0]], tensors[1])[0]), weakref.ref(op._definition)
    op = watched = None
    gc.collect()
    assert result() is definition() is None


def test_the_tests_of_calls_pass_on_a_torch_with_no_exchange_api():
    code = """if True:
        import sys, pytest, torch
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            del torch.Tensor.__dlpack_c_exchange_api__
        sys.exit(pytest.main(sys.argv[1:]))
    """
    files = [Path(__file__), Path(__file__).with_name("test_calls.py")]
    chosen = "not no_exchange_api and not billion and not thread_count and not agrees and not written_exactly"
    command = [sys.executable, "-c", code, *files, "-q", "-k", chosen]
    cache = {"SHARED_KERNELS": os.environ["OPKILN_CACHE_DIR"]}
    done = subprocess.run([*command, "-p", "no:cacheprovider"], env=os.environ | cache, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    assert " 1 skipped" in done.stdout  # the test that needs the API
