"""The whole catalogue's CPU wheel against DeepSpeed's one CPUAdam op, and a prebuilt import against a cached one.

Builds start from an empty cache. The wheel's time is the whole command's; DeepSpeed's leaves out its imports.
"""

import compileall
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import import_module
from pathlib import Path

from first_import import PEERS, run
from tabulate import tabulate

import opkiln

OPS = ("rms_norm", "swiglu", "cross_entropy", "adam_step")
REPEATS = 9


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare_builds(folder: Path) -> Path:
    command = [sys.executable, "-m", "opkiln", "wheel", "--out", str(folder)]
    environment = os.environ | {"OPKILN_CACHE_DIR": str(folder / "empty"), "CCACHE_DISABLE": "1"}
    started, before = time.perf_counter(), processor_seconds()
    wheel = Path(subprocess.check_output(command, env=environment, cwd=folder, text=True).strip())
    ours, between = time.perf_counter() - started, processor_seconds()
    peer = run(*PEERS["DeepSpeed CPUAdam"], str(folder)).loading
    libraries = sum(name.endswith(".so") for name in zipfile.ZipFile(wheel).namelist())
    peer_size = sum(file.stat().st_size for file in folder.glob("TORCH_EXTENSIONS_DIR/**/*.so"))
    rows = [
        [f"opkiln wheel, {libraries} libraries", ours, between - before, wheel.stat().st_size / 1e6, peer / ours],
        ["DeepSpeed CPUAdam", peer, processor_seconds() - between, peer_size / 1e6, 1],
    ]
    headers = ["", "build s", "processor s, with imports", "MB", "x DeepSpeed"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".1f", ".1f", ".2f", ".2f"]), end="\n\n")
    return wheel


def compare_imports(wheel: Path, folder: Path) -> None:
    zipfile.ZipFile(wheel).extractall(folder / "site")
    rows = []
    for name in OPS:
        statement = f"from opkiln.ops import {name}"
        installed = f"sys.path.append({str(folder / 'site')!r})"
        places = {"cached": ("", folder), "prebuilt": (installed, folder / "site")}
        run("", statement, str(folder))
        seconds: dict[str, list[float]] = {route: [] for route in places}
        for _ in range(REPEATS):  # in turns, so that both meet the same load on the machine
            for route, (setup, cache) in places.items():
                timing = run(f"import opkiln.ops; {setup}", statement, str(cache))
                assert not timing.processes, f"the {route} import compiled something"
                seconds[route].append(timing.loading)
        cached, prebuilt = (statistics.median(each) * 1e3 for each in seconds.values())
        rows.append([name, cached, prebuilt, cached / prebuilt])
    print(tabulate(rows, ["", "cached ms", "prebuilt ms", "x cached"], "github", floatfmt=["", ".1f", ".1f", ".2f"]))


def main() -> None:
    for package in (opkiln, opkiln.builders, import_module("opkiln.kernels"), import_module("opkiln.templates")):
        compileall.compile_dir(package.__path__[0], quiet=1)  # as pip has done for the peer
    with tempfile.TemporaryDirectory() as folder:
        compare_imports(compare_builds(Path(folder)), Path(folder))


if __name__ == "__main__":
    main()
