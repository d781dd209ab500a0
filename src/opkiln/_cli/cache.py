"""`opkiln cache`."""

import time
from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from opkiln._build import cache, pruning, usage

_DAY = 24 * 3600


def _row(folder: Path) -> list[str]:
    if entry := cache.read(folder):
        what = [entry.manifest[key] for key in ("name", "backend", "target")]
    else:
        what = [f"(passed over: {cache.why_foreign(folder) or 'it is damaged'})", "", ""]
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(cache.last_used(folder)))
    return [*what, f"{usage.size_of(folder) / 1e3:.0f} kB", used, folder.parent.name[:12]]


def run(options: Namespace) -> None:
    if options.action != "list":
        removed = pruning.prune(options.days * _DAY) if options.action == "prune" else pruning.clear()
        print(f"Removed {removed} entries.")
    elif rows := sorted(map(_row, cache.stored())):
        print(tabulate(rows, ["op", "backend", "target", "size", "last used", "op key"], disable_numparse=True))
    print(usage.measure())
