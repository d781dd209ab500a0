"""Chooses an icpx, and makes its commands."""

import re
import sys
from collections.abc import Iterator

from opkiln._build.trials import Unusable
from opkiln.backend import CannotBuildError, Toolchain, program_output

from .._gpu_compilers import Found, Places, dotted, followed, numbers, suitable
from .._gpus import torch_built_with

PLACES = Places(
    "icpx",
    variables=["ONEAPI_ROOT"],
    under_variable=["compiler/latest/bin", "compiler/[0-9]*/bin", "bin"],
    in_packages=[],
    in_system=["opt/intel/oneapi/compiler/latest/bin", "opt/intel/oneapi/compiler/[0-9]*/bin"],
)
_OLDEST = (2024, 0)
# icpx's default is fast maths.
_SHARED_FLAGS = ("-fsycl", "-O2", "-fPIC", "-fp-model=precise", "-ffp-contract=off")
_FLAGS = ("-std=c++17", "-fvisibility=hidden", "-fno-strict-aliasing")


def _torchs_release() -> tuple[int, ...]:
    """torch writes 2025.3.2 as 20250302."""
    found = re.match(r"(\d{4})\.?(\d\d?)", torch_built_with("xpu") or "")
    return (int(found[1]), int(found[2])) if found else ()


def _toolchains(found: Found, version: tuple[int, ...], why: str) -> Iterator[Toolchain]:
    icpx = followed(found.path)
    # The old kind of search path also serves the runtime's own libraries, so no setvars.sh is needed.
    search = f"-Wl,--disable-new-dtags,-rpath,{icpx.parent.parent / 'lib'}"
    plain = Toolchain(
        f"icpx {dotted(version)}",
        [str(icpx), *_SHARED_FLAGS, *_FLAGS],
        # The driver then compiles only the kernels that are used, and not every dtype's.
        [str(icpx), *_SHARED_FLAGS, "-fsycl-device-code-split=per_kernel", "-shared"],
        [search],
        programs=[str(file) for file in icpx.parent.glob("compiler/clang")],
        why=why,
    )
    yield plain
    # On a machine with no g++, conda's own will do. Only an activated environment says so by itself.
    for settings in icpx.parent.glob("*-conda-linux-gnu-icpx.cfg"):
        yield plain._replace(name=f"{plain.name} with conda's gcc", environment={"ICPXCFG": str(settings)})


def _with_version(found: Found) -> tuple[Found, tuple[int, ...]]:
    banner = program_output([str(followed(found.path)), "--version"]) or ""
    release = re.search(r"DPC\+\+/C\+\+ Compiler (\d+\.\d+\.\d+)", banner)
    if not release:
        raise Unusable("does not answer as icpx")
    version, needed = numbers(release[1]), _torchs_release()
    if version < _OLDEST:
        raise Unusable(f"is icpx {dotted(version)}, and {dotted(_OLDEST)} or later is needed")
    if needed and (version[0] != needed[0] or version[:2] > needed):
        # The library runs on torch's SYCL runtime, which serves its own year's compilers up to itself.
        raise Unusable(f"is icpx {dotted(version)}, but torch runs on the SYCL runtime of {dotted(needed)}")
    return found, version


def toolchains() -> Iterator[Toolchain | str]:
    needed = _torchs_release()
    if not needed and getattr(getattr(sys.modules.get("torch"), "_C", None), "_has_xpu", False):
        # A queue from another year's runtime would crash the process.
        raise CannotBuildError("this torch does not say which SYCL runtime it uses. XPU needs torch 2.6 or later.")
    copies = yield from suitable(PLACES, _with_version)
    for found, version in sorted(copies, key=lambda copy: copy[1][:2] != needed):
        fit = f"; it suits torch's SYCL runtime, {dotted(needed)}" if needed else ""
        yield from _toolchains(found, version, f"it {found.origin}{fit}")
