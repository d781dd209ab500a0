"""What is specific to the operating system. Linux is tested; other systems get neutral answers."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

_STATE, _FLAGS, _START_TIME = 0, 6, 19  # places in /proc/<pid>/stat, after the name
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_LONGEST_LABEL = 240
_PROC, _CGROUP_ROOT = Path("/proc"), Path("/sys/fs/cgroup")
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))

_memory_files: set[Path] = set()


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


def _status(process: int | str) -> list[str]:
    """The fields of /proc/<pid>/stat that follow the name; none if it cannot be read."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def may_be_forked() -> bool:
    """Whether this process is a copy of another, even if opkiln was imported only after the fork."""
    status = _status("self")
    return not status or bool(int(status[_FLAGS]) & _FORKED_WITHOUT_EXEC)


def _pid_space() -> str | None:
    """Processes with the same one mean the same by a process id: one boot of one machine, and one container."""
    with contextlib.suppress(OSError):
        if Path("/proc/self").readlink().name == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            return f"{boot[:8]}{Path('/proc/self/ns/pid').stat().st_ino:x}"
    return None


def own_process() -> str:
    """A name for this process that no later one will have."""
    space, status = _pid_space(), _status("self")
    return f"{space}-{os.getpid()}-{status[_START_TIME]}" if space and status else "unknown"


def is_alive(process: str) -> bool | None:
    """For a name from `own_process`. None if that cannot be seen from here."""
    space, _, rest = process.partition("-")
    pid, _, started = rest.partition("-")
    if space != _pid_space() or not pid.isdecimal():
        return None
    if status := _status(pid):
        return status[_STATE] != "Z" and status[_START_TIME] == started
    try:
        os.kill(int(pid), 0)  # /proc may hide other users' processes
    except ProcessLookupError:
        return False
    except (OSError, OverflowError):
        pass
    return None


@contextlib.contextmanager
def memory_file(label: str, data: bytes) -> Iterator[Path]:
    """A path, never given before, to a sealed file in memory. It stays open unless the block raises."""
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no files in memory")
    import fcntl

    descriptor = os.memfd_create(
        os.fsdecode(os.fsencode(label)[-_LONGEST_LABEL:]), os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    )
    try:
        # A debugger would take /proc/self for its own.
        path = Path(f"/proc/{Path('/proc/self').readlink()}/fd/{descriptor}")
        if path in _memory_files:
            raise OSError(f"{path} was closed by someone else")
        if os.write(descriptor, data) != len(data):
            raise OSError("there is no room for a file in memory")
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE)
        yield path
    except BaseException:
        os.close(descriptor)
        raise
    _memory_files.add(path)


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
