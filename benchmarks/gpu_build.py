"""A cold CUDA build of each op, against the same nvcc making a library of a trivial kernel. Needs no GPU."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import opkiln
from opkiln import _registry

GOAL = 3
TRIVIAL = """
__global__ void twice(float *x) { x[threadIdx.x] *= 2; }
extern "C" void launch(float *x) { twice<<<1, 32>>>(x); }
"""
# From a new interpreter, so that imports, tracing and rendering count too.
BUILD = "import opkiln, sys; opkiln.get_builder(sys.argv[1], 'cuda', sys.argv[2]).build()"


def seconds(command: list[str], folder: Path) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=_registry.names(_registry.OPS))
    parser.add_argument("--target", default="sm_80", help="one architecture")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["OPKILN_CACHE_DIR"] = str(folder / "cache")
        (folder / "trivial.cu").write_text(TRIVIAL)
        started = time.perf_counter()
        toolchain = opkiln.get_builder(options.ops[0], "cuda", options.target)._backend.toolchain().toolchain
        choosing = time.perf_counter() - started
        codes = [word for word in toolchain.compiler if word.startswith("-gencode")]
        trivial = [*toolchain.compiler[:3], *codes, "-Xcompiler=-fPIC", "-shared", "trivial.cu", "-o", "trivial.so"]
        trivial.append(f"-L{Path(toolchain.libraries[0]).parent}")

        lines = []
        for op in options.ops:
            pairs = []
            for _ in range(options.rounds):  # in turns, since a machine's speed drifts
                if (entries := folder / "cache/entries").exists():
                    entries.rename(tempfile.mkdtemp(dir=folder))
                build = [sys.executable, "-c", BUILD, op, options.target]
                pairs.append((seconds(build, folder), seconds(trivial, folder)))
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            lines.append([op, ours, theirs, ours / theirs])

    print(tabulate(lines, ["op", "cold build s", "trivial kernel s", "ratio"], "github", floatfmt=".2f"))
    ratios = [line[3] for line in lines]
    print(
        f"\n{toolchain.name}, for {options.target}, on {len(os.sched_getaffinity(0))} cores: median ratio "
        f"{statistics.median(ratios):.2f}, highest {max(ratios):.2f}; the goal is at most {GOAL}. "
        f"Choosing and trying the toolkit, once for each cache, took {choosing:.2f} s more."
    )


if __name__ == "__main__":
    try:
        main()
    except opkiln.OpkilnError as error:
        sys.exit(f"error: {error}")
