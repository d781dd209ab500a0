"""Random expressions, shapes, strides and dtypes, against the same expression in torch's float64."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opkiln
from opkiln import lang as kl
from support import FLOATS, assert_matches


class Torch:
    """The language's functions, as torch has them."""

    def __getattr__(self, name):
        function = getattr(torch, name)
        if name not in ("sum", "mean", "amax", "amin"):
            return function
        return lambda x, axis=-1: function(x) if axis is None or not x.ndim else function(x, -1, keepdim=True)

    def columns(self, x):
        return torch.arange(x.shape[-1]).expand(x.shape).double() if x.ndim else torch.tensor(0.0).double()


# Each stays bounded and well conditioned, so that a tight tolerance means something. Those with a kink
# or a step take it only on the arguments themselves, which are exact in every precision.
STEPS = [
    lambda m, a, b, x: (a + b) / 2,
    lambda m, a, b, x: (a - b) * 0.5,
    lambda m, a, b, x: m.tanh(a * b),
    lambda m, a, b, x: a / (1.5 + b**2),
    lambda m, a, b, x: m.exp(-a * a),
    lambda m, a, b, x: m.expm1(m.sigmoid(a)),
    lambda m, a, b, x: m.log(2 + m.sin(a)) + m.log1p(b * b) / 2,
    lambda m, a, b, x: m.erf(a) * m.cos(b),
    lambda m, a, b, x: m.sqrt(1 + a * a) * m.rsqrt(2 + b * b),
    lambda m, a, b, x: (1 + m.sigmoid(a)) ** m.tanh(b),
    lambda m, a, b, x: m.where(x[0] > x[1], a, -b),
    lambda m, a, b, x: m.where((x[1] <= 0.5) & ~(x[2] == 0) | (x[0] < -1), a, 0.25),
    lambda m, a, b, x: a * m.tanh(m.maximum(x[0], x[2]) - m.minimum(x[1], x[2])),
    lambda m, a, b, x: a * m.sign(x[1]) + m.sin(m.floor(x[0]) + m.round(x[2]) + m.abs(x[1])) / 2,
    lambda m, a, b, x: a * m.clamp(x[0], -0.5, 1.0),
    lambda m, a, b, x: a * m.cos(m.where(m.columns(x[1]) < 3, x[1], 1.0)),
    lambda m, a, b, x: a - m.mean(b),
    lambda m, a, b, x: a * m.rsqrt(1 + m.sum(b * b)),
    lambda m, a, b, x: m.mean(a * b),
    lambda m, a, b, x: a * m.tanh(m.amax(x[0]) + m.amin(x[1])),
    lambda m, a, b, x: a + m.mean(b, axis=None),
    lambda m, a, b, x: a * m.rsqrt(1 + m.sum(b * b, axis=None)),
    lambda m, a, b, x: a * m.tanh(m.amax(x[2], axis=None) - m.amin(m.amax(x[0]), axis=None)),
]


def random_expression(rng):
    steps = [(rng.choice(STEPS), rng.randrange(n + 2, n + 3), rng.randrange(n + 3)) for n in range(7)]
    second = rng.randrange(3, 9)

    def evaluate(m, tensors, scale):
        values = list(tensors)
        for step, first, other in steps:
            values.append(step(m, values[first], values[other], tensors))
        return values[-1] * scale, values[second] + tensors[1]

    return evaluate


def laid_out(values, layout):
    """The same values in other memory, with NaN all around them."""
    shape = values.shape
    if layout == "dense" or not shape:
        return values
    if layout == "transposed":
        order = list(reversed(range(len(shape))))
        return values.permute(order).contiguous().permute(order)
    if layout == "expanded":
        return values[..., :1].expand(shape)
    step = 2 if layout == "stepped" else 1
    padded = torch.full([step * size + 3 for size in shape], torch.nan, dtype=values.dtype)
    view = padded[tuple(slice(1, 1 + step * size, step) for size in shape)]
    return view.copy_(values)


@st.composite
def tensors(draw, dtypes):
    rows = draw(st.lists(st.sampled_from([1, 2, 3, 5, 9]), max_size=3))
    width = draw(st.one_of(st.integers(1, 35), st.sampled_from([300, 4100, 17000])))
    domain = [*(rows if width < 1000 else rows[:1]), width]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    made = []
    for dtype in dtypes:
        shape = domain
        if draw(st.booleans()):
            shape = [size if draw(st.booleans()) else 1 for size in domain[draw(st.integers(0, len(domain))) :]]
        values = (torch.randn(shape, generator=generator) * 8).round().div(8).to(dtype)  # coarse, to make ties
        made.append(laid_out(values, draw(st.sampled_from(["dense", "transposed", "sliced", "stepped", "expanded"]))))
    return made


@pytest.mark.parametrize("seed", range(40))
def test_random_ops_and_their_gradients(seed):
    rng = random.Random(seed)
    evaluate, dtypes = random_expression(rng), [rng.choice(FLOATS) for _ in range(3)]

    @opkiln.op(standard=[{name: str(dtype)[6:] for name, dtype in zip("xyz", dtypes, strict=True)}])
    def fuzzed(x: kl.Tensor, y: kl.Tensor, z: kl.Tensor, scale: float):
        return evaluate(kl, (x, y, z), scale)

    @settings(max_examples=30)
    @given(tensors(dtypes), st.sampled_from(["dense", "transposed", "expanded"]), st.integers(1, 7))
    def run(given_tensors, cotangent_layout, wanted_bits):
        ours = [t.detach().requires_grad_(bool(wanted_bits >> n & 1)) for n, t in enumerate(given_tensors)]
        doubles = [t.detach().double().requires_grad_() for t in given_tensors]
        actual, expected = fuzzed(*ours, 0.7), evaluate(Torch(), doubles, 0.7)
        for result, reference, evaluated in zip(actual, expected, fuzzed.reference(*ours, 0.7), strict=True):
            assert result.dtype == dtypes[0]
            assert result.is_contiguous()
            assert_matches(result, reference, scale=4)
            assert_matches(evaluated, reference, scale=4)

        # Scaled so that a gradient that sums a whole result stays small enough for float16.
        cotangents = [laid_out(torch.randn_like(each) / each.numel() ** 0.5, cotangent_layout) for each in actual]
        wanted = [n for n, t in enumerate(ours) if t.requires_grad]
        gradients = torch.autograd.grad(actual, [ours[n] for n in wanted], cotangents)
        loss = sum((result * weight).sum() for result, weight in zip(expected, cotangents, strict=True))
        references = torch.autograd.grad(loss, [doubles[n] for n in wanted], materialize_grads=True)
        for gradient, reference in zip(gradients, references, strict=True):
            # The size of the terms in each element of a gradient, which may cancel.
            terms = sum(float(each.double().abs().sum()) / min(each.numel(), gradient.numel()) for each in cotangents)
            assert_matches(gradient, reference, scale=4 * terms + float(reference.abs().max()))

    run()


@opkiln.op(weights=[])
def blend(state: kl.InOut, x: kl.Tensor, rate: float) -> kl.Tensor:
    state[...] = state + rate * (x - state)
    return state * 2


@opkiln.op(weights=[])
def centre(state: kl.InOut, x: kl.Tensor, rate: float) -> kl.Tensor:
    state[...] = state - kl.mean(state) + rate * kl.mean(x * state, axis=None)
    return state * 2


@pytest.mark.parametrize("op", [blend, centre])
@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=60)
@given(data=st.data())
def test_in_place_lists_write_their_tensors_and_nothing_else(op, dtype, data):
    states, xs = [], []
    for _ in range(data.draw(st.integers(1, 4))):
        x, other = data.draw(tensors([dtype, dtype]))
        layout = data.draw(st.sampled_from(["sliced", "stepped", "transposed"]))
        states.append(laid_out(x + other, layout))
        xs.append(x)
    rates = [0.25 * (n + 1) for n in range(len(xs))]
    expected = [
        s + r * (x - s) if op is blend else s - Torch().mean(s) + r * (x * s).mean()
        for s, x, r in zip((s.double() for s in states), (x.double() for x in xs), rates, strict=True)
    ]
    results = op(states, xs, rates)
    for state, result, reference in zip(states, results, expected, strict=True):
        assert_matches(state, reference, scale=8)
        assert_matches(result, 2 * reference, scale=16)
        if state._base is not None:
            assert state._base.isnan().sum() == state._base.numel() - state.numel()
