"""Keeps processes from building the same thing at once. It only saves work: nothing relies on it.

The holder keeps rewriting a note beside the lock. A waiter who sees that note stand still goes ahead
without the lock, so a stopped holder, or a forked child that inherited the lock, cannot hang anyone.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from opkiln import _settings
from opkiln._build import folders
from opkiln._build.repeating import repeating

_OWN_THREAD = "another thread"
_POLL = 0.02
_HEARTBEAT = 0.5
_ANNOUNCE_AFTER = 1.0
_GIVE_UP_AFTER_SILENCE = 5.0
_GIVE_UP_AFTER = 120.0  # the holder lives, but its compiler may hang
_GIVE_UP_ON_LONG_AFTER = 3600.0  # hand-written sources can rightly take many minutes


@contextlib.contextmanager
def exclusive(key: str, title: str, is_done: Callable[[], object], is_long: bool = False) -> Iterator[None]:
    """Enter once the lock is held, or the work `is_done`, or waiting is pointless."""
    try:
        folder = folders.made("locks")
        lock, note = filelock.FileLock(folder / f"{key}.lock"), folder / f"{key}.holder"
        held = _wait(lock, note, title, is_done, is_long)
    except (OSError, NotImplementedError):  # a file system without working locks
        held = False
    if not held:
        yield
        return
    try:
        _beat(note)
        with repeating(lambda: _beat(note), _HEARTBEAT):
            yield
    finally:
        _release(lock, note)


def remove_if_free(folder: Path, key: str) -> None:
    """Remove what a killed holder left."""
    lock = filelock.FileLock(folder / f"{key}.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        return
    except (OSError, NotImplementedError):  # then nobody can hold it
        pass
    _release(lock, folder / f"{key}.holder")


def _release(lock: filelock.BaseFileLock, note: Path) -> None:
    """Whoever opened the file just now may hold it beside the next holder, and at worst builds the same again."""
    for file in (note, Path(lock.lock_file)):
        with contextlib.suppress(OSError):
            file.unlink()
    with contextlib.suppress(OSError):
        lock.release()


def _this_process() -> str:
    return f"process {os.getpid()} on {os.uname().nodename}"


def _beat(note: Path) -> None:
    with contextlib.suppress(OSError):
        note.write_text(f"{_this_process()}\n{time.time()}")


def _wait(lock: filelock.BaseFileLock, note: Path, title: str, is_done: Callable[[], object], is_long: bool) -> bool:
    started = changed = time.monotonic()
    seen, announced = "", False
    patience = _GIVE_UP_ON_LONG_AFTER if is_long else _GIVE_UP_AFTER
    while True:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0)
            return True
        if is_done():
            return False
        now = time.monotonic()
        with contextlib.suppress(OSError, ValueError):
            if (text := note.read_text()) and text != seen:
                seen, changed = text, now
        holder = seen.partition("\n")[0] or "another process"
        if holder == _this_process():  # which tells of its own builds
            holder = _OWN_THREAD
        if now - changed > _GIVE_UP_AFTER_SILENCE or now - started > patience:
            _settings.announce(f"{holder} seems stuck on {title}; going ahead without it.")
            return False
        if now - started > _ANNOUNCE_AFTER and not announced and holder != _OWN_THREAD:
            _settings.announce(f"waiting for {holder}, which is building {title}.")
            announced = True
        time.sleep(_HEARTBEAT if is_long and announced else _POLL)
