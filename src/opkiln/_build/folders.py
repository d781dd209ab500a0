"""Where the cache lives, and the private folders that builds run in."""

import contextlib
import os
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from opkiln import _settings
from opkiln._errors import CannotBuildError, SettingError


def configured_root() -> Path | None:
    if explicit := _settings.cache_dir():
        if explicit.is_file():
            raise SettingError(f"OPKILN_CACHE_DIR={explicit} is a file. Name a folder, or unset it.")
        return explicit
    home = _settings.user_cache_home()
    return home and home / "opkiln"


def _can_hold_libraries(root: Path) -> bool:
    existing = next(folder for folder in (root, *root.parents) if os.access(folder, os.F_OK))
    runnable = not os.statvfs(existing).f_flag & os.ST_NOEXEC
    return runnable and existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


@cache
def _private_root(instead_of: Path | None) -> Path:
    import tempfile

    root = Path(tempfile.gettempdir()) / f"opkiln-{os.getuid()}"
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        root = Path(tempfile.mkdtemp(prefix="opkiln-"))  # someone else could have planted files there
    problem = f"{instead_of} cannot be written or run from" if instead_of else "there is no home folder"
    _settings.announce(f"{problem}, so new kernels go to {root}. Set OPKILN_CACHE_DIR to choose a place.")
    return root


def writable_root() -> Path:
    root = configured_root()
    if root and _can_hold_libraries(root):
        return root
    try:
        return _private_root(root)
    except OSError:
        raise CannotBuildError("there is no folder to build in. Set OPKILN_CACHE_DIR to a writable one.") from None


def readable_roots() -> Iterator[Path]:
    """The configured cache, which serves even when it is read-only, and then its stand-in if any."""
    root = configured_root()
    if root:
        yield root
    with contextlib.suppress(CannotBuildError):
        if (writable := writable_root()) != root:
            yield writable


def unique_name() -> str:
    return os.urandom(8).hex()


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """A new folder on the cache's file system, so that it can be published by renaming it."""
    import shutil

    folder = writable_root() / "building" / unique_name()
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def discard(folder: Path) -> None:
    """Remove a folder at once, as others see it."""
    with private_folder() as trash, contextlib.suppress(FileNotFoundError):
        folder.rename(trash / "discarded")
