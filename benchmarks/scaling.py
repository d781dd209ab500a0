"""Whether costs grow linearly with a graph's size, a list's length and the cache, and whether calls leak memory.

Times are this process's CPU time. "Per unit" compares a size with the one before: 1.0 is linear.
"""

import argparse
import contextlib
import gc
import io
import itertools
import os
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

import opkiln
from opkiln import lang as kl
from opkiln._build import cache
from opkiln._cli import cache as cache_command

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from large_graphs import GRAPHS

GRAPH_SIZES = (48, 480, 4000)  # Adam has about as many values as the first; the last nears the limit on reductions
LIST_LENGTHS = (300, 3000, 30000)  # a 7B model has about as many tensors as the first
CACHE_ENTRIES = (100, 1000)
_AXES = list(itertools.combinations(range(24), 3))
_LEAK_BYTES = 4 << 20  # 8 bytes for each of half a million calls

float32_op = opkiln.op(standard=[{"x": kl.float32}])


def scaled(x: kl.Tensor, scale: float) -> kl.Tensor:
    return x * scale * kl.mean(x)


def decayed(x: kl.InOut, scale: float) -> None:
    x *= scale


def seconds(function: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        gc.collect()
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)


def report(unit: str, sizes: Sequence[int], times: dict[str, list[float]]) -> None:
    def row(name: str, taken: list[float]) -> list[str]:
        each = [spent / size for spent, size in zip(taken, sizes, strict=True)]
        return [name, *(f"{1e3 * spent:.2f} ms" for spent in taken), *(f"{b / a:.2f}" for a, b in pairwise(each))]

    headers = ["", *(f"{size} {unit}" for size in sizes), *(f"per unit at {size}" for size in sizes[1:])]
    print(tabulate([row(*each) for each in times.items()], headers, disable_numparse=True), end="\n\n", flush=True)


def graphs() -> None:
    def render(graph: Any, size: int, backend: str) -> None:
        with contextlib.suppress(opkiln.OpNotImplementedError):  # too large for the chip, which is found last
            type(opkiln.get_builder("swiglu", backend))(float32_op(graph(size))).render()

    times = {
        f"{graph.__name__}: trace, differentiate, render for {backend}": [
            seconds(partial(render, graph, size, backend), 3 if size < 1000 else 1) for size in GRAPH_SIZES
        ]
        for graph in GRAPHS
        for backend in ("cpu", "cuda", "npu")
    }
    report("values", GRAPH_SIZES, times)


def lists() -> None:
    times: dict[str, list[float]] = {}

    def note(name: str, call: Callable[[], object]) -> None:
        times.setdefault(f"{name}, first call", []).append(seconds(call))
        times.setdefault(f"{name}, later", []).append(seconds(call, 3))

    returning, in_place = float32_op(scaled), float32_op(decayed)
    first = [torch.ones(1, requires_grad=True)]  # the builds and imports are not timed
    torch.autograd.grad(returning(first, 1.0), first, first)
    in_place([torch.ones(1)], 1.0)
    for length in LIST_LENGTHS:
        tensors = [torch.ones(8 + n % 50) for n in range(length)]
        arrays = [tensor.numpy() for tensor in tensors]
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        note("torch, in place", partial(in_place, tensors, 1.0))
        note("torch, with results", partial(returning, tensors, 1.0))
        note("torch, with gradients", partial(lambda x: torch.autograd.grad(returning(x, 1.0), x, x), leaves))
        note("NumPy, in place", partial(in_place, arrays, 1.0))
    report("tensors", LIST_LENGTHS, times)


def caches() -> None:
    def load() -> None:
        opkiln.get_builder(float32_op(scaled), "cpu").load()

    def command(action: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            cache_command.run(Namespace(action=action, days=30))

    entry = opkiln.get_builder(float32_op(scaled), "cpu").build().parent
    times: dict[str, list[float]] = {}
    for count in CACHE_ENTRIES:
        for number in range(len(list(cache.stored())), count):
            shutil.copytree(entry, entry.parents[1] / f"{number:032x}" / entry.name)
        for name, run in {"warm load": load, **{f"cache {a}": partial(command, a) for a in ("list", "prune")}}.items():
            times.setdefault(name, []).append(seconds(run, 3))
        assert len(list(cache.stored())) == count
    report("entries", CACHE_ENTRIES, times)


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def new_shape(number: int) -> list[int]:
    """A different one for each number up to a million, and all small: three of 24 axes are from 2 to 9 long."""
    shape = [1] * 24
    for place, axis in enumerate(_AXES[number // 512 % len(_AXES)]):
        shape[axis] = 2 + number // 8**place % 8
    return shape


def kinds_of_call() -> Iterator[tuple[str, Callable[[int], object]]]:
    op, in_place = float32_op(scaled), float32_op(decayed)
    tensor, leaf, array = torch.ones(8), torch.ones(8, requires_grad=True), np.ones(8, np.float32)
    tensors, arrays = [torch.ones(8), torch.ones(3)], [np.ones(8, np.float32), np.ones(3, np.float32)]

    def both_passes(x: torch.Tensor) -> object:
        return torch.autograd.grad(op(x, 1.0), x, x)

    yield "torch", lambda n: op(tensor, n)
    yield "NumPy", lambda n: op(array, n)
    yield "torch, lists", lambda n: in_place(tensors, 1.0)
    yield "NumPy, lists", lambda n: op(arrays, n)
    yield "torch, with gradients", lambda n: torch.autograd.grad(op(leaf, n), leaf, tensor)
    yield "torch, ever new strides", lambda n: op(tensor.as_strided((1, 1 + n % 8), (n, 1)), 1.0)
    yield "torch, ever new shapes", lambda n: op(torch.ones(new_shape(n)), 1.0)
    yield "torch, ever new shapes with gradients", lambda n: both_passes(torch.ones(new_shape(n), requires_grad=True))
    yield "NumPy, ever new shapes", lambda n: op(np.ones(new_shape(n), np.float32), 1.0)


def leaks(calls: int) -> bool:
    """Each half's peak is compared, as the allocator's own use rises and falls."""
    rows = []
    for name, call in kinds_of_call():
        samples = []
        for first in range(0, calls, calls // 20):
            for n in range(first, first + calls // 20):
                call(n)
            samples.append(resident_bytes())
        rows.append((name, max(samples[:10]), max(samples[10:]) - max(samples[:10])))
    table = [(name, f"{peak / 1e6:.1f} MB", f"{growth / 1e6:+.2f} MB") for name, peak, growth in rows]
    print(tabulate(table, [f"{calls:,} calls", "peak in the first half", "growth in the second"]))
    return any(growth > _LEAK_BYTES for _, _, growth in rows)


def main() -> None:
    parts = {"graphs": graphs, "lists": lists, "caches": caches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*parts, "leaks"])
    parser.add_argument("--calls", type=int, default=1_000_000, help="of each kind, in the search for leaks")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(OPKILN_CACHE_DIR=folder, OPKILN_FALLBACK="0")
        for name, measure in parts.items():
            if options.only in (None, name):
                measure()
        if options.only in (None, "leaks") and leaks(options.calls):
            sys.exit("Memory grows with the number of calls.")


if __name__ == "__main__":
    main()
