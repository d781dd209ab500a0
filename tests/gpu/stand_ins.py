"""A made-up machine, whose compilers are shell scripts. They show what is chosen and asked for, and compile nothing."""

import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from opkiln.builders import _gpu_compilers
from opkiln.builders.cuda import driver as cuda_driver
from opkiln.builders.rocm import driver as rocm_driver
from opkiln.builders.xpu import driver as xpu_driver

_WRITE_OUTPUT = 'while [ $# -gt 1 ]; do [ "$1" = -o ] && echo made > "$2"; shift; done; exit 0'
_ARCHITECTURES = {
    11: "50 60 70 75 80 86 87 89 90",
    12: "50 60 70 75 80 86 87 89 90 100 101 120",
    13: "75 80 86 87 88 89 90 100 103 110 120 121",
}


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch
        self.bin, self.packages = root / "bin", root / "site-packages"
        self.bin.mkdir()
        self._calls = self.file("calls")
        for module in (_gpu_compilers, cuda_driver, rocm_driver, xpu_driver):
            monkeypatch.setattr(module, "SYSTEM_ROOT", root)
        monkeypatch.setattr(_gpu_compilers, "sys", SimpleNamespace(prefix=str(root / "venv"), path=[self.packages]))
        monkeypatch.setenv("PATH", str(self.bin))
        monkeypatch.setenv("OPKILN_CACHE_DIR", str(root / "cache"))
        self.driver(None)
        self.torch_is_for()

    def set(self, **variables):
        for name, value in variables.items():
            self.patch.setenv(name, str(value))

    def driver(self, version):
        self.patch.setattr(cuda_driver, "cuda_version", lambda: version)

    def torch_is_for(self, **versions):
        for kind in ("cuda", "hip", "xpu"):
            self.patch.setattr(torch.version, kind, versions.get(kind), raising=False)

    def file(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def script(self, name, body):
        log = f'echo "$0 $* HIP_PLATFORM=$HIP_PLATFORM" >> {shlex.quote(str(self._calls))}'
        path = self.file(name, f"#!/bin/sh\n{log}\n{body}\n")
        path.chmod(0o755)
        return path

    def compiler(self, name, answers, failure=None):
        """It prints the answer to the first word in `answers` that it is given, and otherwise writes its output."""
        cases = "".join(f'*" {word} "*) echo {shlex.quote(text)}; exit ;;\n' for word, text in answers.items())
        rest = f"echo {shlex.quote(failure)} >&2; exit 1" if failure else _WRITE_OUTPUT
        return self.script(name, f'case " $* " in\n{cases}esac\n{rest}')

    def host(self, name="bin/g++", major=12, failure=None):
        macro = "__clang_major__" if "clang" in Path(name).name else "__GNUC__"
        return self.compiler(name, {"-dM": f"#define {macro} {major}"}, failure)

    def toolkit(self, name, release, runtime="lib64/libcudart_static.a", newest_gcc=14, failure=None):
        self.file(f"{name}/{runtime}")
        self.file(
            f"{name}/include/crt/host_config.h",
            f"gcc versions later than {newest_gcc} fail\nclang version must be less than 19\n",
        )
        answers = {
            "--version": f"Cuda compilation tools, release {release}, V{release}.1",
            "--list-gpu-code": "\n".join(f"sm_{each}" for each in _ARCHITECTURES[max(11, int(release[:2]))].split()),
            "--dryrun": f"#$ _HERE_={self.root / name}/bin",
        }
        return self.compiler(f"{name}/bin/nvcc", answers, failure)

    def calls(self, holding):
        return [line for line in self._calls.read_text().splitlines() if holding in line]


def fake_torch_package(folder, **versions):
    """The environment of an interpreter whose torch can be read about, but fails if it is imported."""
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text("raise ImportError('torch was imported')")
    lines = [f"{kind}: Optional[str] = {versions.get(kind)!r}" for kind in ("cuda", "hip", "xpu")]
    (folder / "torch/version.py").write_text("\n".join(["__all__ = ['cuda', 'hip', 'xpu']", *lines]))
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
