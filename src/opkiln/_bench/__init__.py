"""Times ops beside eager torch, torch.compile and a memory copy, for `opkiln bench` and benchmarks/."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

from opkiln import _settings
from opkiln._bench.cases import Case, cases
from opkiln._bench.timing import race
from opkiln._builder import get_builder
from opkiln._check import check
from opkiln._op import OpLike

DEFAULT_OPS = (
    "rms_norm",
    "add_rms_norm",
    "layer_norm",
    "swiglu",
    "geglu",
    "bias_gelu",
    "softmax",
    "rope",
    "cross_entropy",
)
SHAPES = ((512, 2048), (4096, 4096))
DTYPES = ("float32", "bfloat16")


class Row(NamedTuple):
    op: str
    shape: str
    dtype: str
    passes: str
    seconds: dict[str, float]  # of opkiln, eager, copy, and perhaps compiled

    @property
    def speedup(self) -> float:
        """Over the faster peer."""
        return (
            min(self.seconds[peer] for peer in ("eager", "compiled") if peer in self.seconds) / self.seconds["opkiln"]
        )


def _tensors(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, torch.Tensor)]


def _copy_of(size: int) -> Callable[[], object]:
    """Moves `size` bytes, half read and half written, between buffers that are already in memory."""
    source, target = torch.ones(max(size // 8, 1)), torch.ones(max(size // 8, 1))
    return lambda: target.copy_(source)


def _time_case(kernel: Callable[..., Any], case: Case, backward: bool, with_compile: bool) -> dict[str, float]:
    args = [each.detach() if isinstance(each, torch.Tensor) else each for each in case.args]
    varying = [each for each in _tensors(args[: len(args) - case.constants]) if each.is_floating_point()]
    results = _tensors(kernel(*args, **case.options))
    cotangents = [torch.randn_like(each) for each in results if each.is_floating_point()]
    # The least traffic: each tensor once, and for the backward pass once more, with the gradients.
    size = sum(each.nbytes for each in _tensors(args) + results)
    if backward:
        size = 2 * size + sum(each.requires_grad_().nbytes for each in varying)

    def timed(function: Callable[..., Any]) -> Callable[[], object]:
        if not backward:
            return lambda: function(*args, **case.options)

        def both() -> object:
            outputs = [each for each in _tensors(function(*args, **case.options)) if each.is_floating_point()]
            return torch.autograd.grad(outputs, varying, cotangents, allow_unused=True)

        return both

    rivals = {"opkiln": timed(kernel), "eager": timed(case.peer), "copy": _copy_of(size)}
    if with_compile:
        torch.compiler.reset()
        rivals["compiled"] = timed(torch.compile(case.peer, dynamic=False))
    return race(rivals)


def measure(
    ops: Sequence[OpLike], shapes: Sequence[tuple[int, int]], dtypes: Sequence[str], with_compile: bool
) -> list[Row]:
    rows = []
    for op in ops:
        get_builder(op, "cpu").load()  # raises if calls would fall back
        definition = op._ops[0]._definition
        differentiable = definition.program(definition.standard_variants[0].structure).differentiable
        for shape in shapes:
            label = "{}x{}".format(*shape)
            _settings.announce(f"timing {op.__name__} at {label}")
            for dtype in dtypes:
                torch.manual_seed(0)
                for case in cases(op, *shape, getattr(torch, dtype)):
                    if shape == min(shapes):
                        check(op, *case.args, **case.options)
                    for backward in (False, True)[: 1 + differentiable]:
                        seconds = _time_case(op, case, backward, with_compile)
                        rows.append(Row(case.name, label, dtype, "forward" + "+backward" * backward, seconds))
    return rows


def table(rows: Sequence[Row]) -> str:
    timed = [name for name in ("opkiln", "eager", "compiled", "copy") if name in rows[0].seconds]
    lines = [
        [
            *row[:4],
            *(row.seconds[name] * 1e3 for name in timed),
            row.speedup,
            row.seconds["copy"] / row.seconds["opkiln"],
        ]
        for row in rows
    ]
    headers = [
        "op",
        "shape",
        "dtype",
        "passes",
        *(f"{name} ms" for name in timed),
        "speed-up",
        "of copy speed",
    ]
    text = tabulate(lines, headers, "github", floatfmt=[""] * 4 + [".3f"] * len(timed) + [".2f", ".0%"])
    speedups = [row.speedup for row in rows]
    return (
        f"{text}\n\nSpeed-up over the faster peer, on {torch.get_num_threads()} threads: "
        f"geometric mean {statistics.geometric_mean(speedups):.2f}, lowest {min(speedups):.2f}."
    )
