"""What is specific to the operating system. Linux is tested; other systems get neutral answers."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/<pid>/stat


def _cgroup_cores() -> float:
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, _cgroup_cores()))


def may_be_forked() -> bool:
    """Whether this process is a copy of another, even if opkiln was imported only after the fork."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return True


def loaded_symbol(library: Path, name: str) -> int | None:
    """The address of a function in a library that is loaded already, or in one that it links to."""
    try:
        return ctypes.cast(getattr(ctypes.CDLL(str(library), os.RTLD_NOLOAD), name), ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def prefer_huge_pages(address: int, size: int) -> None:
    """Filling fresh memory is mostly page faults, and a huge page needs one where small ones need 512."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = address - address % mmap.PAGESIZE
        _madvise()(start, address + size - start, mmap.MADV_HUGEPAGE)
