"""What an extension needs from the torch and the Python that it is built for."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from opkiln._build.interpreter import sysconfig
from opkiln._errors import CannotBuildError

_LIBRARY_SUFFIXES = {"cuda": "cuda", "rocm": "hip", "xpu": "xpu"}
_NO_HALF = ("HALF_OPERATORS", "HALF_CONVERSIONS")  # they would compete with those of torch's own types
_DEVICE_FLAGS = {
    "cuda": (
        *(f"-D__CUDA_NO_{name}__" for name in (*_NO_HALF, "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")),
        "--expt-relaxed-constexpr",
    ),
    "rocm": ("-DWITH_HIP", "-DCUDA_HAS_FP16=1", *(f"-D__HIP_NO_{name}__=1" for name in _NO_HALF)),
}
_BACKEND_FLAGS = {"rocm": ("-DUSE_ROCM=1", "-DHIPBLAS_V2")}


class TorchBuild(NamedTuple):
    folder: Path
    description: str  # a library serves only where this is the same
    standard: str
    abi_flags: tuple[str, ...]

    @property
    def include_dirs(self) -> dict[str, Path]:
        include = self.folder / "include"
        return {"torch": include, "torch-api": include / "torch/csrc/api/include", "python": python_include_dir()}

    def compile_flags(self, backend: str, for_device: bool) -> list[str]:
        device = _DEVICE_FLAGS.get(backend, ()) if for_device else ()
        return [*self.abi_flags, *_BACKEND_FLAGS.get(backend, ()), *device]

    def link_flags(self, backend: str, kind: str) -> list[str]:
        lib = self.folder / "lib"
        device = [f"{name}_{_LIBRARY_SUFFIXES.get(backend)}" for name in ("c10", "torch")]
        names = ["c10", "torch_cpu", "torch", *(name for name in device if (lib / f"lib{name}.so").exists())]
        # A library is loaded after torch's own, so it needs no path to them, and can move.
        last = f"-Wl,-rpath,{lib}" if kind == "program" else "-ltorch_python"
        return [f"-L{lib}", *(f"-l{name}" for name in names), last]


def python_include_dir() -> Path:
    places = [Path(sysconfig.get_path("include", "posix_prefix")), Path(sysconfig.get_path("include"))]
    return next((each for each in places if (each / "Python.h").is_file()), places[0]).resolve()


def check_python_headers(name: str) -> None:
    if not (python_include_dir() / "Python.h").is_file():
        raise CannotBuildError(
            f"{name} is a Python module, and Python.h is not in {python_include_dir()}. Install this Python's "
            f"headers (on Debian, `apt install python{sysconfig.get_python_version()}-dev`). "
            'A library of extern "C" functions or of TORCH_LIBRARY operators needs none.'
        )


@cache
def installed() -> TorchBuild:
    try:
        import torch
    except ImportError as error:
        raise CannotBuildError(f"these sources use torch, which cannot be imported: {error}. Install it.") from None
    folder = Path(torch.__file__).parent.resolve()
    new_abi = int(torch.compiled_with_cxx11_abi())
    abi_flags = [f"-D_GLIBCXX_USE_CXX11_ABI={new_abi}"]
    for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"):  # older releases of pybind11 share types only if these agree
        if value := getattr(torch._C, f"_PYBIND11_{name}", None):
            abi_flags.append(f'-DPYBIND11_{name}="{value}"')
    try:
        standards = re.findall(r"-std=(c\+\+\d\d)", (folder / "utils/cpp_extension.py").read_text(encoding="utf-8"))
    except OSError:
        standards = []
    details = [torch.version.git_version[:12], torch.version.cuda, torch.version.hip, "" if new_abi else "old ABI"]
    python = sysconfig.get_config_var("SOABI")
    description = f"torch {torch.__version__} [{' '.join(filter(None, details))}], {python}"
    return TorchBuild(folder, description, max(standards, default="c++17"), tuple(abi_flags))
