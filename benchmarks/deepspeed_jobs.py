"""DeepSpeed with and without opkiln: a ZeRO job's time to its first step, and the time of optimizer steps."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

SIZES = {"1 x 32M": (1, 32 << 20), "100 x 256K": (100, 256 << 10), "1000 x 4096": (1000, 4096)}

# It does not mention opkiln. Each rank notes when its first step has ended, and how long later steps take.
JOB = """
import os, statistics, sys, time
import deepspeed, torch

model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
    "zero_optimization": {"stage": int(sys.argv[1]), "offload_optimizer": {"device": "cpu"}},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
seconds = []
for step in range(21):
    engine.backward(engine(torch.randn(8, 1024)).square().mean())
    start = time.perf_counter()
    engine.step()
    seconds.append(time.perf_counter() - start)
    if step == 0:
        first = time.time()
with open(f"rank{os.environ['RANK']}", "w") as file:
    print(first, statistics.median(seconds[1:]), type(engine.basic_optimizer.ds_opt_adam).__module__, file=file)
"""


def run_job(folder: Path, stage: int, with_opkiln: bool) -> tuple[float, float]:
    """Seconds from the launch of two ranks to the end of the first step, and for a later `engine.step()`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"OPKILN_DEEPSPEED": str(int(with_opkiln)), "OMP_NUM_THREADS": "1"}
    start = time.time()
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", JOB, str(stage)],
                env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
                cwd=folder,
                stdout=log,
                stderr=log,
            )
            for rank in "01"
        ]
        try:
            while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
    assert not any(statuses), (folder / "log").read_text()
    firsts, steps, owners = zip(*((folder / f"rank{rank}").read_text().split() for rank in "01"), strict=True)
    assert all(owner.startswith("opkiln") == with_opkiln for owner in owners), owners
    return max(map(float, firsts)) - start, statistics.mean(map(float, steps))


def time_jobs(folder: Path) -> None:
    def row(label: str, stock: float, ours: float) -> list[Any]:
        return [label, stock, ours, stock / ours]

    cold, warm, third = ([run_job(folder, stage, each) for each in (False, True)] for stage in (2, 2, 3))
    rows = [
        row("first step, cold cache (s)", *(each[0] for each in cold)),
        row("first step, warm cache (s)", *(each[0] for each in warm)),
        row("engine.step(), stage 2 (ms)", *(each[1] * 1e3 for each in warm)),
        row("engine.step(), stage 3 (ms)", *(each[1] * 1e3 for each in third)),
    ]
    print(tabulate(rows, ["two ranks", "DeepSpeed", "with opkiln", "speed-up"], "github", floatfmt=".2f"), flush=True)


def time_steps(names: list[str]) -> None:
    import deepspeed
    import torch

    import opkiln.deepspeed
    from opkiln._timing import race

    kinds = {
        "CPUAdam": deepspeed.ops.adam.DeepSpeedCPUAdam,
        "CPUAdagrad": deepspeed.ops.adagrad.DeepSpeedCPUAdagrad,
        "CPULion": deepspeed.ops.lion.DeepSpeedCPULion,
        "FusedAdam": deepspeed.ops.adam.FusedAdam,
    }

    def stepper(make: Callable[..., Any], count: int, length: int, dtype: torch.dtype) -> Callable[[], object]:
        torch.manual_seed(0)
        params = [torch.randn(length).to(dtype).requires_grad_() for _ in range(count)]
        for param in params:
            param.grad = torch.randn_like(param)
        return make(params, lr=1e-3, weight_decay=0.01).step

    rows = []
    for name in names:
        for label, size in SIZES.items():
            for dtype in (torch.float32, torch.bfloat16):
                make = partial(stepper, kinds[name], *size, dtype)
                opkiln.deepspeed.uninstall()
                steps = {"stock": make()}
                opkiln.deepspeed.install()
                steps["ours"] = make()
                # One step a turn: as in training, a step does not find its tensors in the cache.
                seconds = race(steps, rounds=41, turn_seconds=0)
                stock, ours = seconds["stock"] * 1e3, seconds["ours"] * 1e3
                rows.append([name, label, str(dtype)[6:], stock, ours, stock / ours])
    headers = ["optimizer", "tensors", "dtype", "DeepSpeed ms", "with opkiln ms", "speed-up"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizers", nargs="*", default=["CPUAdam", "CPUAdagrad", "CPULion", "FusedAdam"])
    parser.add_argument("--steps-only", action="store_true", help="leave out the jobs, and use your usual caches")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"DS_ACCELERATOR": "cpu", "CCACHE_DISABLE": "1"}
        if not options.steps_only:
            os.environ |= {"TORCH_EXTENSIONS_DIR": f"{name}/torch", "OPKILN_CACHE_DIR": f"{name}/opkiln"}
            time_jobs(Path(name))
            print()
        time_steps(options.optimizers)


if __name__ == "__main__":
    main()
