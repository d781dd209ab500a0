"""`opkiln cache`."""

import contextlib
import time
from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from opkiln._build import cache, folders, pruning

_DAY = 24 * 3600


def _size(folder: Path) -> int:
    with contextlib.suppress(OSError):  # another process may be pruning
        return sum(file.stat().st_size for file in folder.iterdir())
    return 0


def summary() -> str:
    sizes = [_size(folder) for folder in cache.entry_folders()]
    total = sum(sizes) + sum(map(_size, cache.part_folders()))
    return f"{len(sizes)} entries, {total / 1e6:.1f} MB, in {' and '.join(map(str, folders.readable_roots()))}"


def _row(folder: Path) -> list[str]:
    if entry := cache.read(folder):
        what = [entry.manifest[key] for key in ("name", "backend", "target")]
    else:
        what = [f"(passed over: {cache.why_foreign(folder) or 'it is damaged'})", "", ""]
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(cache.last_used(folder)))
    return [*what, f"{_size(folder) / 1e3:.0f} kB", used, folder.parent.name[:12]]


def run(options: Namespace) -> None:
    if options.action != "list":
        removed = pruning.prune(options.days * _DAY) if options.action == "prune" else pruning.clear()
        print(f"Removed {removed} entries.")
    elif rows := sorted(map(_row, cache.entry_folders())):
        print(tabulate(rows, ["op", "backend", "target", "size", "last used", "op key"], disable_numparse=True))
    print(summary())
