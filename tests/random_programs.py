"""Random programs in the op language, as source text that runs both as an op and directly on torch's tensors.

They mix parts, integers, casts, `per_row`, inlined ops, writes and `require`. The torch side uses nothing of opkiln.
The data are small multiples of a quarter, so values are exact in float32, and ties and steps may come anywhere.
"""

import inspect
import random

import pytest
import torch

import opkiln
from opkiln import lang as kl
from random_ops import Torch, laid_out
from support import assert_matches

HELPERS = """
@op
def rounded(a: kl.Tensor):
    return kl.round(a)

@rounded.gradient
def _(grad, result):
    return grad

@op
def clipped(a: kl.Tensor):
    return a * 2

@clipped.gradient
def _(grad, result):
    return kl.clamp(grad, -0.5, 0.75)

@op
def shifted(a: kl.Tensor, b: kl.Tensor):
    return a - b

@shifted.gradient
def _(grad, result, b):
    return grad * kl.sign(result) + kl.sum(grad) / 4, grad * kl.sign(b)

@op
def both(a: kl.Tensor, b: kl.Tensor):
    return rounded(a) + b, a - b

@both.gradient
def _(grads, results):
    return grads[0] * 3 - grads[1], None

@op
def nested(a: kl.Tensor):
    return rounded(a * 2) - a

@op
def row_sum(a: kl.Tensor):
    return kl.per_row(kl.sum(a))

@op
def guarded(a: kl.Tensor, guard: kl.IntTensor, forbidden: int):
    kl.require(a, guard != forbidden, "guarded")
    return -a

@op
def add_to(state: kl.InOut, a: kl.Tensor):
    state += a
"""
# x and i are whole, and y and j as wide as one part. r and k meet reductions, and w meets per_row values.
PARAMETERS = (
    "x: kl.{}, y: kl.Tensor, i: kl.IntTensor, j: kl.IntTensor, r: kl.PerRow, w: kl.PerRow, k: kl.IntPerRow, s: float"
)
LEAVES = {
    "float": {"whole": "x", "part": "y", "row": "r"},
    "int": {"whole": "i", "part": "j", "row": "k"},
}
CASTS = {"float": ["float16", "bfloat16"], "int": ["int8", "uint8", "int16"]}
FIRST_FORBIDDEN = 7001


class TorchOp:
    """`opkiln.op`, for the torch side."""

    def __init__(self, function):
        self._function, self._gradient = function, None

    def gradient(self, function):
        self._gradient = function

    def __call__(self, *args):
        function, gradient = self._function, self._gradient
        if gradient is None:
            return function(*args)

        class HandWritten(torch.autograd.Function):
            @staticmethod
            def forward(context, *args):
                return function(*args)

            @staticmethod
            def backward(context, *grads):
                given = dict(zip(inspect.signature(function).parameters, args, strict=True))
                named = {name: given[name] for name in list(inspect.signature(gradient).parameters)[2:]}
                found = gradient(grads if len(grads) > 1 else grads[0], function(*args), **named)
                pairs = zip(found if isinstance(found, tuple) else [found], args, strict=True)
                return tuple(None if each is None else each.sum_to_size(arg.shape) for each, arg in pairs)

        return HandWritten.apply(*args)


class Refused(Exception):
    """A `require` failed on the torch side."""


class TorchLanguage(Torch):
    """Floats are float64 and integers int64, whatever they were cast to."""

    Tensor = InOut = IntTensor = PerRow = IntPerRow = torch.Tensor
    stop_gradient = staticmethod(torch.detach)

    def cast(self, x, name):
        dtype = getattr(torch, name)
        if dtype.is_floating_point:
            return x + (x.to(dtype).double() - x).detach()
        if x.is_floating_point():
            x = x.detach().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return x.to(dtype).long()

    def columns(self, x):
        return super().columns(x).long()

    def width(self, x):
        return x.shape[-1]

    def take(self, x, index):
        return torch.where(self.columns(x) == index, x, 0).sum(-1, keepdim=True)

    def per_row(self, x):
        return x.squeeze(-1)

    def split(self, x, count):
        return x.tensor_split(count, -1)

    def unpair(self, x):
        return x[..., ::2], x[..., 1::2]

    def concat(self, *parts):
        return torch.cat(torch.broadcast_tensors(*parts), -1)

    def pair(self, *parts):
        return torch.stack(torch.broadcast_tensors(*parts), -1).flatten(-2)

    def require(self, x, condition, message):
        if not condition.all():
            raise Refused(message)
        return torch.broadcast_tensors(x, condition)[0]


def kind_of(dtype):
    return "float" if "float" in dtype else "int"


class Program:
    """Expressions are made to order, so each result's dtype is known from the documented rules alone.

    A shape is "whole", "part", "row" (a reduction), "per_row" or "total". A dtype is "float", "int" or a cast's.
    """

    def __init__(self, seed, writes_parts=True):
        self._rng = rng = random.Random(seed)
        self.count, self._paired = rng.choice([(2, False), (2, False), (3, False), (2, True)])
        self.writes, self.writes_parts = seed % 4 == 3, False
        self.x_dtype, self.i_dtype = rng.choice(["float32", "float32", "bfloat16"]), rng.choice(["int32", "int64"])
        self.guards = []  # an argument's name, and a value that it may not hold
        lines = [line for _ in range(2 * self.writes) for line in self._write(writes_parts)]
        for shape in rng.sample(["whole", "part", "row"], rng.randrange(3)):
            lines.append(self._required(self.value(shape, rng.choice(["float", "int"]), 1), shape))
        shapes = ["whole", "part", "per_row", rng.choice(["row", "total"]), rng.choice(["whole", "part", "per_row"])]
        dtypes = ["float", "float", "int", rng.choice(CASTS["float"]), rng.choice(CASTS["int"])]
        rng.shuffle(dtypes)
        results = [self.value(shape, dtype, 3) for shape, dtype in zip(shapes, dtypes, strict=True)]
        results.append(f"{self._cut('x + (i & 1)')}[0] + y")  # so that x and i are always cut
        self.dtypes = [{"float": self.x_dtype, "int": "int64"}.get(dtype, dtype) for dtype in [*dtypes, "float"]]
        lines += ["return (", *(f"    {result}," for result in results), ")"]
        head = f"def program({PARAMETERS.format('InOut' if self.writes else 'Tensor')}):"
        self.source = "\n    ".join([head, *lines])

    def function(self, language, op):
        names = {"kl": language, "op": op}
        exec(HELPERS + self.source, names)
        return names["program"]

    def _cut(self, whole):
        return f"kl.unpair({whole})" if self._paired else f"kl.split({whole}, {self.count})"

    def _joined(self, parts):
        return f"kl.{'pair' if self._paired else 'concat'}({', '.join(parts)})"

    def _guard(self, shape):
        self.guards.append((LEAVES["int"][shape], FIRST_FORBIDDEN + len(self.guards)))
        return self.guards[-1]

    def _required(self, value, shape):
        name, forbidden = self._guard(shape)
        return f"kl.require({value}, {name} != {forbidden}, 'not {forbidden}')"

    def _write(self, writes_parts):
        rng = self._rng
        if rng.random() < 0.6:
            form = rng.choice(["x[...] = {}", "x += {}", "x -= {}", "add_to(x, {})"])
            return [form.format(self.value("whole", "float", 2))]
        names = [f"x{n}" for n in range(self.count)]
        target, value = rng.choice(names), self.value("part", "float", 2)
        form = rng.choice(["{} += {}", "{}[...] = {} + 1", "add_to({}, {})"])
        lines = [f"{', '.join(names)} = {self._cut('x')}"]
        if writes_parts:
            self.writes_parts = True
            return [*lines, form.format(target, value)]
        return [*lines, f"x[...] = {self._joined(f'{n} + {value}' if n == target else n for n in names)}"]

    def value(self, shape, dtype, depth):
        if depth <= 0:
            return self._leaf(shape, dtype)
        forms = self._selections(shape, dtype, depth - 1)
        if dtype in CASTS:
            forms += self._arithmetic(shape, dtype, depth - 1)
        else:
            source = self._rng.choice([kind_of(dtype), "float"])
            forms += [lambda: f"kl.cast({self.value(shape, source, depth - 1)}, '{dtype}')"] * 2
        return self._rng.choice(forms)()

    def _leaf(self, shape, dtype):
        if dtype not in CASTS:
            return f"kl.cast({self._leaf(shape, kind_of(dtype))}, '{dtype}')"
        whole, part, per_row = LEAVES[dtype].values()
        choices = {
            "whole": [whole],
            "part": [part, f"{self._cut(whole)}[{self._rng.randrange(self.count)}]"],
            "row": [f"kl.amax({whole})", f"({per_row} + kl.amin({part}))"],
            "per_row": [f"kl.per_row(kl.amax({whole}))", "w" if dtype == "float" else "kl.per_row(k)"],
            "total": [f"kl.amax({whole}, axis=None)"],
        }
        return self._rng.choice(choices[shape])

    def _beside(self, shape, dtype, depth):
        """A value that broadcasts to this shape."""
        smaller = {"whole": ["row", "total"], "part": ["row", "total"], "total": []}.get(shape, ["total"])
        shape = self._rng.choice([shape, shape, *smaller])
        if shape == "row" and dtype in LEAVES and self._rng.random() < 0.3:
            return LEAVES[dtype]["row"]  # which has a last axis only beside a value with one
        return self.value(shape, dtype, depth)

    def _reductions(self, names, shape, dtype, depth):
        if shape not in ("row", "total"):
            return []
        sources, axis = (["whole", "part"], "") if shape == "row" else (["whole", "part", "per_row"], ", axis=None")
        choice = self._rng.choice
        return [lambda: f"kl.{choice(names)}({self.value(choice(sources), dtype, depth)}{axis})"] * 4

    def _selections(self, shape, dtype, depth):
        """The forms that a cast survives."""
        rng, kind = self._rng, kind_of(dtype)

        def same(shape=shape):
            return self.value(shape, dtype, depth)

        def other():  # beside a value that is no cast, a cast is lost
            return self._beside(shape, rng.choice([dtype, *CASTS.get(dtype, [])[:1]]), depth)

        def condition():
            return f"{self._beside(shape, rng.choice(['float', 'int']), depth - 1)} {rng.choice(['<', '>=', '!='])} 1"

        forms = [
            lambda: f"kl.where({condition()}, {same()}, {other()})",
            lambda: f"kl.where({condition()}, {rng.choice([0, 3])}, {same()})",
            lambda: f"kl.{rng.choice(['minimum', 'maximum'])}({same()}, {other()})",
            lambda: f"kl.clamp({same()}, {rng.choice(['0, 100', 'min=1', 'max=2'])})",
            *self._reductions(["amax", "amin"], shape, dtype, depth),
        ]
        if dtype != "float" or rng.random() < 0.3:
            forms.append(lambda: f"kl.stop_gradient({same()})")
        if shape in LEAVES[kind]:
            forms.append(lambda: self._required(same(), shape))
        by_shape = {
            "whole": lambda: self._joined([same("part") for _ in range(self.count)]),
            "part": lambda: f"{self._cut(same('whole'))}[{rng.randrange(self.count)}]",
            "row": lambda: f"kl.take({same(rng.choice(['whole', 'part']))}, k)",
            "per_row": lambda: f"kl.per_row({same('row')})",
        }
        return forms + [by_shape[shape]] * 3 if shape in by_shape else forms

    def _arithmetic(self, shape, kind, depth):
        """The forms that give the plain dtype, even from a cast."""
        rng, has_columns = self._rng, shape in ("whole", "part")

        def a(shape=shape):
            return self.value(shape, rng.choice([kind] * 3 + [rng.choice(CASTS[kind])]), depth)

        def b():
            return self._beside(shape, kind, depth)

        forms = [
            lambda: f"({a()} {rng.choice('+-')} {b()})",
            lambda: f"(-{a()})",
            lambda: f"({a()} ** 0 + {b()})" if rng.random() < 0.5 else f"({a()} ** 0)",
            *self._reductions(["sum"], shape, kind, depth),
        ]
        if shape == "row":
            forms.append(lambda: f"kl.sum({a('whole')} ** 0)")
        if kind == "int":
            forms += [
                lambda: f"({a()} {rng.choice('*^&')} {b()})",
                lambda: f"({a()} ** {rng.choice([1, 2, 3, 9, 13])})",
                lambda: f"(({a()} & 15) ** {rng.choice([9, 11, 15])})",
                lambda: f"(({b()} & 7) ** ({a()} & 15))" if rng.random() < 0.5 else f"(3 ** ({a()} & 31))",
                lambda: f"({a()} + 16777217)",
                lambda: f"kl.where({b()} > 0, {self.value(shape, 'int8', depth)}, 300)",
            ]
            if has_columns:
                forms.append(lambda: f"(kl.columns({a()}) + kl.width({self._leaf(shape, 'float')}))")
            return forms
        forms += [
            lambda: f"({a()} * {self._beside(shape, kind, 0)})",
            lambda: f"({a()} * s + ({self._beside(shape, 'int', depth)} & 3))",
            lambda: f"kl.abs({a()})",
            lambda: f"{rng.choice(['rounded', 'nested', 'clipped'])}({a()})",
            lambda: f"{rng.choice(['rounded', 'nested', 'clipped'])}({a()})",
            lambda: f"both({a()}, {b()})[{rng.randrange(2)}]",
        ]
        if has_columns:
            forms.append(lambda: f"shifted({a()}, {b()})")
            forms.append(lambda: "guarded({}, {}, {})".format(a(), *self._guard(shape)))
        if shape == "per_row":
            forms += [lambda: f"({a()} * w)", lambda: f"row_sum({a(rng.choice(['whole', 'part']))})"] * 2
        return forms


def _arguments(program, rows, width, rng):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))

    def quarters(*shape):
        return torch.randint(-6, 7, shape, generator=generator) / 4

    def integers(*shape):
        """Small ones, which tie, and odd ones beyond 2**24, which float32 cannot hold."""
        small = torch.randint(-3, 12, shape, generator=generator)
        return torch.where(quarters(*shape) > 0.5, small * 2**25 + 2**24 + 1, small)

    x = quarters(*rows, program.count * width).to(getattr(torch, program.x_dtype))
    return {
        "x": laid_out(x, rng.choice(["dense", "transposed", "sliced"])),
        "y": quarters(*rng.choice([rows, ()]), width),
        "i": integers(*x.shape).to(getattr(torch, program.i_dtype)),
        "j": integers(*rows, width),
        "r": quarters(*rows),
        "w": quarters(*rows),
        "k": torch.randint(-1, width + 1, rows, generator=generator),
    }


def _widened(arguments):
    """Leaves for the torch side, and the arguments that it computes with."""
    leaves = {
        name: t.detach().to(torch.double if t.is_floating_point() else torch.long, copy=True)
        for name, t in arguments.items()
    }
    for name, leaf in leaves.items():
        leaf.requires_grad_(arguments[name].requires_grad)
    return leaves, {name: leaf[..., None] if name in "rk" else leaf for name, leaf in leaves.items()}


def _compare(program, op, in_torch, arguments):
    floats = [] if program.writes else ["x", "y", "r", "w"]
    for name in floats:
        arguments[name].requires_grad_()
    leaves, widened = _widened(arguments)
    expected, actual = in_torch(**widened, s=0.5), op(**arguments, s=0.5)
    for number, (result, reference, dtype) in enumerate(zip(actual, expected, program.dtypes, strict=True)):
        assert (result.shape, result.dtype) == (reference.shape, getattr(torch, dtype)), f"result {number}"
        if result.is_floating_point():
            assert_matches(result, reference)
        else:
            assert torch.equal(result.long(), reference), f"result {number}"
    assert_matches(arguments["x"], leaves["x"])
    if not floats:
        return
    cotangents = {n: torch.randint(-4, 5, each.shape) / 4 for n, each in enumerate(actual) if each.is_floating_point()}

    def gradients(results, tensors):
        loss = sum((results[n] * cotangent).sum() for n, cotangent in cotangents.items())
        return torch.autograd.grad(loss, [tensors[name] for name in floats], materialize_grads=True)

    references = gradients(expected, leaves)
    terms = max(float(each.abs().max()) for each in references) + arguments["x"].numel()
    for gradient, reference in zip(gradients(actual, arguments), references, strict=True):
        assert_matches(gradient, reference, scale=terms)


def _traced(program):
    dtypes = dict.fromkeys("yrw", "float32") | {"x": program.x_dtype, "i": program.i_dtype}
    op = opkiln.op(standard=[dtypes])(program.function(kl, opkiln.op))
    op.reference(**_arguments(program, (1,), 1, random.Random(0)), s=0.5)
    return op


def check_random_program(seed, load=lambda op: op, raises=True):
    """Values, shapes, dtypes, writes and gradients. Unless it `raises`, as no device can, no `require` is broken."""
    program, rng = Program(seed), random.Random(seed)
    print(program.source)  # which pytest shows on a failure
    try:
        op = _traced(program)
    except opkiln.TraceError:  # a write to a part may be refused, but not lost
        if not program.writes_parts:
            raise
        program = Program(seed, writes_parts=False)
        print(program.source)
        op = _traced(program)
    op, in_torch = load(op), program.function(TorchLanguage(), TorchOp)
    for rows, width in [((3,), 4), ((2, 3), 1), ((), 5), ((5,), 37)]:
        arguments = _arguments(program, rows, width, rng)
        try:
            _compare(program, op, in_torch, arguments)
        except opkiln.FallbackError as error:  # a documented limit of kernels, which the plain ops do not have
            assert "the result of an inlined op is broadcast" in str(error)
            _compare(program, op, in_torch, arguments | {"y": arguments["y"].detach().expand(*rows, width)})
    for name, forbidden in program.guards if raises else ():
        arguments = _arguments(program, (3,), 4, rng)
        arguments[name].view(-1)[rng.randrange(arguments[name].numel())] = forbidden
        with pytest.raises(Refused):
            in_torch(**_widened(arguments)[1], s=0.5)
        with pytest.raises(opkiln.DataError, match=f"not {forbidden}|guarded"):
            op(**arguments, s=0.5)
