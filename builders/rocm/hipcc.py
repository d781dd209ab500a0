"""Chooses a hipcc, and makes its commands."""

import re
from collections.abc import Iterator
from pathlib import Path

from opkiln._build.trials import Unusable
from opkiln.backend import Toolchain, program_output

from .._gpu_compilers import Found, Places, dotted, followed, numbers, suitable, users_flags
from .._gpus import torch_built_with
from .._installed import is_file

PLACES = Places(
    "hipcc",
    variables=["ROCM_PATH", "ROCM_HOME"],
    under_variable=["bin", "hip/bin"],
    in_packages=["_rocm_sdk_devel/bin", "_rocm_sdk_core/bin"],
    in_system=["opt/rocm/bin", "opt/rocm-*/bin", "usr/bin"],
)
_PLATFORM = {"HIP_PLATFORM": "amd"}  # or, on a machine that has nvcc, hipcc may hand its work to that
_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing")


def _toolchain(found: Found, banner: str, version: tuple[int, ...], target: str, why: str) -> Toolchain:
    hipcc = followed(found.path)
    # Every command names the targets, or hipcc would ask the machine for its own.
    offload = [f"--offload-arch={entry}" for entry in target.split(",")]
    clang = re.search(r"clang version ([0-9]\S*)", banner)
    folder = re.search(r"InstalledDir: ([^\r\n]+)", banner)
    behind = [Path(folder[1], name) for name in ("clang", f"clang-{numbers(clang[1])[0]}")] if folder and clang else []
    runtimes = [file for name in ("lib", "lib64") for file in hipcc.parent.parent.glob(f"{name}/libamdhip64.so*")]
    return Toolchain(
        f"hipcc {dotted(version)}" + (f" with clang {clang[1]}" if clang else ""),
        [str(hipcc), *_FLAGS, *offload],
        [str(hipcc), "-shared", *offload, "-Wl,--as-needed"],
        [f"-Wl,-rpath,{file.parent}" for file in runtimes[:1]],
        _PLATFORM | users_flags("HIPCC_COMPILE_FLAGS_APPEND"),
        [str(file) for file in behind if is_file(file)][:1],
        why=why,
    )


def toolchains(target: str) -> Iterator[Toolchain | str]:
    built = torch_built_with("hip")
    needed = numbers(built or "")[:2]

    def inspect(found: Found) -> tuple[Found, str, tuple[int, ...]]:
        banner = program_output([str(followed(found.path)), "--version", "--offload-arch=gfx90a"], _PLATFORM) or ""
        release = re.search(r"HIP version: ([0-9]+\.[0-9]+)", banner)
        if not release:
            raise Unusable("does not answer as hipcc")
        if needed and numbers(release[1])[0] != needed[0]:
            # The library would load a second runtime, to which torch's streams and memory mean nothing.
            raise Unusable(f"is for HIP {release[1]}, but torch runs on HIP {dotted(needed)}")
        return found, banner, numbers(release[1])

    copies = yield from suitable(PLACES, inspect)
    for found, banner, version in sorted(copies, key=lambda copy: (copy[2] != needed, copy[2] > needed > ())):
        match = "the release" if version == needed else "of the major version"
        why = f"it {found.origin}" + (f"; it is {match} that torch was built with, {built}" if built else "")
        yield _toolchain(found, banner, version, target, why)
