"""Writes a command's results into the user's folder, without harm to those of an earlier run."""

import contextlib
import errno
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from opkiln._build.folders import unique_name
from opkiln._errors import BuildError

_PARTIAL = ".opkiln-partial"
_ABANDONED_AFTER = 600  # seconds; writing takes well under one


def _refusal(folder: Path, cause: str) -> BuildError:
    return BuildError(f"the folder {folder} cannot be written: {cause}. Make room there, or name another.")


def _missing(folder: Path) -> list[Path]:
    """The folders that have to be made for it, the outermost first."""
    return [each for each in (*reversed(folder.parents), folder) if not os.access(each, os.F_OK)]


def check(folder: Path) -> None:
    """For before a build, so that it is not wasted. Nothing is made."""
    nearest = missing[0].parent if (missing := _missing(folder)) else folder
    if not os.access(f"{nearest}/.", os.W_OK):
        raise _refusal(folder, f"{nearest} is not a folder that this user may write to")


def write(folder: Path, files: Mapping[str, bytes], executables: Collection[str] = ()) -> None:
    """All are written beside their places before any is renamed into one, which also spares a running program."""
    places = {folder / name: name for name in files}
    try:
        with contextlib.ExitStack() as undo:
            for parent in dict.fromkeys(place.parent for place in places):
                for each in _missing(parent):
                    each.mkdir(exist_ok=True)
                    undo.callback(_remove, each)
                _sweep(parent)
            partials = {place: place.with_name(f".{unique_name()}{_PARTIAL}") for place in places}
            for place, name in places.items():
                if place.is_dir():
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
                undo.callback(_remove, partials[place])
                partials[place].touch(0o777 if name in executables else 0o666)
                partials[place].write_bytes(files[name])
            for place, partial in partials.items():
                partial.replace(place)
            undo.pop_all()
    except OSError as error:
        raise _refusal(folder, str(error)) from None


def remove_others(folder: Path, kept: Collection[Path]) -> None:
    """For a folder that holds nothing but results: those that only an earlier run had."""
    for each in sorted(folder.rglob("*"), reverse=True):
        if each not in kept and each.suffix != _PARTIAL:
            _remove(each)


def _remove(path: Path) -> None:
    """A folder only if it is empty."""
    with contextlib.suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def _sweep(folder: Path) -> None:
    """What a command left that was killed as it wrote."""
    for partial in folder.glob(f".*{_PARTIAL}"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
