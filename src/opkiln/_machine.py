"""What is specific to the operating system. Linux is tested; other systems get neutral answers."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/<pid>/stat
_PROC, _CGROUP_ROOT = Path("/proc"), Path("/sys/fs/cgroup")
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def _field(path: Path, name: str) -> int | None:
    """From a file that has a name and a number on each line."""
    lines = (line.split() for line in _read(path).splitlines())
    return next((int(words[1]) for words in lines if words[1:] and words[0] == name and words[1].isdecimal()), None)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups and all above them, in both versions of cgroups. A limit may be on any."""
    groups = {"": "/", controller: "/"}  # in a container, its own group is often mounted as the root
    for line in _read(_PROC / "self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        groups |= {name: group for name in controllers.split(",") if name in groups}
    for mount, group in groups.items():
        relative = Path(group.lstrip("/"))
        yield from (_CGROUP_ROOT / mount / each for each in (relative, *relative.parents))


def _cgroup_cores() -> Iterator[int]:
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(ValueError):
                quota, period = map(int, " ".join(_read(group / name) for name in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cgroup_cores()])


def free_memory() -> float:
    """The bytes that new processes can use before the machine, or a cgroup, runs out."""
    kilobytes = _field(_PROC / "meminfo", "MemAvailable:")
    rooms = [math.inf if kilobytes is None else kilobytes * 1024]
    for group in _cgroups("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with contextlib.suppress(ValueError):
                room = int(_read(group / limit)) - int(_read(group / usage))
                # Usage counts cached files, which the kernel drops before it kills anything.
                cached = (_field(group / "memory.stat", f"{prefix}{kind}_file") for kind in ("active", "inactive"))
                rooms.append(room + sum(filter(None, cached)))
    return min(rooms)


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
