"""Random expressions, shapes, strides and dtypes, against the same expression in torch's float64."""

import random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opkiln
from opkiln import lang as kl
from support import ARITHMETIC, FLOATS, assert_matches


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


def check_random_op(seed, examples, load=lambda op: op, beside_float32=False):
    """With `beside_float32`, a gradient may also lose what torch's own float32 does on the same data.

    That is much more than usual in an element that is a maximum, whose gradient is a long sum that cancels.
    """
    rng = random.Random(seed)
    evaluate, dtypes = random_expression(rng), [rng.choice(FLOATS) for _ in range(3)]

    @opkiln.op(standard=[{name: str(dtype)[6:] for name, dtype in zip("xyz", dtypes, strict=True)}])
    def fuzzed(x: kl.Tensor, y: kl.Tensor, z: kl.Tensor, scale: float):
        return evaluate(kl, (x, y, z), scale)

    loaded = load(fuzzed)

    @settings(max_examples=examples)
    @given(tensors(dtypes), st.sampled_from(["dense", "transposed", "expanded"]), st.integers(1, 7))
    def run(given_tensors, cotangent_layout, wanted_bits):
        ours = [t.detach().requires_grad_(bool(wanted_bits >> n & 1)) for n, t in enumerate(given_tensors)]
        doubles = [t.detach().double().requires_grad_() for t in given_tensors]
        actual, expected = loaded(*ours, 0.7), evaluate(Torch(), doubles, 0.7)
        for result, reference, evaluated in zip(actual, expected, fuzzed.reference(*ours, 0.7), strict=True):
            assert result.dtype == dtypes[0]
            assert result.is_contiguous()
            assert_matches(result, reference, scale=4)
            assert_matches(evaluated, reference, scale=4)

        # Scaled so that a gradient that sums a whole result stays small enough for float16.
        cotangents = [laid_out(torch.randn_like(each) / each.numel() ** 0.5, cotangent_layout) for each in actual]
        wanted = [n for n, t in enumerate(ours) if t.requires_grad]
        gradients = torch.autograd.grad(actual, [ours[n] for n in wanted], cotangents)

        def torch_gradients(leaves, results):
            loss = sum((result * weight).sum() for result, weight in zip(results, cotangents, strict=True))
            return torch.autograd.grad(loss, [leaves[n] for n in wanted], materialize_grads=True)

        references = peers = torch_gradients(doubles, expected)
        if beside_float32:
            singles = [t.detach().float().requires_grad_() for t in given_tensors]
            peers = torch_gradients(singles, evaluate(Torch(), singles, 0.7))
        for gradient, reference, peer in zip(gradients, references, peers, strict=True):
            # The size of the terms in each element of a gradient, which may cancel.
            terms = sum(float(each.double().abs().sum()) / min(each.numel(), gradient.numel()) for each in cotangents)
            lost = float((peer - reference).abs().max()) / ARITHMETIC
            assert_matches(gradient, reference, scale=4 * terms + float(reference.abs().max()) + lost)

    run()


@opkiln.op(weights=[])
def blend(state: kl.InOut, x: kl.Tensor, rate: float) -> kl.Tensor:
    state[...] = state + rate * (x - state)
    return state * 2


@opkiln.op(weights=[])
def centre(state: kl.InOut, x: kl.Tensor, rate: float) -> kl.Tensor:
    state[...] = state - kl.mean(state) + rate * kl.mean(x * state, axis=None)
    return state * 2


def check_in_place_lists(op, dtype, data, load=lambda op: op):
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
    results = load(op)(states, xs, rates)
    for state, result, reference in zip(states, results, expected, strict=True):
        assert_matches(state, reference, scale=8)
        assert_matches(result, 2 * reference, scale=16)
        if state._base is not None:
            assert state._base.isnan().sum() == state._base.numel() - state.numel()


INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
INTEGER_STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b - 3,
    lambda m, a, b: (a & b) ^ ~a,
    lambda m, a, b: (a | 5) >> 2,
    lambda m, a, b: (b & 127) << 7,
    lambda m, a, b: m.maximum(a, -b) - m.minimum(a, b),
    lambda m, a, b: m.abs(a) * m.sign(b),
    lambda m, a, b: m.where((a < b) ^ (b >= 7) | (a == 2), a, b + 1),
    lambda m, a, b: m.where((a <= b) & ~(a != 0), 9, -b),
    lambda m, a, b: a - m.amax(b) + m.amin(a, axis=None),
    lambda m, a, b: b + m.sum(a),
]


def check_random_integer_op(seed, load=lambda op: op):
    """Integer arithmetic is exact and wraps in 64 bits, as torch's does."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    steps = [(rng.choice(INTEGER_STEPS), rng.randrange(n + 3), rng.randrange(n + 3)) for n in range(8)]
    paired, plain, *made = (rng.choice(INTEGERS) for _ in range(5))

    def values(m, *leaves):
        found = list(leaves)
        for step, first, second in steps:
            found.append(step(m, found[first], found[second]))
        return [each + 0 * leaves[0] for each in found[-4:]]

    @opkiln.op(standard=[{"pairs": str(paired)[6:], "y": str(plain)[6:]}])
    def whole_numbers(pairs: kl.IntTensor, y: kl.IntTensor):
        a, b, c, d = values(kl, *kl.unpair(pairs), y)
        wanted = [kl.cast(each, str(dtype)[6:]) for each, dtype in zip((kl.pair(a, b), c, d), made, strict=True)]
        return *wanted, c < d, kl.cast(kl.cast(d, kl.float32) * 1.5, str(made[0])[6:])

    def noise(dtype, *shape):
        full = torch.randint(-(2**63), 2**63 - 1, shape, generator=generator)
        return (full >> torch.randint(64, shape, generator=generator)).to(dtype)

    loaded = load(whole_numbers)
    for rows, width in [(1, 1), (70, 9), (2, 9001)]:
        pairs, y = noise(paired, rows, 2 * width), noise(plain, rows, width)
        a, b, c, d = values(Torch(), pairs[:, ::2].long(), pairs[:, 1::2].long(), y.long())
        expected = [
            each.to(dtype) for each, dtype in zip((torch.stack([a, b], -1).flatten(1), c, d), made, strict=True)
        ]
        *actual, saturated = loaded(pairs, y)
        torch.testing.assert_close(actual, [*expected, c < d], rtol=0, atol=0)
        limits = torch.iinfo(made[0])
        exact = [min(max(int(each), limits.min), limits.max) for each in (d.float() * 1.5).flatten().tolist()]
        assert saturated.flatten().tolist() == exact
