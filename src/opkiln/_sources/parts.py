"""Objects and precompiled headers, kept between builds. A part is the folder parts/<key>/<its headers' key>."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from opkiln._build import cache, folders, trials
from opkiln._build.plan import file_digest, key_of
from opkiln._sources.headers import Places, Record

_FILE, _NOTE = "part", "part.json"
_LARGE = 100 << 20  # only a precompiled header is
_MOST_LARGE = 4
_SAMPLES, _SAMPLE_BYTES = 256, 1024


class Part(NamedTuple):
    file: Path
    headers: Record
    stamps: object  # from before it was checked

    def is_intact(self) -> bool:
        """Nothing keeps others from removing or harming a part while a build uses it."""
        try:
            return trials.stamps([self.file]) == self.stamps
        except OSError:
            return False


def _is_large(file: Path) -> bool:
    try:
        return file.stat().st_size > _LARGE
    except OSError:
        return False


def _signature(file: Path) -> list[object]:
    """Digesting all of a precompiled header would take a good share of the time that it saves."""
    if (size := file.stat().st_size) <= _LARGE:
        return [size, file_digest(file)]
    with file.open("rb") as opened:
        samples = (os.pread(opened.fileno(), _SAMPLE_BYTES, size * n // _SAMPLES) for n in range(_SAMPLES))
        return [size, hashlib.sha256(b"".join(samples)).hexdigest()]


def _read(folder: Path) -> Part | None:
    """The part in a folder, if it is whole."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        note, stamps = json.loads((folder / _NOTE).read_bytes()), trials.stamps([folder / _FILE])
        if key_of(json.dumps(note["headers"])) == folder.name and note["signature"] == _signature(folder / _FILE):
            return Part(folder / _FILE, note["headers"], stamps)
    return None


def find(key: str, places: Places) -> Part | None:
    for root, folder in cache.candidates(cache.PARTS, key):
        is_trusted = all(folders.may_read(root, cache.PARTS, key, folder.name, name) for name in (_FILE, _NOTE))
        if is_trusted and (part := _read(folder)) and places.is_current(part.headers):
            cache.mark_used(folder)
            return part
    return None


def keep(key: str, file: Path, headers: Record) -> None:
    """Moves the file into the cache. It only saves later work, so a failure is no error."""
    with contextlib.suppress(OSError), folders.private_folder() as folder:
        file.rename(folder / _FILE)
        (folder / _NOTE).write_text(json.dumps({"signature": _signature(folder / _FILE), "headers": headers}))
        folders.close_to_others(folder)
        place = folders.made(cache.PARTS, key) / key_of(json.dumps(headers))
        if place.exists() and not _read(place):  # a whole one stays, since a build may be using it
            folders.discard(place)
        folder.rename(place)
        if _is_large(place / _FILE):
            large = [each for each in cache.stored(cache.PARTS) if _is_large(each / _FILE)]
            for old in sorted(large, key=cache.last_used, reverse=True)[_MOST_LARGE:]:
                folders.discard(old)
