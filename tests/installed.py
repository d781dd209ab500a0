"""New environments outside the checkout, which install offline what ci/test-wheels has built."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DIST = ROOT / "dist"
NO_COMPILER = {"PATH": "/nonexistent"}
PREBUILT_ONLY = {**NO_COMPILER, "OPKILN_JIT": "0", "HOME": "/dev/null", "OPKILN_CACHE_DIR": "/dev/null/cache"}
SWIGLU = """
import numpy as np, opkiln
from opkiln.ops import swiglu
x = np.linspace(-3, 3, 50, dtype=np.float32)
assert np.allclose(swiglu(x, x), x * x / (1 + np.exp(-x)), atol=1e-6)
print(swiglu.explain(x, x))
"""


def built(pattern):
    [file] = DIST.glob(pattern)
    return file


def cpu_wheel():
    return built("opkiln_prebuilt_cpu-*.whl")


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        [self.site] = folder.glob("venv/lib/python*/site-packages")

    def run(self, *command, status=0, **variables):
        settings = {**os.environ, "OPKILN_CACHE_DIR": str(self.folder / "cache"), **variables}
        done = subprocess.run(command, cwd=self.folder, env=settings, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def pip(self, action, *arguments, **variables):
        offline = ["--no-index", "--no-cache-dir", "-f", os.environ["WHEELHOUSE"], "-f", DIST]
        quick = ["--no-compile"] * (action == "install")
        return self.run(
            sys.executable, "-m", "pip", "--python", self.python, action, *offline, *quick, *arguments, **variables
        )

    def wheel(self, *arguments, out="out", **variables):
        said = self.run(self.python.with_name("opkiln"), "wheel", *arguments, "--out", out, **variables)
        return self.folder / said.splitlines()[0]


def audited_glibc(wheel):
    said = subprocess.run([sys.executable, "-m", "auditwheel", "show", wheel], capture_output=True, text=True)
    found = re.search(
        r'consistent with the following platform tag: "(manylinux_2_(\d+)_\w+)"', " ".join(said.stdout.split())
    )
    assert found, said
    claimed = re.search(r"-manylinux_2_(\d+)_(\w+)\.whl", wheel.name)
    assert int(found[2]) <= int(claimed[1]) and found[1].endswith(claimed[2])
    return int(claimed[1])
