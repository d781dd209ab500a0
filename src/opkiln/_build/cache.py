"""Published libraries. An entry is the folder entries/<op key>/<build key>, and is never changed."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._build import folders
from opkiln._build.plan import BuildPlan, Recipe, file_digest, key_of

FORMAT = 1
MANIFEST = "manifest.json"
PARTS = "parts"  # the folder of objects and precompiled headers, laid out like that of entries
_ABANDONED_AFTER = 3600  # seconds; no build of ours takes this long


class Entry(NamedTuple):
    folder: Path
    manifest: dict[str, Any]
    wheel: str | None = None  # its name and version, for a prebuilt library

    @property
    def library(self) -> Path:
        return self.folder / str(self.manifest["library"])


def checksum(manifest: dict[str, Any]) -> str:
    return key_of(json.dumps({name: manifest[name] for name in manifest if name != "checksum"}, sort_keys=True))


def read(folder: Path) -> Entry | None:
    """The entry in a folder, if it is whole. Loading a truncated library would kill the process."""
    try:
        entry = Entry(folder, json.loads((folder / MANIFEST).read_bytes()))
        manifest = entry.manifest
        if manifest["format"] != FORMAT or manifest["checksum"] != checksum(manifest):
            return None
        return entry if file_digest(entry.library) == manifest["library_digest"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def last_used(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:
        return 0


def find(op_key: str, build_key: str | None) -> Entry | None:
    """The entry with both keys; without a build key, the most recently used one for the op key."""
    for root in folders.readable_roots():
        place = root / "entries" / op_key
        found = [place / build_key] if build_key else sorted(_children(place), key=last_used, reverse=True)
        for entry in filter(None, map(read, found)):
            if entry.manifest["op_key"] == op_key:
                return entry
    return None


def has_entries(op_key: str) -> bool:
    return any(_children(root / "entries" / op_key) for root in folders.readable_roots())


def find_for(recipe: Recipe, build_key: str | None) -> Entry | None:
    """Like `find`. Hand-written sources have an entry for each state of their headers."""
    if recipe.is_current is None:
        return find(recipe.op_key, build_key)
    for root in folders.readable_roots():
        found = sorted(_children(root / "entries" / recipe.op_key), key=last_used, reverse=True)
        for entry in filter(None, map(read, (each for each in found if each.name.startswith(build_key or "")))):
            manifest = entry.manifest
            if manifest["op_key"] == recipe.op_key and recipe.is_current(manifest["exports"], bool(build_key)):
                return entry
    return None


def mark_used(entry: Entry) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry.folder)


def publish(built: Path, recipe: Recipe, build_key: str, plan: BuildPlan) -> Entry:
    library = plan.steps[-1].output
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "name": recipe.name,
        "backend": recipe.backend,
        "target": recipe.target,
        "op_key": recipe.op_key,
        "build_key": build_key,
        "library": library,
        "library_digest": file_digest(built / library),
        "exports": plan.exports,
    }
    text = json.dumps({**manifest, "checksum": checksum(manifest)})
    (built / MANIFEST).write_text(text)
    headers = f"-{key_of(json.dumps(plan.exports))}" if recipe.is_current else ""
    place = folders.writable_root() / "entries" / recipe.op_key / (build_key + headers)
    for attempts_left in (2, 1, 0):
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            built.rename(place)
            break
        except OSError:
            if rival := read(place):  # another process was quicker
                return rival
            if not attempts_left:
                raise
            folders.discard(place)
    return Entry(place, json.loads(text))


def entry_folders() -> Iterator[Path]:
    for root in folders.readable_roots():
        for op_folder in _children(root / "entries"):
            yield from _children(op_folder)


def part_folders() -> Iterator[Path]:
    for root in folders.readable_roots():
        for key_folder in _children(root / PARTS):
            yield from _children(key_folder)


def _is_foreign(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes())["format"] != FORMAT)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def prune(unused_seconds: float) -> int:
    """Remove damaged and unused entries, and what failed or killed builds left. Counts those entries."""
    root, now = folders.writable_root(), time.time()
    removed = 0
    for op_folder in _children(root / "entries"):
        for folder in _children(op_folder):
            damaged = read(folder) is None and not _is_foreign(folder)
            if damaged or unused_seconds <= 0 or now - last_used(folder) > unused_seconds:
                folders.discard(folder)
                removed += 1
        with contextlib.suppress(OSError):
            op_folder.rmdir()
    for key_folder in _children(root / PARTS):
        for folder in _children(key_folder):
            if unused_seconds <= 0 or now - last_used(folder) > unused_seconds:
                folders.discard(folder)
        with contextlib.suppress(OSError):
            key_folder.rmdir()
    abandoned = [each for each in _children(root / "building") if now - last_used(each) > _ABANDONED_AFTER]
    abandoned += [each for each in _children(root / "locks") if now - last_used(each) > _ABANDONED_AFTER]
    abandoned += [root / "zig"] * (unused_seconds <= 0 or now - last_used(root / "zig" / "o") > unused_seconds)
    for leftover in abandoned + [
        each for name in ("failed", "compilers", "verdicts") for each in _children(root / name)
    ]:
        folders.discard(leftover)
    return removed
