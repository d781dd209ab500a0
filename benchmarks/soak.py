"""Many processes load a few ops from one cache, while builders are killed, files are truncated and the cache is pruned.

Each load is a new process, forked from one that has loaded nothing. The seed fixes the order of the loads and of
the harm, though not their timing. The exit status is 0 if nothing hung, crashed, was wrong or was left over.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import opkiln
from opkiln import _cli
from opkiln import lang as kl
from opkiln._build import cache

Calls = tuple[Callable[[], np.ndarray], np.ndarray]  # a call of what was loaded, and the result that NumPy gives
WRONG = 3  # a load's exit status
HARM = {"kill": 0.06, "truncate": 0.08, "prune": 0.04, "clear": 0.02}  # how many for each load
SOURCE = """
#include <stdint.h>
#include "factor.h"
void scale(const float *x, float *y, int64_t count) { for (int64_t i = 0; i < count; i++) y[i] = FACTOR * x[i]; }
"""


@opkiln.op(standard=[{"x": kl.float32}])
def cube(x: kl.Tensor):
    return kl.stop_gradient(x * x * x)


def load_cube(x: np.ndarray) -> Calls:
    return partial(opkiln.get_builder(cube, "cpu").load(), x), x**3


def load_rms_norm(x: np.ndarray) -> Calls:
    from opkiln.ops import rms_norm

    return partial(rms_norm, x, x[0], 1e-6), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * x[0]


def load_source(x: np.ndarray) -> Calls:
    library = opkiln.load_sources("scale", "scale.c")

    def call() -> np.ndarray:
        library.scale(x, y := np.empty_like(x), x.size)
        return y

    return call, 3 * x


def load_prebuilt(x: np.ndarray) -> Calls:
    from opkiln.ops import swiglu

    assert "opkiln_prebuilt" in str(opkiln.get_builder(swiglu, "cpu").build())
    return partial(swiglu, x, x), x * x / (1 + np.exp(-x))


OPS = {"cube": load_cube, "rms_norm": load_rms_norm, "source": load_source, "prebuilt": load_prebuilt}


def load_and_check(op: str, seed: int) -> int:
    call, expected = OPS[op](np.random.default_rng(seed).standard_normal((64, 1031), np.float32))
    for _ in range(3):  # a library may be truncated between calls
        if not np.allclose(call(), expected, rtol=1e-4, atol=1e-6):
            return WRONG
        time.sleep(0.05)
    return 0


def sessions() -> dict[int, int]:
    """Of each running process. Ninja gives its compilers groups of their own, but they stay in the session."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, session, *_ = file.read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                found[int(file.parent.name)] = int(session)
    return found


def kill_session(leader: int) -> None:
    for pid in (pid for pid, session in sessions().items() if session == leader):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Job(NamedTuple):
    name: str
    log: Path
    started: float


class Soak:
    def __init__(self, options: argparse.Namespace, root: Path) -> None:
        self.options, self.root = options, root
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.jobs: dict[int, Job] = {}
        self.killed: set[int] = set()
        self.order, self.chance = random.Random(options.seed), random.Random(options.seed)

    def start(self, name: str, work: Callable[[], int]) -> None:
        self.counts["processes"] += 1
        log = Path(f"logs/{self.counts['processes']}")
        sys.stdout.flush()
        if pid := os.fork():
            self.jobs[pid] = Job(name, log, time.monotonic())
            return
        status = 1
        try:
            os.setsid()
            output = os.open(log, os.O_WRONLY | os.O_CREAT)
            os.dup2(output, 1)
            os.dup2(output, 2)
            status = work()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def reap(self) -> None:
        for pid, job in list(self.jobs.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended and time.monotonic() - job.started < self.options.patience:
                continue
            if not ended:
                kill_session(pid)
                os.waitpid(pid, 0)
            del self.jobs[pid]
            code, said = os.waitstatus_to_exitcode(status), job.log.read_text() if job.log.exists() else ""
            self.counts["builds"] += said.count("opkiln: built")
            if pid in self.killed and code == -signal.SIGKILL:
                continue
            self.counts["loads"] += job.name in OPS
            if code or not ended:
                kind = "hang" if not ended else "wrong result" if code == WRONG else "crash" if code < 0 else "error"
                self.faults.append(f"{kind}: {job.name} (status {code})\n{said[-1500:]}".strip())

    def wait(self) -> None:
        while self.jobs:
            self.reap()
            time.sleep(0.01)

    def kill(self) -> bool:
        """A process that is running a compiler: alone, so that the compiler goes on, or with all that it started."""
        running = sessions()
        self.killed &= {*running.values(), *self.jobs}  # the numbers of the rest may be given out again
        builders = {session for pid, session in running.items() if pid != session} & set(self.jobs) - self.killed
        if builders:
            self.killed.add(victim := self.chance.choice(sorted(builders)))
            os.kill(victim, signal.SIGKILL)
            if self.chance.random() < 0.5:
                kill_session(victim)
        return bool(builders)

    def truncate(self) -> bool:
        patterns = ["entries/*/*/library.so"] * 3 + ["entries/*/*/manifest.json", "parts/*/*/*", "compilers/*"]
        with contextlib.suppress(OSError, IndexError):
            file = self.chance.choice(sorted(self.root.glob(self.chance.choice(patterns))))
            os.truncate(file, self.chance.choice([0, int(file.stat().st_size * self.chance.random())]))
            return True
        return False

    def command(self, action: str) -> bool:
        self.start(f"opkiln cache {action}", partial(_cli.main, ["cache", action]))
        return True

    def run(self) -> None:
        loads = self.options.loads
        # Harm falls due as loads begin, so a slow machine gets as much as a fast one. Some must wait for a victim.
        due = [(self.order.randrange(loads // 2 + 1), name) for name in HARM]
        due += [(at, name) for at in range(loads) for name, rate in HARM.items() if self.order.random() < rate]
        due.append((0, "kill"))
        actions = {"kill": self.kill, "truncate": self.truncate}
        while self.counts["loads"] < loads:
            running = sum(job.name in OPS for job in self.jobs.values())
            begun = self.counts["loads"] + running
            if running < self.options.processes and begun < loads:
                op = self.order.choice(self.options.ops)
                self.start(op, partial(load_and_check, op, self.order.getrandbits(32)))
            else:
                time.sleep(self.chance.uniform(0, 0.2))
            for name in HARM:
                first = next((each for each in due if each[0] <= begun and each[1] == name), None)
                if first and actions.get(name, partial(self.command, name))():
                    due.remove(first)
                    self.counts[name] += 1
            self.reap()
            if self.counts["loads"] == loads and not self.faults and not all(map(self.counts.get, HARM)):
                loads += self.options.processes  # a short run goes on until each kind of harm has found a victim
                self.command("clear")
        self.wait()

    def check_leftovers(self) -> None:
        deadline = time.monotonic() + self.options.patience
        while self.killed & set(sessions().values()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.faults += [f"hang: a compiler of killed process {pid}" for pid in self.killed & set(sessions().values())]
        self.command("prune")
        self.wait()
        left = [each for each in self.root.glob("*/*") if each.parent.name not in ("entries", "parts")]
        left += [each for each in self.root.glob("entries/*/*") if not cache.read(each)]
        self.command("clear")
        self.wait()
        left += [*self.root.glob("*/*"), *Path("tmp").iterdir()]
        self.faults += [f"leftover: {each}" for each in dict.fromkeys(left)]


def prepare(folder: Path, with_wheel: bool) -> None:
    os.chdir(folder)
    Path("logs").mkdir()
    Path("tmp").mkdir()
    Path("scale.c").write_text(SOURCE)
    Path("factor.h").write_text("#define FACTOR 3\n")
    os.environ.update(OPKILN_CACHE_DIR=str(folder / "cache"), TMPDIR=str(folder / "tmp"), OPKILN_FALLBACK="0")
    if with_wheel:
        command = [sys.executable, "-m", "opkiln", "wheel", "swiglu", "--target", "baseline", "--out", "wheels"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with zipfile.ZipFile(next(Path("wheels").glob("*.whl"))) as wheel:
            wheel.extractall("site")
        sys.path.append(str(folder / "site"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=16, help="how many load at once (default: 16)")
    parser.add_argument("--loads", type=int, default=500, help="not counting those that are killed (default: 500)")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=240, help="seconds until a process counts as hung")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), "prebuilt" in options.ops)
        soak = Soak(options, Path(folder) / "cache")
        try:
            soak.run()
            soak.check_leftovers()
        finally:
            for leader in (*soak.jobs, *soak.killed):
                kill_session(leader)
    print(", ".join(f"{name}: {soak.counts[name]}" for name in ("loads", "builds", *HARM)))
    print(*soak.faults, f"{len(soak.faults)} faults", sep="\n")
    return int(bool(soak.faults))


if __name__ == "__main__":
    sys.exit(main())
