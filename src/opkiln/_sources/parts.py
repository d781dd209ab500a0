"""Objects and precompiled headers, kept between builds. A part is the folder parts/<key>/<its headers' key>."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from opkiln._build import cache, folders
from opkiln._build.plan import key_of
from opkiln._sources.headers import Places, Record, digest_of_many

_FILE, _NOTE = "part", "part.json"
_LARGE = 100 << 20  # only a precompiled header is
_MOST_LARGE = 4


class Part(NamedTuple):
    file: Path
    headers: Record


def _signature(file: Path) -> list[object]:
    """Digesting a precompiled header would take a good share of the time that it saves."""
    size = file.stat().st_size
    return [size, None if size > _LARGE else digest_of_many([file])]


def find(key: str, places: Places) -> Part | None:
    for root in folders.readable_roots():
        for folder in sorted(root.glob(f"{cache.PARTS}/{key}/*"), key=cache.last_used, reverse=True):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                note = json.loads((folder / _NOTE).read_bytes())
                if note["signature"] == _signature(folder / _FILE) and places.is_current(note["headers"]):
                    with contextlib.suppress(OSError):
                        os.utime(folder)
                    return Part(folder / _FILE, note["headers"])
    return None


def keep(key: str, file: Path, headers: Record) -> None:
    """Moves the file into the cache. It only saves later work, so a failure is no error."""
    root = folders.writable_root() / cache.PARTS
    place = root / key / key_of(json.dumps(headers))
    with contextlib.suppress(OSError), folders.private_folder() as folder:
        file.rename(folder / _FILE)
        (folder / _NOTE).write_text(json.dumps({"signature": _signature(folder / _FILE), "headers": headers}))
        if place.exists():  # then it is damaged, or else the same
            folders.discard(place)
        place.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(place)
        if (place / _FILE).stat().st_size > _LARGE:
            large = [each.parent for each in root.glob(f"*/*/{_FILE}") if each.stat().st_size > _LARGE]
            for old in sorted(large, key=cache.last_used, reverse=True)[_MOST_LARGE:]:
                folders.discard(old)


def discard(part: Part) -> None:
    with contextlib.suppress(OSError):
        folders.discard(part.file.parent)
