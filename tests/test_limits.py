"""Each limit is refused just beyond it and works at it, and the work below it is linear."""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import opkiln
from large_graphs import GRAPHS, diamonds
from opkiln import lang as kl
from opkiln._graph import limits
from support import assert_matches

float32_op = opkiln.op(standard=[{"x": kl.float32}])


def unary(function):
    def traced(x: kl.Tensor):
        return function(x)

    return float32_op(traced)


def with_arguments(names, annotation, body):
    scope = {"kl": kl}
    exec(f"def wide(x: kl.Tensor, {', '.join(f'{name}: {annotation}' for name in names)}): return {body}", scope)
    return opkiln.op(standard=[dict.fromkeys(["x", *names * (annotation == "kl.Tensor")], kl.float32)])(scope["wide"])


def rounds(x, count):
    mean = 0
    for _ in range(count):
        mean = kl.amax(x + mean)
    return mean


def test_a_runaway_trace_is_stopped_as_it_grows_and_only_once():
    turns = []

    @opkiln.op
    def runaway(x: kl.Tensor, a: bool = False, b: bool = False):
        while True:
            turns.append(None)
            x = x + 1

    with pytest.raises(opkiln.TraceError, match=r"more values than the limit of 8,192(.|\n)*x = x \+ 1"):
        runaway(torch.ones(1))
    assert len(turns) < limits.MOST_VALUES


@pytest.mark.parametrize(
    ("function", "most", "message"),
    [
        (lambda x, n: (x,) * n, 60, "61 results"),
        (lambda x, n: kl.split(x, n)[0], 32, "33 parts"),
        (lambda x, n: kl.concat(*[x] * n), 32, "33 parts"),
        (lambda x, n: kl.split(sum([x] * n), 32)[0], 254, "each part of a split counts"),
        (lambda x, n: sum(kl.sum(x + k) for k in range(n)), 256, "257 reductions"),
        (rounds, 180, "181 rounds of reductions"),
        (lambda x, n: kl.require(x, x > 0, "é" * n), 250, "502 bytes"),
    ],
)
def test_an_op_beyond_a_limit_is_refused(function, most, message):
    x = torch.ones(32)
    unary(lambda x: function(x, most)).reference(x)
    with pytest.raises(opkiln.TraceError, match=message):
        unary(lambda x: function(x, most + 1)).reference(x)


def test_too_many_arguments_or_combinations_are_refused_at_the_definition():
    names = [f"a{n}" for n in range(60)]
    with pytest.raises(opkiln.TraceError, match="op 'wide': it has 61 arguments, and the limit is 60"):
        with_arguments(names, "float", "x")
    with_arguments(names[:10], "bool", "x")
    with pytest.raises(opkiln.TraceError, match=r"2,048 combinations.*kl\.Flag"):
        with_arguments(names[:11], "bool", "x")


def test_the_most_arguments_and_results_work_as_a_torch_operator():
    names = [f"a{n}" for n in range(limits.MOST_ARGUMENTS - 1)]
    op = with_arguments(names, "kl.PerRow", f"x, {', '.join(f'{name} * {n}' for n, name in enumerate(names))}")
    x, *others = [torch.randn(3, 2, requires_grad=True), *(torch.randn(3, requires_grad=True) for _ in names)]
    with FlopCounterMode(display=False):  # a dispatch mode sees operators
        results = op(x, *others)
        gradients = torch.autograd.grad(sum(each.sum() for each in results), others)
    assert torch.equal(results[-1], others[-1] * 58)
    assert [each.tolist() for each in gradients] == [[n] * 3 for n in range(59)]


def test_the_most_axes():
    op, x = unary(lambda x: kl.concat(*kl.split(x, 2)[::-1])), np.arange(8, dtype=np.float32)
    x = x.reshape(2, *[1] * 27, 2, 2).T
    for call in (op, op.reference):
        assert np.array_equal(call(x), x[..., ::-1])
        with pytest.raises(opkiln.ArgumentError, match="'x' has 31 axes, and the limit is 30"):
            call(x[None])


def test_a_deep_graph_and_its_gradient_need_no_recursion():
    op = float32_op(diamonds(3 * sys.getrecursionlimit()))
    assert "okl_backward0" in "".join(opkiln.get_builder(op, "cuda").render().values())
    x = torch.tensor([-2.0, 3.0], dtype=torch.float64, requires_grad=True)
    assert_matches(op.reference(x, 1.0), x.abs())


def lines_run(function):
    """Python's own count, which load cannot change."""
    counter = itertools.count()

    def count(*_):
        next(counter)
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(before)
    return next(counter)


@pytest.mark.parametrize("backend", ["cpu", "cuda", "npu"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_tracing_gradients_and_rendering_are_linear(graph, backend, monkeypatch):
    monkeypatch.setattr("opkiln.builders.cpu.dialect._COSTLY_LOOP", 0)  # or small loops are unrolled further
    builder_class = type(opkiln.get_builder("swiglu", backend))

    def render(size):
        builder_class(float32_op(graph(size))).render()

    render(16)  # imports and templates
    small, middle, large = (lines_run(lambda n=size: render(n)) for size in (48, 96, 144))
    assert large - middle < 1.05 * (middle - small)


def test_the_manual_states_every_limit():
    section = (Path(__file__).parents[1] / "docs" / "language.md").read_text().partition("## Limits")[2]
    stated = set(re.findall(r"\d[\d,]*\d", section.partition("\n## ")[0]))
    assert {f"{value:,}" for name, value in vars(limits).items() if name.startswith("MOST_")} <= stated
