"""Real interpreters with a cache of their own, and a compiler that can be watched and hindered."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

# Every script starts with this. The op has one variant and no gradient, so it builds quickly.
PRELUDE = """
import os, sys
import numpy as np
import opkiln
from opkiln import lang as kl

@opkiln.op(standard=[{"x": kl.float32}])
def twice(x: kl.Tensor):
    return kl.stop_gradient(x + x)

def use():
    assert twice(np.arange(5, dtype=np.float32)).tolist() == [0, 2, 4, 6, 8]
"""
TIMEOUT = 240


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Process:
    def __init__(self, command, environment, log):
        self._log = log
        with log.open("w") as output:  # not a pipe, which an orphan could hold open
            self.popen = subprocess.Popen(
                command, env=environment, cwd=log.parent, stdout=output, stderr=output, start_new_session=True
            )
        self.pid = self.popen.pid

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, status=0):
        assert self.popen.wait(TIMEOUT) == status, self.output
        return self.output


class Sandbox:
    """Scripts run with `environment`, in which None removes a variable. CC is a wrapper around gcc."""

    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.compiler = folder / "wrapped-cc"
        self.environment = {"OPKILN_CACHE_DIR": self.cache, "CC": self.compiler}
        self.launcher = []  # words before the interpreter's
        self._processes = []
        self._calls, self._hook = folder / "calls", folder / "hook"
        self._calls.touch()
        self.before_compiling("")
        calls, hook, gcc = (shlex.quote(str(each)) for each in (self._calls, self._hook, shutil.which("gcc")))
        self.compiler.write_text(f'#!/bin/sh\necho "$*" >> {calls}\n. {hook}\nexec {gcc} "$@"\n')
        self.compiler.chmod(0o755)

    def before_compiling(self, shell, matching="kernels0.c -o"):
        """Run `shell` in compiler calls that hold `matching`. The compiler's own file stays the same."""
        self._hook.write_text(f'case "$*" in *"{matching}"*) {shell} ;; esac\n')

    def compiles(self, matching="kernels0.c -o"):
        return sum(matching in line for line in self._calls.read_text().splitlines())

    def start(self, code="use()", before="", **environment):
        merged = {**os.environ, **self.environment, **environment}
        script = "\n".join(map(textwrap.dedent, (before, PRELUDE, code)))
        log = self.folder / f"output{len(self._processes)}"
        variables = {name: str(value) for name, value in merged.items() if value is not None}
        self._processes.append(Process([*self.launcher, sys.executable, "-c", script], variables, log))
        return self._processes[-1]

    def run(self, code="use()", before="", **environment):
        return self.start(code, before, **environment).finish()

    def error(self, code="use()", before="", **environment):
        """The uncaught opkiln error that the script ends with."""
        output = self.start(code, before, **environment).finish(1)
        assert "\nopkiln._errors." in output, output
        return output.rpartition("\nopkiln._errors.")[2].strip()

    def entry(self):
        [source] = self.cache.glob("entries/*/*/kernels0.c")
        return source.parent

    def close(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.popen.wait()
