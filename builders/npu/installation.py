"""The versions of the driver, CANN and torch_npu, and what is visibly wrong between them. It imports none of them."""

import os
import re
from pathlib import Path

from opkiln.backend import setting

from .._installed import distribution_version
from . import cann

DRIVER_VERSION_FILE = "/usr/local/Ascend/driver/version.info"
# From torch_npu's table of releases: the oldest CANN that each series, or any later one, came out for.
_OLDEST_CANN = {(2, 9): (8, 5), (2, 7): (8, 3), (2, 6): (8, 2), (2, 5): (8, 1), (2, 2): (8, 0)}


def _series(version: str | None) -> tuple[int, int] | None:
    found = re.match(r"(\d+)\.(\d+)", version or "")
    return (int(found[1]), int(found[2])) if found else None


def _mismatches(toolkit: str | None, torch_npu: str) -> list[str]:
    found: list[str] = []
    series, torch = _series(torch_npu), distribution_version("torch")
    if series is None:
        return found
    if _series(torch) != series:
        found.append(
            f"torch_npu {torch_npu} needs torch {series[0]}.{series[1]}, but torch is {torch or 'not installed'}. "
            "Install both from one series."
        )
    if "rc" in torch_npu:  # a preview can come out for the CANN before
        series = (series[0], series[1] - 1)
    oldest = next((needed for first, needed in _OLDEST_CANN.items() if series >= first), None)
    if oldest and (installed := _series(toolkit)) and installed < oldest:
        found.append(
            f"torch_npu {torch_npu} came out for CANN {oldest[0]}.{oldest[1]} or later, but CANN is {toolkit}. "
            "Upgrade CANN, or install the torch_npu that its release notes name."
        )
    return found


def _libraries_are_on_the_path() -> bool:
    folders = (setting("LD_LIBRARY_PATH") or "").split(os.pathsep)
    return any(os.access(Path(folder, "libhccl.so"), os.R_OK) for folder in folders if folder)


def versions() -> dict[str, str]:
    root, torch_npu = cann.root(), distribution_version("torch_npu")
    toolkit = cann.version(root) if root else None
    lines = {
        "driver": cann.version_in(Path(DRIVER_VERSION_FILE)) or "not found",
        "CANN": toolkit or "not found",
        "torch_npu": torch_npu or "not installed",
    }
    if torch_npu and (mismatches := _mismatches(toolkit, torch_npu)):
        lines["mismatch"] = " ".join(mismatches)
    if torch_npu and not _libraries_are_on_the_path():
        lines["warning"] = (
            "CANN's libraries are not on LD_LIBRARY_PATH, and without them torch_npu breaks `import torch`. "
            "Run `source set_env.sh` in CANN's folder, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to use torch alone."
        )
    return lines
