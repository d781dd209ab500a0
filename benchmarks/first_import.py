"""How long an op takes to become callable, from an empty cache and from a full one.

Each figure is from a new process that has already imported torch. Importing the tool is timed apart from
loading the op. The ratios are of cold times, and count it for opkiln, and leave it out for the peers.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from importlib import import_module
from typing import NamedTuple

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
processes = []
def timed(code):
    gc.collect()
    processes.clear()
    started = time.perf_counter()
    exec(code, globals())
    return time.perf_counter() - started
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.system") and processes.append(1))
print(timed(sys.argv[1]), timed(sys.argv[2]), len(processes))
"""


class Timing(NamedTuple):
    importing: float
    loading: float
    processes: float


def run(setup: str, statement: str, cache: str) -> Timing:
    places = {name: f"{cache}/{name}" for name in ("OPKILN_CACHE_DIR", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR")}
    command = [sys.executable, "-c", CHILD, setup, statement]
    done = subprocess.run(
        command, env=os.environ | places | {"CCACHE_DISABLE": "1"}, cwd=cache, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return Timing(*map(float, done.stdout.splitlines()[-1].split()))


def cold_and_warm(setup: str, statement: str, repeats: int) -> tuple[Timing, Timing]:
    cold, warm = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(run(setup, statement, cache))
            warm += [run(setup, statement, cache) for _ in range(5 // repeats)]
    first, second = (Timing(*map(statistics.median, zip(*runs, strict=True))) for runs in (cold, warm))
    return first, second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=dir(opkiln.ops))
    ops = parser.parse_args().ops
    for package in (opkiln, opkiln.builders, import_module("opkiln.kernels"), import_module("opkiln.templates")):
        compileall.compile_dir(package.__path__[0], quiet=1)  # as pip has done for the peers

    timings = {name: cold_and_warm(*code, 3 if "tvm" in name else 1) for name, code in PEERS.items()}
    timings |= {name: cold_and_warm("import opkiln.ops", f"from opkiln.ops import {name}", 3) for name in ops}
    further = {}
    with tempfile.TemporaryDirectory() as cache:
        run("", "from opkiln.ops import *", cache)
        for name in ops:
            first = f"from opkiln.ops import {'rms_norm' if name == 'swiglu' else 'swiglu'}"
            further[name] = run(first, f"from opkiln.ops import {name}", cache).loading
    rows = []
    for name, (cold, warm) in timings.items():
        rows.append([name, warm.importing * 1e3, cold.loading, warm.loading * 1e3, warm.processes])
        if name in ops:
            peers = ("DeepSpeed CPUAdam", "tvm_ffi load_inline")
            rows[-1].append(further[name] * 1e3)
            rows[-1] += [timings[peer][0].loading / (cold.importing + cold.loading) for peer in peers]
    headers = [
        "",
        "import ms",
        "cold s",
        "warm ms",
        "warm processes",
        "warm ms as a second op",
        "x DeepSpeed",
        "x tvm_ffi",
    ]
    print(tabulate(rows, headers, "github", floatfmt=["", ".0f", ".2f", ".1f", ".0f", ".1f", ".0f", ".1f"]))


if __name__ == "__main__":
    main()
