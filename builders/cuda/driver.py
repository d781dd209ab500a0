"""What can be known of NVIDIA's driver without opening a device or initialising CUDA."""

import contextlib
import ctypes
import re
from functools import cache
from pathlib import Path

from .._installed import text_of

SYSTEM_ROOT = Path("/")


def gpu_count() -> int:
    if nodes := [node for node in SYSTEM_ROOT.glob("dev/nvidia*") if re.fullmatch(r"nvidia\d+", node.name)]:
        return len(nodes)
    # Jetson and WSL have no node for each GPU.
    signs = (["dev/nvhost-gpu"], ["dev/nvgpu"], ["dev/dxg", "usr/lib/wsl/**/libcuda.so.1*"])
    return int(any(all(any(SYSTEM_ROOT.glob(name)) for name in sign) for sign in signs))


@cache
def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA release that the driver knows. In a container that may be newer than the kernel module's."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value:
            return version.value // 1000, version.value % 1000 // 10
    return None


def description() -> str:
    parts = re.findall(r"\s([0-9]{1,9}\.[0-9.]{1,20})\s", text_of(SYSTEM_ROOT / "proc/driver/nvidia/version"))[:1]
    if version := cuda_version():
        parts.append("for CUDA {}.{}".format(*version))
    return ", ".join(parts) or "none"
