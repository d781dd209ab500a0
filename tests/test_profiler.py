"""Each op is a row of torch.profiler, whichever way it runs."""

import contextlib
from collections import Counter

import pytest
import torch

import opkiln
from opkiln import ops, optim


@contextlib.contextmanager
def rows():
    found = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield found
    found.update({row.key: row.count for row in profile.key_averages() if row.key.startswith("opkiln::")})


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_forward_pass_is_one_row(mode):
    x, weight = torch.randn(4, 8, requires_grad=True), torch.ones(8)
    with mode():
        expected = ops.rms_norm(x, weight)
        with rows() as found:
            assert torch.equal(ops.rms_norm(x, weight), expected)
            ops.rms_norm(x[:2].detach(), weight=weight)
            ops.swiglu([weight] * 3, weight)
    assert found == {"opkiln::rms_norm": 2, "opkiln::swiglu": 1}


def test_a_backward_pass_is_the_ops_row_inside_its_nodes():
    x = torch.randn(4, 8, requires_grad=True)
    result = ops.softmax(x)
    assert result.grad_fn.name() == "opkiln::softmaxBackward"
    with rows() as found:
        result.backward(x.detach())
    assert found == {"opkiln::softmax": 1, "opkiln::softmaxBackward": 1}


def test_an_optimizers_step_is_one_row():
    params = [torch.ones(3, requires_grad=True) for _ in range(5)]
    for param in params:
        param.grad = torch.ones(3)
    optimizer = optim.AdamW(params)
    with rows() as found:
        optimizer.step()
        optimizer.step()
    assert found == {"opkiln::adam_step": 2}


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
def test_other_routes_have_the_row_too(allow_fallback):
    x, loaded = torch.randn(4, 8), opkiln.get_builder("softmax").load()
    compiled = torch.compile(ops.softmax.__call__, backend="aot_eager", fullgraph=True)
    compiled(x)
    for call in (lambda: ops.softmax(x.double()), lambda: loaded(x), lambda: compiled(x)):
        with rows() as found:
            call()
        assert found["opkiln::softmax"] == 1
