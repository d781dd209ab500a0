"""Removes things from the cache, while other processes may be using it."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

from opkiln._build import cache, folders, locking

_OURS = re.compile(r"[0-9a-f]{16}")


def _ours(folder: Path) -> list[Path]:
    """Our names begin with a key. OPKILN_CACHE_DIR may name a folder that holds other things too."""
    return [each for each in folders.children(folder) if _OURS.match(each.name)]


def _sweep(section: Path, is_unwanted: Callable[[Path], bool]) -> int:
    removed = 0
    for key_folder in _ours(section):
        for folder in filter(is_unwanted, _ours(key_folder)):
            folders.discard(folder)
            removed += 1
        with contextlib.suppress(OSError):
            key_folder.rmdir()
    return removed


def _remove(is_unused: Callable[[Path], bool], entry_is_unwanted: Callable[[Path], bool]) -> int:
    root = folders.writable_root()
    removed = _sweep(root / "entries", entry_is_unwanted)
    _sweep(root / cache.PARTS, is_unused)
    leftovers = [each for section in ("failed", "compilers", "verdicts") for each in _ours(root / section)]
    leftovers += filter(folders.is_abandoned, _ours(root / "building"))
    if (root / "zig" / "o").exists() and is_unused(root / "zig" / "o"):
        leftovers.append(root / "zig")
    for each in leftovers:
        folders.discard(each)
    for key in {each.stem for each in _ours(root / "locks")}:
        locking.remove_if_free(root / "locks", key)
    return removed


def prune(unused_seconds: float) -> int:
    """Remove damaged and unused entries, and what failed or killed builds left. Counts those entries."""
    now = time.time()

    def is_unused(folder: Path) -> bool:
        return unused_seconds <= 0 or now - cache.last_used(folder) > unused_seconds

    return _remove(is_unused, lambda each: not cache.why_foreign(each) and (is_unused(each) or not cache.read(each)))


def clear() -> int:
    """Remove all but the builds that are running, even another version's entries."""
    return _remove(lambda _: True, lambda _: True)
