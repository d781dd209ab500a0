"""How long an op takes to become callable, from an empty cache and from a full one.

Each figure is from a new process that has already imported torch. opkiln's includes importing opkiln;
a peer's leaves out importing the peer.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

from tabulate import tabulate

import opkiln.ops

PEERS = {
    "tvm_ffi load_inline": (
        "import tvm_ffi.cpp",
        "tvm_ffi.cpp.load_inline(name='one', cpp_sources='int f(int x) { return x + 1; }', functions=['f'])",
    ),
    "torch load_inline": (
        "from torch.utils.cpp_extension import load_inline",
        "load_inline('one', 'int f(int x) { return x + 1; }', functions=['f'])",
    ),
    "DeepSpeed CPUAdam": (
        "from deepspeed.ops.op_builder import CPUAdamBuilder",
        "CPUAdamBuilder().load(verbose=False)",
    ),
}
CHILD = """
import gc, sys, time, torch
{setup}
gc.collect()
started_processes = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.system") and started_processes.append(1))
started = time.perf_counter()
{statement}
print(time.perf_counter() - started, len(started_processes))
"""


def seconds(setup: str, statement: str, cache: str, may_start_processes: bool = True) -> float:
    places = {name: f"{cache}/{name}" for name in ("OPKILN_CACHE_DIR", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR")}
    code = CHILD.format(setup=setup, statement=statement)
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | places, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    elapsed, processes = done.stdout.splitlines()[-1].split()
    if int(processes) and not may_start_processes:
        sys.exit(f"`{statement}` started a process although its cache was warm")
    return float(elapsed)


def cold_and_warm(setup: str, statement: str, repeats: int, ours: bool) -> tuple[float, float]:
    cold, warm = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(seconds(setup, statement, cache))
            warm += [seconds(setup, statement, cache, not ours) for _ in range(max(1, 5 // repeats))]
    return statistics.median(cold), statistics.median(warm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=dir(opkiln.ops))
    ops = parser.parse_args().ops

    peers = {name: cold_and_warm(*code, 3 if "tvm" in name else 1, False) for name, code in PEERS.items()}
    ours = {name: cold_and_warm("", f"from opkiln.ops import {name}", 3, True) for name in ops}
    further = {}
    with tempfile.TemporaryDirectory() as cache:
        seconds("", "from opkiln.ops import *", cache)
        for name in ops:
            first = f"from opkiln.ops import {'rms_norm' if name == 'swiglu' else 'swiglu'}"
            further[name] = seconds(first, f"from opkiln.ops import {name}", cache, False)

    rows = [[name, cold, warm * 1e3] for name, (cold, warm) in peers.items()]
    for name, (cold, warm) in ours.items():
        ratios = [peers[peer][0] / cold for peer in ("DeepSpeed CPUAdam", "tvm_ffi load_inline")]
        rows.append([f"opkiln {name}", cold, warm * 1e3, further[name] * 1e3, *ratios])
    headers = ["", "cold s", "warm ms", "warm ms, as a second op", "cold: x DeepSpeed", "cold: x tvm_ffi"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".2f", ".1f", ".1f", ".0f", ".1f"]))


if __name__ == "__main__":
    main()
