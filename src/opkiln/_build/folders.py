"""Where the cache lives, whether it can be trusted, and the private folders that builds run in."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from opkiln import _machine, _settings
from opkiln._build import exposure
from opkiln._errors import CannotBuildError, SettingError

_SECTIONS = ("entries", "parts", "compilers", "verdicts", "failed", "locks", "building")
_OTHER_TEMPORARY_FOLDERS = ("/var/tmp", "/dev/shm")
_ABANDONED_AFTER = 3600  # seconds without a new file, for a build whose process cannot be seen from here
_REMOVAL_PASSES = 8  # a killed build's compilers live on, and each may add its file behind a pass

_exposed: dict[Path, str] = {}  # the roots that this process has given up, and why


def _configured_root() -> Path | None:
    if named := _settings.cache_dir():
        if os.path.isfile(named):  # noqa: PTH113 - pathlib raises where it may not look
            raise SettingError(f"OPKILN_CACHE_DIR={named} is a file. Name a folder, or unset it.")
        return named
    home = _settings.user_cache_home()
    return home and home / "opkiln"


def _is_named(root: Path) -> bool:
    """Naming a cache is the way to share one."""
    return root == _settings.cache_dir()


def _exposure(root: Path) -> str | None:
    problems = (exposure.below(root, [section]) for section in _SECTIONS)
    return _exposed.get(root) or exposure.of(root) or next(filter(None, problems), None)


def _nearest(root: Path) -> Path:
    return root if os.access(root, os.F_OK) or root == root.parent else _nearest(root.parent)


def forbids_programs(root: Path) -> bool:
    return bool(os.statvfs(_nearest(root)).f_flag & os.ST_NOEXEC)


def _obstacle(root: Path) -> str:
    """Why new libraries cannot go there; empty if they can."""
    if not _is_named(root) and (problem := _exposure(root)):
        return f"the cache {root} is not used, as {problem}"
    for folder in (root, *(root / section for section in _SECTIONS)):
        if not os.access(f"{_nearest(folder)}/.", os.W_OK):
            return f"{folder} cannot be written"
    return f"{root} is mounted noexec" if forbids_programs(root) else ""


def _own_folder_in(parent: Path) -> Path:
    import tempfile

    root = parent / f"opkiln-{os.geteuid()}"
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    status = root.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not _obstacle(root):
        return root
    if problem := exposure.of(root := Path(tempfile.mkdtemp(prefix="opkiln-", dir=parent))):
        root.rmdir()  # a file server may give new folders an owner or a mode of its own
        raise PermissionError(problem)
    return root


@cache
def _stand_in(obstacle: str) -> Path:
    import tempfile

    parents = list(map(Path, _OTHER_TEMPORARY_FOLDERS))
    with contextlib.suppress(OSError):
        parents.insert(0, Path(tempfile.gettempdir()))
    for parent in sorted(parents, key=forbids_programs):
        if not exposure.of(parent / "a-new-folder"):
            with contextlib.suppress(OSError):
                root = _own_folder_in(parent)
                _settings.announce(f"{obstacle}, so new kernels go to {root}. Set OPKILN_CACHE_DIR to choose a place.")
                return root
    raise CannotBuildError(f"{obstacle}, and there is no other folder to build in. Set OPKILN_CACHE_DIR to one.")


def writable_root() -> Path:
    root = _configured_root()
    obstacle = _obstacle(root) if root else "there is no home folder"
    if root and not obstacle:
        return root
    if _exposure(_stand_in(obstacle)):
        _stand_in.cache_clear()
    return _stand_in(obstacle)


def space_advice() -> str:
    return f"Check the space and permissions of {writable_root()}, or set OPKILN_CACHE_DIR."


def readable_roots() -> Iterator[Path]:
    """The configured cache, which serves even when it is read-only, and then its stand-in if any."""
    root = _configured_root()
    if root and (_is_named(root) or not _exposure(root)):
        yield root
    with contextlib.suppress(CannotBuildError):
        if (writable := writable_root()) != root:
            yield writable


def may_read(root: Path, *names: str) -> bool:
    """Whether a file in a readable root can be trusted. If not, this process gives up the whole root."""
    if not _is_named(root) and (problem := exposure.below(root, names)):
        _exposed.setdefault(root, problem)
        return False
    return True


def made(*names: str) -> Path:
    """That folder of the writable root, made if need be. Only in a named cache may the umask let others write."""
    root = writable_root()
    mode = 0o777 if _is_named(root) else 0o755
    folder = root.joinpath(*names)
    for each in (*reversed(folder.parents), folder, *(root / section for section in _SECTIONS)):
        if not os.access(each, os.F_OK):
            with contextlib.suppress(FileExistsError):
                each.mkdir(mode)
    # Under /tmp, another user may have been quicker.
    return folder if _is_named(root) or not _exposure(root) else made(*names)


def close_to_others(folder: Path) -> None:
    """Before a private folder's files are published: compilers go by the umask."""
    if not _is_named(writable_root()):
        for file in folder.iterdir():
            if not stat.S_ISLNK(mode := file.lstat().st_mode) and mode & 0o022:
                file.chmod(mode & 0o755)


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]  # noqa: PTH208
    except OSError:
        return []


def unique_name() -> str:
    return os.urandom(8).hex()


def _private_name() -> str:
    return f"{unique_name()}-{_machine.own_process()}"


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """A new folder on the cache's file system, so that it can be published by renaming it."""
    folder = made("building", _private_name())
    try:
        yield folder
    finally:
        _remove(folder)


def is_abandoned(private: Path) -> bool:
    """A private folder is named after its process."""
    alive = _machine.is_alive(private.name.partition("-")[2])
    try:
        return time.time() - private.lstat().st_mtime > _ABANDONED_AFTER if alive is None else not alive
    except OSError:
        return False


def _remove(path: Path) -> None:
    import shutil

    try:
        path.unlink()
    except OSError:
        for _ in range(_REMOVAL_PASSES):
            shutil.rmtree(path, ignore_errors=True)
            if not os.access(path, os.F_OK):
                return


def discard(path: Path) -> None:
    """Remove a file or folder: at once, as others see it, unless the disk is too full for a rename."""
    try:
        path = path.rename(made("building") / _private_name())
    except FileNotFoundError:
        return
    except OSError:
        pass
    _remove(path)
