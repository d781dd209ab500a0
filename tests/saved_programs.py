"""Models that one process saves and another loads. It uses only what the first release had, to run there too."""

from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F

import opkiln
from opkiln import lang as kl


@opkiln.op(standard=[{"x": kl.float32}])
def shifted(x: kl.Tensor, by: float, times: int, sign: Literal["+", "-"] = "+"):
    return (x if sign == "+" else -x) + by * times


@opkiln.op(standard=[{"total": kl.float32, "x": kl.float32}])
def accumulate(total: kl.InOut, x: kl.Tensor, weight: float):
    total[...] = total + weight * x


class Catalogue(torch.nn.Module):
    def __init__(self, nn):
        super().__init__()
        self.layers = torch.nn.Sequential(nn.RMSNorm(8, eps=1e-3), nn.LayerNorm(8), nn.Softmax(-1))
        self.loss = nn.CrossEntropyLoss(label_smoothing=0.1)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter += torch.linspace(-0.5, 0.5, 8)

    def forward(self, x):
        y = self.layers(x)
        return y, self.loss(y, x.argmax(-1))


class Own(torch.nn.Module):
    """It has a number as a tensor, and lists, which make operators of their own."""

    def forward(self, x):
        totals = [shifted(x, 0.5, 3), shifted(x, x[0, 0], 2, "-")]
        accumulate(totals, [x, 2 * x], [0.25, 4.0])
        return tuple(totals)


class Loaded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.swiglu = opkiln.get_builder("swiglu", "cpu").load()

    def forward(self, x):
        return (self.swiglu(x, x + 1),)


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(data(2).repeat(2, 1))

    def forward(self, x):
        return (opkiln.ops.linear_cross_entropy(x, self.weight, x.argmax(-1), label_smoothing=0.25, chunk_size=2),)


def data(seed):
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(seed))


def expected(name):
    x = data(1).double()
    if name == "catalogue":
        return Catalogue(torch.nn).double()(x)
    if name == "head":
        return (F.cross_entropy(x @ Head().weight.double().T, x.argmax(-1), label_smoothing=0.25),)
    if name == "loaded":
        return (F.silu(x) * (x + 1),)
    return x + 1.5 + x / 4, 2 * x[0, 0] - x + 8 * x


MODELS = {"catalogue": lambda: Catalogue(opkiln.nn), "own": Own, "loaded": Loaded, "head": Head}
SUFFIXES = {"export": "pt2", "trace": "pt", "package": "pt2"}


def path_of(folder, name, way):
    return str(Path(folder, f"{name}-{way}.{SUFFIXES[way]}"))


def save(folder, names, ways):
    for name in names:
        model = MODELS[name]()
        for way in ways:
            path = path_of(folder, name, way)
            if way == "trace":
                torch.jit.save(torch.jit.trace(model, data(0)), path)
            elif way == "export":
                torch.export.save(torch.export.export(model, (data(0),)), path)
            else:
                torch._inductor.aoti_compile_and_package(torch.export.export(model, (data(0),)), package_path=path)


def load_and_run(folder, names, ways):
    """Writes each program's results to outcomes.pt, with its operators and the number of kernels that it ran."""
    from intercepting import counted_launches

    loaders = {
        "export": lambda path: torch.export.load(path).module(),
        "trace": torch.jit.load,
        "package": lambda path: torch._inductor.aoti_load_package(path),
    }
    keep = Loaded() if "loaded" in names else None  # noqa: F841
    outcomes = {}
    for name in names:
        for way in ways:
            operators = opkiln.register_operators(path := path_of(folder, name, way))
            with counted_launches() as launches:
                outcomes[name, way] = loaders[way](path)(data(1)), operators, len(launches)
    torch.save(outcomes, Path(folder, "outcomes.pt"))


def assert_all_ran_rightly(folder, names, ways):
    from support import assert_matches

    outcomes = torch.load(Path(folder, "outcomes.pt"))
    for name in names:
        for way in ways:
            results, operators, launches = outcomes[name, way]
            assert launches >= len(operators) == {"catalogue": 4, "own": 3, "loaded": 1, "head": 1}[name], (name, way)
            for result, wanted in zip(results, expected(name), strict=True):
                assert_matches(result, wanted)
