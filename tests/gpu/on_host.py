"""Calls a GPU backend's real libraries on host memory, in an interpreter of their own.

SYCL's CPU device can run them so. CUDA and HIP, with their GPUs hidden, get as far as the launch.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from opkiln import _registry, _selftest

TOOLCHAINS = Path(__file__).parents[2] / ".toolchains"
# One name for each library: linear_cross_entropy's kernels are cross_entropy's.
OPS = sorted({_registry.catalogue_op(name)._ops: name for name in reversed(_registry.names(_registry.OPS))}.values())


def on_host(builder_class, **overrides):
    members = {
        "device_type": "cpu",
        "on_device": staticmethod(lambda index: contextlib.nullcontext()),
        "stream": staticmethod(lambda index: 0),
        "core_count": staticmethod(lambda index: 3),
        "device_name": staticmethod(lambda index: "the host"),
        "before_loading": staticmethod(lambda: None),
        "_for_device": lambda self, device, adapter: self,
    }
    return type(f"Host{builder_class.__name__}", (builder_class,), members | overrides)


def selftest(op, backend, target, environment, **scope):
    """The selftest's report of the op, as JSON has it. `variants` picks some of the standard ones, by number."""
    hidden = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    command = [sys.executable, __file__, json.dumps([op, backend, target, scope])]
    variables = {name: str(value) for name, value in {**os.environ, **hidden, **environment}.items()}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def launch_errors(op, backend, target):
    """What a call says on a machine that has the library, but no compiler and no device."""
    no_compiler = {"PATH": "", "CUDA_HOME": "/nowhere", "ROCM_PATH": "/nowhere"}
    report = selftest(op, backend, target, no_compiler, cases=["width-7"], quick=True)
    return {failure["problem"] for each in report["ops"] for failure in each["failures"]}


def dynamic_section(library):
    """The libraries that it needs, and the symbols that it offers."""

    def lines(*command):
        return subprocess.run([*command, library], capture_output=True, text=True, check=True).stdout.splitlines()

    needed = {line.split()[1].split(".so")[0] for line in lines("objdump", "-p") if "NEEDED" in line}
    return needed, {line.split()[-1] for line in lines("nm", "-D", "--defined-only")}


if __name__ == "__main__":
    name, backend, target, scope = json.loads(sys.argv[1])
    if variants := scope.pop("variants", None):
        for op in _registry.catalogue_op(name)._ops:
            standard = op._definition.standard_variants
            op._definition.standard_variants = tuple(standard[number % len(standard)] for number in variants)
    load = _registry.load
    builder = on_host(load(_registry.BACKENDS, backend))
    _registry.load = lambda *point: builder if point == (_registry.BACKENDS, backend) else load(*point)
    print(_selftest.run([name], backend, target, **scope).to_json())
