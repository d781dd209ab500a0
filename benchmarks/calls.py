"""What a call costs beside its kernel: tiny tensors, new shapes, gradients, a device, and thousands of parameters."""

import argparse
import contextlib
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from opkiln.builders import CUDAOpBuilder
from tabulate import tabulate
from torch.nn import functional

from opkiln import ops, optim
from opkiln._timing import race
from opkiln.backend import Toolchain, shipped_emulator

Row = tuple[str, float, str, float]  # a call and its seconds, then what it is compared with and that one's
_ROUNDS, _REPEATS = 301, 40  # with so many calls to a turn, so that reading the clock does not count
_NO_LAUNCH = '#include "cuda_runtime.h"\n#define cudaLaunchKernel(...) cudaSuccess\n'


def compared(name: str, ours: Callable[[], Any], others: dict[str, Callable[[], Any]], calls: int) -> Iterator[Row]:
    seconds = race({name: ours, **others}, rounds=_ROUNDS, turn_seconds=0)
    return ((name, seconds[name] / calls, other, seconds[other] / calls) for other in others)


def over(function: Callable[..., Any], arguments: list[tuple[Any, ...]]) -> Callable[[], None]:
    """Each turn takes the next of the arguments."""
    endless = itertools.cycle(arguments)

    def turn() -> None:
        for given in itertools.islice(endless, _REPEATS):
            function(*given)

    return turn


def new_shapes() -> list[tuple[int, ...]]:
    """More than the benchmark makes calls, each of 200 to 600 elements."""
    ranges = itertools.product(*[range(1, 7)] * 4, range(16, 129))
    shapes = [shape for shape in ranges if 200 <= torch.Size(shape).numel() <= 600]
    shapes += [(1, *shape) for shape in shapes] + [(1, 1, *shape) for shape in shapes]
    random.Random(0).shuffle(shapes)
    assert len(shapes) > (_ROUNDS + 3) * _REPEATS
    return shapes


def inference() -> Iterator[Row]:
    weights = {width: (torch.randn(width), torch.randn(width)) for width in range(16, 129)}
    fresh = [(torch.randn(shape), *weights[shape[-1]]) for shape in new_shapes()]
    # As many tensors, so that both miss the processor's caches alike.
    alike = [(torch.randn(1, 1, 2, 2, 2, 50), *weights[50]) for _ in fresh]
    for_torch = [(x, x.shape[-1:], weight, bias) for x, weight, bias in fresh]
    others = {"a repeated shape": over(ops.layer_norm, alike), "torch": over(functional.layer_norm, for_torch)}
    yield from compared("layer_norm, a new shape", over(ops.layer_norm, fresh), others, _REPEATS)
    pair = [(torch.randn(4, 64), torch.randn(4, 64))]
    eager = over(lambda gate, up: functional.silu(gate) * up, pair)
    yield from compared("swiglu, a repeated shape", over(ops.swiglu, pair), {"torch": eager}, _REPEATS)


class Allocates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(tensors[0])

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return tuple([torch.empty_like(tensor) for tensor in ctx.saved_tensors])


def training() -> Iterator[Row]:
    cases = {"layer_norm": [(4, 64), (64,), (64,)], "rms_norm": [(4, 64), (64,)], "swiglu": [(4, 64), (4, 64)]}
    for name, shapes in cases.items():
        tensors, cotangent = [torch.randn(shape, requires_grad=True) for shape in shapes], torch.randn(4, 64)

        def both(function: Callable[..., Any], tensors: list[Any] = tensors, cotangent: Any = cotangent) -> Any:
            return torch.autograd.grad(function(*tensors), tensors, cotangent)

        others = {"a Function that only allocates": over(both, [(Allocates.apply,)])}
        yield from compared(f"{name}, forward and backward", over(both, [(getattr(ops, name),)]), others, _REPEATS)


def without_launches(folder: Path) -> type[CUDAOpBuilder]:
    """The CUDA backend's own host code, on host tensors. Its hooks are Python, as a third party's would be."""
    (folder / "no_launch.h").write_text(_NO_LAUNCH)
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-DOKL_EMULATED_WARP=32", "-Wl,-z,lazy"]
    flags += [f"-I{shipped_emulator(name)}" for name in ("common", "simt")]

    class WithoutLaunches(CUDAOpBuilder):
        device_type, run_on_hardware, trial_source = "cpu", True, "int trial;"
        on_device = staticmethod(lambda index: contextlib.nullcontext())
        stream = staticmethod(lambda index: 0)
        core_count = staticmethod(lambda index: 132)
        device_target = staticmethod(lambda index: "sm_90")

        def toolchains(self) -> Iterator[Toolchain]:
            yield Toolchain("g++", ["g++", *flags, "-include", str(folder / "no_launch.h"), "-x", "c++"])

    return WithoutLaunches


def device() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        builder = without_launches(Path(folder))
        norm, adam = (builder(name, "sm_90").load() for name in ("rms_norm", "adam_step"))
    given = [(torch.randn(4, 64), torch.randn(64))]
    yield from compared("rms_norm on a device", over(norm, given), {"on the CPU": over(ops.rms_norm, given)}, _REPEATS)
    on_cpu, on_device = (optim.AdamW(parameters(291, 256)) for _ in range(2))
    on_device._op = type("Loaded", (), {"_dispatcher": adam._only})
    yield from compared("AdamW over 291 tensors on a device", on_device.step, {"on the CPU": on_cpu.step}, 1)


def parameters(count: int, length: int) -> list[Any]:
    params = [torch.randn(length, requires_grad=True) for _ in range(count)]
    for param in params:
        param.grad = torch.randn(length)
    return params


def experts_step(make: Callable[..., Any]) -> Callable[[], Any]:
    """A different tenth of the parameters has no gradient at each step."""
    params, choice = parameters(4400, 256), random.Random(0)
    grads, optimizer = [param.grad for param in params], make(params)

    def step() -> None:
        idle = choice.sample(range(len(params)), len(params) // 10)
        for number in idle:
            params[number].grad = None
        optimizer.step()
        for number in idle:
            params[number].grad = grads[number]

    return step


def experts() -> Iterator[Row]:
    others = {"torch's fused": experts_step(partial(torch.optim.AdamW, fused=True))}
    yield from compared("AdamW over 4,400 experts' tensors", experts_step(optim.AdamW), others, 1)


def main() -> None:
    parts = {part.__name__: part for part in (inference, training, device, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    found, threads = [], torch.get_num_threads()
    for name in parser.parse_args().parts:
        torch.set_num_threads(threads if name == "experts" else 1)  # more would only slow torch's tiny calls
        found += parts[name]()
    rows = [[name, ours * 1e6, other, theirs * 1e6, ours / theirs] for name, ours, other, theirs in found]
    print(tabulate(rows, ["call", "µs", "against", "its µs", "cost ratio"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
