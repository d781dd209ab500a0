"""How much the cache holds."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from opkiln._build import cache
from opkiln._build.folders import readable_roots


class Usage(NamedTuple):
    folders: list[str]
    entries: int
    bytes: int

    def __str__(self) -> str:
        return f"{self.entries} entries, {self.bytes / 1e6:.1f} MB, in {' and '.join(self.folders)}"


def size_of(folder: Path) -> int:
    with contextlib.suppress(OSError):  # another process may be pruning
        return sum(file.stat().st_size for file in folder.iterdir())
    return 0


def measure() -> Usage:
    entries = list(cache.stored())
    size = sum(map(size_of, [*entries, *cache.stored(cache.PARTS)]))
    return Usage(list(map(str, readable_roots())), len(entries), size)
