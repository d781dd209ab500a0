"""Ops on Paddle's CPU tensors, against Paddle's own functions."""

import gc
import os
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.incubate.nn.functional import swiglu

import opkiln
from framework_cases import CASES, FLOATS, assert_matches, rounded
from opkiln import lang as kl
from opkiln import ops
from table_cases import check_fallback

RANDOM = np.random.default_rng()


@pytest.fixture(autouse=True)
def _same_numbers():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def tensor(values, dtype="float32", tracked=True):
    made = paddle.to_tensor(np.array(values))
    if made.is_floating_point():
        made = made.astype(dtype)
        made.stop_gradient = not tracked
    return made


def normal(*shape, dtype="float32", tracked=True):
    return tensor(RANDOM.normal(size=shape), dtype, tracked)


def values(x):
    return x.detach().astype("float64").numpy()


def widened(x):
    return tensor(values(x), "float64", not x.stop_gradient) if x.is_floating_point() else x


def name_of(dtype):
    return str(dtype).removeprefix("paddle.")


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def rms_norm(x, weight, eps=1e-6):
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def cross_entropy(logits, target, ignore_index=-100):
    return F.cross_entropy(logits, target.astype("int64"), ignore_index=ignore_index)


def cell(kind, input_gates, hidden_gates, state):
    """Paddle's own cell, with weights that hand it these gates."""
    width, gates = state.shape[-1], input_gates.shape[-1]
    layer = kind(gates, width)
    flat = [each.reshape([-1, each.shape[-1]]) for each in (input_gates, hidden_gates, state)]
    del layer.weight_ih, layer.weight_hh, layer.bias_ih, layer.bias_hh
    layer.weight_ih, layer.weight_hh = paddle.eye(gates, dtype="float64"), paddle.zeros([gates, width], "float64")
    layer.bias_ih, layer.bias_hh = None, flat[1]
    if kind is paddle.nn.GRUCell:
        return layer(flat[0], flat[2])[0].reshape(state.shape)
    return tuple(each.reshape(state.shape) for each in layer(flat[0], (flat[2], flat[2]))[1])


OWN = {
    "rms_norm": rms_norm,
    "add_rms_norm": lambda x, residual, weight, eps: (rms_norm(x + residual, weight, eps), x + residual),
    "layer_norm": lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "swiglu": swiglu,
    "geglu": lambda gate, up, approximate: F.gelu(gate) * up,
    "bias_gelu": lambda x, bias, approximate: F.gelu(x + bias),
    "softmax": F.softmax,
    "rope": lambda x, cos, sin: x * cos + paddle.concat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin,
    "cross_entropy": cross_entropy,
    "linear_cross_entropy": lambda hidden, weight, target, chunk_size: cross_entropy(hidden @ weight.T, target),
    "lstm_cell": lambda *tensors: cell(paddle.nn.LSTMCell, *tensors),
    "gru_cell": lambda *tensors: cell(paddle.nn.GRUCell, *tensors),
}
# softmax's comes from its rounded result, and each of four chunks adds its own rounded part of the weight's.
GRADIENT_ROUNDINGS = {"softmax": 2, "linear_cross_entropy": 4}


def assert_agree(op, own, inputs, options=None, roundings=1):
    """Results and gradients, against `own` in float64 on the same values."""
    wide = [widened(each) for each in inputs]
    results, expected = listed(op(*inputs, **options or {})), listed(own(*wide, **options or {}))
    pairs = []
    for result, reference in zip(results, expected, strict=True):
        assert_matches(
            values(result), values(reference), name_of(result.dtype) if result.is_floating_point() else "float32"
        )
        if result.is_floating_point():
            cotangent = normal(*result.shape, dtype=result.dtype, tracked=False)
            pairs.append((result, cotangent, reference, widened(cotangent)))
    results, cotangents, expected, wide_cotangents = map(list, zip(*pairs, strict=True))
    paddle.autograd.backward(results, cotangents)
    paddle.autograd.backward(expected, wide_cotangents)
    for given, reference in zip(inputs, wide, strict=True):
        if given.stop_gradient:
            assert given.grad is None
        else:
            assert given.grad.dtype == given.dtype
            assert_matches(values(given.grad), values(reference.grad), name_of(given.dtype), roundings)


@pytest.fixture
def no_kernels(monkeypatch, tmp_path, allow_fallback):
    """Makes a copy of an op that has never been built, and cannot be."""
    monkeypatch.setenv("OPKILN_JIT", "0")
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    return lambda op: opkiln.op(op.__wrapped__)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_catalogue_matches_paddle(case, dtype):
    inputs = [tensor(each, dtype) for each in case.arrays(dtype)]
    assert_agree(getattr(ops, case.op), OWN[case.op], inputs, case.options, GRADIENT_ROUNDINGS.get(case.op, 1))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_16_bit_data_takes_float32_weights(dtype):
    assert ops.rms_norm(normal(4, 38, dtype=dtype), normal(38)).dtype == getattr(paddle, dtype)
    assert_agree(ops.rms_norm, rms_norm, [normal(4, 38, dtype=dtype), normal(38)])


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantize_and_back(dtype):
    x = normal(4, 32, dtype=dtype)
    q, scale, offset = ops.quantize(x, group_size=8)
    groups = values(x).reshape(4, 4, 8)
    assert q.dtype == paddle.int8 and scale.stop_gradient
    assert_matches(values(scale), np.abs(groups).max(-1) / 127, "float32")
    assert (np.abs(values(q).reshape(4, 4, 8) - groups / values(scale)[..., None]) < 0.5001).all()
    restored = ops.dequantize(q, scale, offset, dtype=x.dtype)
    assert restored.dtype == x.dtype
    assert_matches(values(restored), (values(q).reshape(4, 4, 8) * values(scale)[..., None]).reshape(4, 32), dtype)


@opkiln.op(standard=[{"x": kl.float32, "shift": kl.float32}])
def masked(
    x: kl.Tensor, keep: kl.BoolTensor, count: kl.IntTensor, shift: kl.Tensor | None, factor: float
) -> tuple[kl.Tensor, kl.Tensor, kl.Tensor]:
    y = kl.where(keep, x * count, 0) * factor
    return count + 1, y if shift is None else y + shift, x > 0


def masked_own(x, keep, count, shift, factor):
    y = paddle.where(keep, x * count.astype(x.dtype), paddle.zeros_like(x)) * float(factor)
    return count + 1, y + shift, x > 0


@pytest.mark.parametrize("shape", [(4, 7), (), (0, 7), (3, 0)])
def test_a_users_op_with_every_kind_of_argument(shape):
    keep, count = tensor(RANDOM.random(shape) < 0.7), tensor(RANDOM.integers(0, 5, shape))
    inputs = [normal(*shape), keep, count, normal(*shape[-1:])]
    assert_agree(masked, masked_own, inputs, {"factor": paddle.to_tensor(1.5)})
    more, y, positive = masked(normal(*shape), keep, count, None, 2.0)
    assert (more.stop_gradient, y.stop_gradient, positive.dtype) == (True, False, paddle.bool)


def test_lists_with_and_without_gradients():
    gates, ups = [normal(3, 5), normal(9)], [normal(3, 5, tracked=False) + 1, normal(9, tracked=False) + 1]
    with paddle.no_grad():
        untracked = ops.swiglu(gates, ups)
    for gate, up, tracked, result in zip(gates, ups, ops.swiglu(gates, ups), untracked, strict=True):
        assert result.stop_gradient and (tracked == result).all()
        expected = swiglu(gate, up)
        assert_matches(values(result), values(expected), "float32")
        assert_matches(*(values(paddle.grad(each, gate)[0]) for each in (tracked, expected)), "float32")


VIEWS = {
    "transposed": lambda x: x[:6, :6].T,
    "offset": lambda x: x[2:8, 3:9],
    "stepped": lambda x: x[::2, ::2],
    "reversed": lambda x: x[:6, :6][::-1],
    "expanded": lambda x: x[0, :6].expand([6, 6]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_views_also_under_recompute(view, reentrant):
    def block(x, weight):
        return ops.softmax(ops.rms_norm(view(x * 1), weight))

    op = block if reentrant is None else lambda *inputs: recompute(block, *inputs, use_reentrant=reentrant)
    assert_agree(op, lambda x, weight: F.softmax(rms_norm(view(x), weight)), [normal(12, 12), normal(6)])


def test_a_view_with_a_zero_stride():
    row = normal(6, tracked=False)
    result = ops.softmax(row.as_strided([4, 6], [0, 1]))
    assert_matches(values(result), np.tile(values(F.softmax(row)), (4, 1)), "float32")


def test_stopped_inputs_and_unused_results():
    inputs = [normal(4, 9, tracked=False), normal(1, 9), normal(9, tracked=False)]
    assert_agree(lambda *each: ops.add_rms_norm(*each)[0], lambda x, more, weight: rms_norm(x + more, weight), inputs)
    gates, state = normal(4, 8), normal(4, 2)
    own = OWN["lstm_cell"]
    assert_agree(lambda a, b: ops.lstm_cell(a, a, b)[1], lambda a, b: own(a, a, b)[1], [gates, state])


@pytest.mark.parametrize("asked", [0, 1])
def test_paddle_grad_for_only_some_inputs(asked):
    inputs = [normal(4, 9), normal(9)]
    found, expected = (paddle.grad(norm(*inputs).tanh(), inputs[asked])[0] for norm in (ops.rms_norm, rms_norm))
    assert_matches(values(found), values(expected), "float32")
    assert [each.grad for each in inputs] == [None, None]


def test_a_retained_graph_serves_paddle_grad_and_one_backward():
    x = normal(4, 9)
    loss = ops.swiglu(x, x).sum()
    first, second = (paddle.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    loss.backward(retain_graph=True)
    assert (first == second).all() and (first == x.grad).all()
    with pytest.raises(Exception, match=r"swiglu: Paddle can run backward\(\) through a custom op only once"):
        loss.backward()


def test_second_derivatives():
    def penalty(norm):
        def of(x, weight):
            (slope,) = paddle.grad(norm(x, weight).tanh().sum(), x, create_graph=True)
            return slope

        return of

    assert_agree(penalty(ops.rms_norm), penalty(rms_norm), [normal(4, 9), normal(9)])
    x, target = normal(4, 9), tensor([0, 1, 2, 3])
    for result in (
        ops.softmax(x),
        ops.linear_cross_entropy(x, normal(5, 9), target),
        recompute(lambda x: ops.swiglu(x * 2, x), x, use_reentrant=False),
    ):
        with pytest.raises(Exception, match="no second derivative"):
            paddle.grad(result, x, create_graph=True)


def test_linear_cross_entropy_sums_a_16_bit_weights_gradient_in_float32():
    hidden, weight, target = normal(64, 6, dtype="bfloat16"), normal(5, 6, dtype="bfloat16"), tensor([0] * 64)
    wide = widened(weight)
    [exact] = paddle.grad(cross_entropy(widened(hidden) @ wide.T, target), wide)
    whole, chunked = (
        paddle.grad(ops.linear_cross_entropy(hidden, weight, target, chunk_size=size), weight)[0] for size in (64, 1)
    )
    assert np.linalg.norm(values(chunked) - values(exact)) < 1.5 * np.linalg.norm(values(whole) - values(exact))


def test_linear_cross_entropy_under_paddle_grad():
    hidden, weight, bias, target = normal(6, 9), normal(5, 9), normal(5), tensor([0, 1, 2, 3, 4, 0])
    found = paddle.grad(
        ops.linear_cross_entropy(hidden * 2, weight, target, bias, chunk_size=4), [hidden, weight, bias]
    )
    expected = paddle.grad(cross_entropy(hidden * 2 @ weight.T + bias, target), [hidden, weight, bias])
    for gradient, reference in zip(found, expected, strict=True):
        assert_matches(values(gradient), values(reference), "float32")
    assert weight.grad is None


def test_a_graph_that_is_never_run_is_freed():
    gc.collect()
    x = normal(4, 9) * 2
    result = ops.softmax(ops.swiglu(x, x))
    alive = [weakref.ref(x), weakref.ref(result)]
    del x, result
    assert [each() for each in alive] == [None, None]


@opkiln.op(standard=[{"x": kl.float32}])
def double(x: kl.InOut) -> None:
    x[...] = 2 * x


@pytest.fixture(params=["kernel", "list", "plain"])
def write(request):
    if request.param != "plain":
        yield double if request.param == "kernel" else lambda x: double([x])
        return
    with pytest.warns(opkiln.FallbackWarning):
        yield request.getfixturevalue("no_kernels")(double)


def test_writes_in_place_reach_the_viewed_tensor(write):
    x, single = paddle.ones([3, 4]), paddle.ones([])
    write(x[1:, ::2])
    write(single)
    assert x.tolist() == [[1, 1, 1, 1], [2, 1, 2, 1], [2, 1, 2, 1]] and single.item() == 2
    with pytest.raises(opkiln.ArgumentError, match="'x' needs a gradient, but an op that writes in place has none"):
        write(normal(3))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x.detach().T], ids=["same", "part", "alias"])
def test_a_write_to_a_saved_tensor_fails_the_backward_pass(write, view):
    x, result = normal(4, 4, tracked=False), ops.softmax(normal(4, 4))
    savers = [normal(4, 4) * x, ops.swiglu(normal(4, 4), x), ops.swiglu(normal(4, 4), x.T), result]
    with paddle.no_grad():
        write(view(x))
        write(view(result))
    for saver in savers:
        with pytest.raises(Exception, match=r"modified (by an inplace operation|in place)"):
            saver.sum().backward()


def test_paddles_own_writes_are_noticed_too():
    x = normal(4, 4) * 1
    result = ops.swiglu(x, x)
    x.scale_(2)
    with pytest.raises(Exception, match="swiglu: a tensor that its gradient needs was modified in place"):
        result.sum().backward()


def _cleared(method):
    x = normal(8, tracked=False)
    getattr(x, method)()
    return x


def _lazy():
    with paddle.LazyGuard():
        return paddle.nn.Linear(2, 8).bias


def _selected_rows():
    table = paddle.nn.Embedding(5, 8, sparse=True)
    table(tensor([1])).sum().backward()
    return table.weight.grad


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[
            (lambda method=method: _cleared(method), "has no memory")
            for method in ("_clear", "_clear_data", "_clear_dataptr", "_clear_to_zero_allocation")
        ],
        (_lazy, "has no memory"),
        (_selected_rows, "is sparse or a SelectedRows"),
        (lambda: normal(8).to_sparse_coo(1), "is sparse"),
        (lambda: np.ones(8, np.float32), "must be a Paddle tensor, not a numpy.ndarray"),
        (lambda: paddle.ones([8], "complex64"), "has dtype complex64"),
    ],
)
def test_unusable_tensors_are_refused(make, message):
    good = normal(8, tracked=False)
    ops.swiglu(good, good)  # so that a plan is waiting
    with pytest.raises(opkiln.ArgumentError, match=f"swiglu: 'up' {message}"):
        ops.swiglu(good, make())


def test_a_saved_tensor_that_is_cleared_is_refused():
    x = normal(8) * 1
    loss = ops.swiglu(normal(8), x).sum()
    x._clear_data()
    with pytest.raises(Exception, match="has no memory"):
        loss.backward()


def test_a_distributed_tensor_falls_back(allow_fallback):
    mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
    same = normal(4, 8)
    x = paddle.distributed.shard_tensor(tensor(values(same)), mesh, [paddle.distributed.Replicate()])
    with pytest.warns(opkiln.FallbackWarning, match="'gate' is a distributed tensor"):
        result = ops.swiglu(x, x)
    assert result.is_dist()
    result.sum().backward()
    swiglu(same, same).sum().backward()
    assert_matches(result.numpy(), values(swiglu(same, same)), "float32")
    assert_matches(x.grad.numpy(), values(same.grad), "float32")


def test_a_hand_written_gradient_is_kept_or_said_to_be_unused(allow_fallback):
    def whole(x: kl.Tensor) -> kl.Tensor:
        return kl.round(x)

    op = opkiln.op(whole)
    op.gradient(lambda grad, result: 3 * grad)
    mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
    x = paddle.distributed.shard_tensor(normal(2), mesh, [paddle.distributed.Replicate()])
    with pytest.warns(opkiln.FallbackWarning, match=r"is a distributed tensor\.$"):
        op(x).sum().backward()
    assert x.grad.numpy().tolist() == [3, 3]

    def doubled(x):
        return op(x) * 2

    with pytest.warns(opkiln.FallbackWarning, match="does not use its hand-written gradient"):
        paddle.jit.to_static(doubled, full_graph=True)(normal(2))


@opkiln.op
def everything(x: kl.Tensor, y: kl.Tensor, n: kl.IntTensor) -> tuple[kl.Tensor, ...]:
    positive = kl.abs(x) + 1
    smooth = kl.exp(x) + kl.expm1(y) + kl.log(positive) * kl.log1p(positive) + kl.tanh(x) * kl.erf(y) - kl.sigmoid(x)
    smooth += kl.sin(x) * kl.cos(y) + kl.sqrt(positive) / kl.rsqrt(positive) + positive**y
    stepped = kl.sign(x) + kl.floor(y) + kl.round(2 * x) + kl.clamp(x, -1, 1) + kl.stop_gradient(x) * y
    reduced = kl.amax(x) * kl.amin(y) + kl.mean(x) + kl.sum(y, axis=None) + kl.take(x, kl.amax(n) & 3)
    chosen = ((x < y) | (n == 2)) & ~(n <= -3) ^ (n != 1)
    whole = ((n << 2) >> 1) + n * n - kl.abs(n) + kl.sign(n) + kl.maximum(n, kl.columns(x)) + (n ^ 5 | ~n)
    return (
        kl.require(kl.where(chosen, smooth, stepped) + reduced * n, n < 100, "too large"),
        whole + kl.cast(50 * x, kl.int8) + kl.sum(chosen) + kl.width(x),
        kl.cast(x, kl.bfloat16),
    )


def test_the_fallback_has_every_primitive(no_kernels):
    arrays = [rounded(RANDOM.normal(size=shape), "float32") for shape in [(3, 8), (8,)]]
    arrays.append(RANDOM.integers(-5, 5, (3, 8)))
    inputs, op = [*map(tensor, arrays)], no_kernels(everything)
    with pytest.warns(opkiln.FallbackWarning, match="everything runs as plain framework ops") as said:
        results = op(*inputs)
        with pytest.raises(opkiln.DataError, match="too large"):
            op(*inputs[:2], inputs[2] + 200)
    assert len(said) == 1
    for result, expected in zip(results, everything.reference(*arrays), strict=True):
        assert_matches(values(result), expected, "float32")
    weights = RANDOM.normal(size=(3, 8))
    (results[0] * tensor(weights, tracked=False)).sum().backward()

    def loss(x, y):  # less the term whose gradient is stopped, and with the rest as the NumPy reference has it
        found = everything.reference(x, y, arrays[2])
        chosen = ((arrays[0] < y) | (arrays[2] == 2)) & ~(arrays[2] <= -3) ^ (arrays[2] != 1)
        return ((found[0] - ~chosen * (x - arrays[0]) * y) * weights).sum()

    for position in range(2):
        slopes = np.zeros_like(arrays[position])
        for index in np.ndindex(slopes.shape):
            steps = [np.zeros_like(each) for each in arrays[:2]]
            steps[position][index] = 1e-6
            ahead, behind = (loss(arrays[0] + sign * steps[0], arrays[1] + sign * steps[1]) for sign in (1, -1))
            slopes[index] = (ahead - behind) / 2e-6
        assert_matches(values(inputs[position].grad), slopes, "float32")


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_fallback_in_every_dtype(no_kernels, dtype):
    with pytest.warns(opkiln.FallbackWarning):
        for case in CASES:
            if isinstance(op := getattr(ops, case.op), opkiln.Op):
                inputs = [tensor(each, dtype) for each in case.arrays(dtype)]
                assert_agree(no_kernels(op), OWN[case.op], inputs, case.options, GRADIENT_ROUNDINGS.get(case.op, 1))


def test_the_fallback_has_every_entry_of_the_table(monkeypatch):
    def both_passes(function, *arrays):
        inputs = [tensor(array) for array in arrays]
        results = function(*inputs)
        weights = [np.arange(int(result.size)).reshape(result.shape) % 5 / 4 - 0.625 for result in results]
        loss = sum((result * tensor(w, tracked=False)).sum() for result, w in zip(results, weights, strict=True))
        return [values(found) for found in (*results, *paddle.grad([loss], inputs))]

    check_fallback(both_passes, monkeypatch)


class Block(paddle.nn.Layer):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.weight = norm, self.create_parameter([8], default_initializer=paddle.nn.initializer.Constant(2))

    def forward(self, x):
        return self.norm(x + 1, self.weight) * 3


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_follows_its_inputs(full_graph, allow_fallback):
    ours, own = paddle.jit.to_static(Block(opkiln.op(ops.rms_norm.__wrapped__)), full_graph=full_graph), Block(rms_norm)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for shift in range(3):
            inputs = [tensor(values(normal(4, 8)) * shift + 1)]
            assert_agree(ours, lambda x: own(x.astype("float32")).astype("float64"), inputs)
    assert_matches(values(ours.weight.grad), values(own.weight.grad), "float32")
    fallbacks = [str(each.message) for each in said if each.category is opkiln.FallbackWarning]
    assert len(fallbacks) == full_graph and all("'x' is part of a static graph" in each for each in fallbacks)


def test_a_composite_under_to_static():
    def round_trip(x):
        return ops.dequantize(*ops.quantize(x + 1)) * 2

    traced = paddle.jit.to_static(round_trip)
    for rows in (2, 3):
        x = normal(rows, 8, tracked=False)
        assert traced(x).tolist() == round_trip(x).tolist()


def test_a_static_program(allow_fallback):
    paddle.enable_static()
    try:
        with paddle.static.program_guard(program := paddle.static.Program()):
            x, eps = paddle.static.data("x", [4, 8]), paddle.static.data("eps", [])
            with pytest.warns(opkiln.FallbackWarning, match="static graph"):
                result = opkiln.op(ops.rms_norm.__wrapped__)(x, None, eps)
            with pytest.raises(opkiln.ArgumentError, match="'x' has an axis of unknown length"):
                ops.softmax(paddle.static.data("free", [None, 8]))
            with pytest.raises(opkiln.ArgumentError, match="'x' is written in place, but is being traced"):
                double(x)
        for size in (1, 4):
            feed = {"x": RANDOM.normal(size=(4, 8)).astype(np.float32), "eps": np.array(size, np.float32)}
            (found,) = paddle.static.Executor().run(program, feed | {"free": feed["x"]}, [result])
            assert_matches(found, feed["x"] / np.sqrt((feed["x"] ** 2).mean(-1, keepdims=True) + size), "float32")
    finally:
        paddle.disable_static()


def test_check_differentiates_the_users_own_reference():
    x, weight = normal(4, 8), normal(8)
    x.stop_gradient = weight.stop_gradient = False
    assert opkiln.check(ops.rms_norm, x, weight, reference=rms_norm).gradients == ("x", "weight")
    with pytest.raises(opkiln.CheckError, match="the gradient of 'weight' differs from the given reference"):
        opkiln.check(ops.rms_norm, x, weight, reference=lambda x, w: rms_norm(x, w.detach()))


def test_reference_explain_check_and_load():
    x, weight = normal(4, 9, dtype="bfloat16"), normal(9)
    reference = ops.rms_norm.reference(x, weight)
    assert reference.dtype == paddle.float64
    np.testing.assert_allclose(values(reference), values(rms_norm(widened(x), widened(weight))), 1e-12)
    assert "kernel" in ops.rms_norm.explain(x, weight)
    assert opkiln.check(ops.rms_norm, x, weight).worst <= 1
    assert opkiln.check(double, kept := paddle.ones([3])).worst <= 1 and kept.tolist() == [1, 1, 1]
    assert_agree(opkiln.get_builder(ops.rms_norm, "cpu").load(), rms_norm, [x, weight])


def test_threads():
    def work(rows):
        for _ in range(20):
            assert_agree(ops.rms_norm, rms_norm, [normal(rows, 33), normal(33)])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [2, 3, 70]))


def test_numpys_library_serves_and_torch_stays_out(tmp_path):
    array = np.ones((2, 8), np.float32)
    ops.swiglu(array, array)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    script = (
        "import paddle, opkiln.paddle; from opkiln.ops import swiglu\n"
        "x = paddle.zeros([2, 8]); x.stop_gradient = False\n"
        "swiglu(x, x + 1).sum().backward(); print(x.grad.sum().item())"
    )
    environment = os.environ | {"OPKILN_JIT": "0", "PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, cwd=tmp_path) == "8.0\n"
    assert not Path(tmp_path, "imported").exists()
