"""Builds small extensions with opkiln.cpp_extension and with torch.utils.cpp_extension, from empty caches.

Each build is a new process, timed from after `import torch` to its first right result. No ccache takes part.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

BUILD = """
import importlib, json, os, sys, time
import torch

module, number = sys.argv[1], int(sys.argv[2])
source = f"torch::Tensor shifted(torch::Tensor x, double by) {{ return x * by + {number}; }}"
started, before = time.perf_counter(), sum(os.times()[:4])
built = importlib.import_module(module).load_inline(f"shift{number}", source, functions=["shifted"])
assert built.shifted(torch.ones(1), 2).item() == 2 + number
print(json.dumps([time.perf_counter() - started, sum(os.times()[:4]) - before]))
"""
OURS, TORCHS = "opkiln.cpp_extension", "torch.utils.cpp_extension"
SLOWEST_FIRST, LEAST_LATER_GAIN = 1.5, 3


def build(module: str, number: int, folder: str) -> list[float]:
    """The seconds on the clock, and those of CPU time."""
    environment = os.environ | {
        "OPKILN_CACHE_DIR": f"{folder}/opkiln",
        "TORCH_EXTENSIONS_DIR": f"{folder}/torch",
        "CXX": "g++",
        "CCACHE_DISABLE": "1",
        "TORCH_NO_COMPILER_WRAPPER": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # torch looks for ninja there
    }
    done = subprocess.run([sys.executable, "-c", BUILD, module, str(number)], env=environment, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    return json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--later", type=int, default=3, help="how many extensions follow the first (default: 3)")
    count = max(parser.parse_args().later, 1)
    with tempfile.TemporaryDirectory() as folder:
        first, *later, again = [
            {module: build(module, number, folder) for module in (TORCHS, OURS)} for number in [*range(count + 1), 0]
        ]
    rows, gains = [], {}
    for title, runs in {"first": [first], "later": later, "cached": [again]}.items():
        torchs, ours = ([statistics.median(run[name][n] for run in runs) for n in (0, 1)] for name in (TORCHS, OURS))
        gains[title] = torchs[0] / ours[0]
        rows.append([title, torchs[0], ours[0], gains[title], torchs[1], ours[1], torchs[1] / ours[1]])
    titles = ["extension", "torch, s", "opkiln, s", "speed-up", "torch, CPU s", "opkiln, CPU s", "speed-up"]
    print(tabulate(rows, titles, floatfmt=".2f", tablefmt="github"))
    met = gains["first"] >= 1 / SLOWEST_FIRST and gains["later"] >= LEAST_LATER_GAIN
    print(
        f"\nThe first may be {SLOWEST_FIRST} times slower, and a later one must be {LEAST_LATER_GAIN} times faster: "
        + ("met." if met else "NOT met.")
    )
    return not met


if __name__ == "__main__":
    sys.exit(main())
