"""Published libraries. An entry is the folder entries/<op key>/<build key>, and is never changed."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._build import folders
from opkiln._build.plan import BuildPlan, Recipe, file_digest, key_of
from opkiln._version import VERSION

FORMAT = 1
MANIFEST = "manifest.json"
PARTS = "parts"  # the folder of objects and precompiled headers, laid out like that of entries
_TEXT_FIELDS = ("name", "backend", "target", "op_key", "build_key", "library", "library_digest")
_PUBLISH_ATTEMPTS = 10  # each may lose a race against a prune


class Entry(NamedTuple):
    folder: Path
    manifest: dict[str, Any]
    wheel: str | None = None  # its name and version, for a prebuilt library

    @property
    def library(self) -> Path:
        return self.folder / str(self.manifest["library"])


def checksum(manifest: dict[str, Any]) -> str:
    return key_of(json.dumps({name: manifest[name] for name in manifest if name != "checksum"}, sort_keys=True))


def unchecked_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def why_foreign(folder: Path) -> str | None:
    """For an entry that belongs to another version of opkiln, which may share the cache."""
    if (found := unchecked_manifest(folder).get("format", FORMAT)) == FORMAT:
        return None
    return f"its manifest has format {found!r:.20}, and opkiln {VERSION} reads format {FORMAT}"


def read(folder: Path) -> Entry | None:
    """The entry in a folder, if it is whole."""
    entry = Entry(folder, manifest := unchecked_manifest(folder))
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if (
            manifest.get("format") == FORMAT
            and manifest.get("checksum") == checksum(manifest)
            and all(isinstance(manifest.get(name), str) for name in _TEXT_FIELDS)
            and isinstance(manifest.get("exports"), dict)
            and os.sep not in manifest["library"]
            and file_digest(entry.library) == manifest["library_digest"]
        ):
            return entry
    return None


def last_used(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:
        return 0


def candidates(section: str, key: str, prefix: str = "") -> Iterator[tuple[Path, Path]]:
    """Roots, and their folders under that key whose names begin so, the most recently used first."""
    for root in folders.readable_roots():
        named = (folder for folder in folders.children(root / section / key) if folder.name.startswith(prefix))
        yield from ((root, folder) for folder in sorted(named, key=last_used, reverse=True))


def _trusted(root: Path, folder: Path) -> Entry | None:
    way = ("entries", folder.parent.name, folder.name)
    entry = read(folder) if folders.may_read(root, *way, MANIFEST) else None
    if entry and entry.manifest["op_key"] == way[1] and folders.may_read(root, *way, entry.manifest["library"]):
        return entry
    return None


def has_entries(op_key: str) -> bool:
    return any(folders.children(root / "entries" / op_key) for root in folders.readable_roots())


def find(recipe: Recipe, build_key: str | None, takes_faulty: bool = False) -> Entry | None:
    """Without a build key, any serves. Hand-written sources have an entry for each state of their headers."""
    for root, folder in candidates("entries", recipe.op_key, build_key or ""):
        entry = _trusted(root, folder)
        if entry and not takes_faulty and recipe.fault(entry.manifest["exports"]):
            continue
        if entry and (recipe.is_current is None or recipe.is_current(entry.manifest["exports"], bool(build_key))):
            return entry
    return None


def passed_over(recipe: Recipe) -> str | None:
    """Tells of an entry for the recipe that only another version of opkiln can read."""
    for _, folder in candidates("entries", recipe.op_key):
        if reason := why_foreign(folder):
            return f"{folder} is passed over: {reason}."
    return None


def mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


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
    folders.close_to_others(built)
    name = build_key + (f"-{key_of(json.dumps(plan.exports))}" if recipe.is_current else "")
    root = folders.writable_root()
    place = root / "entries" / recipe.op_key / name
    attempts = 1
    while True:
        try:
            return Entry(built.rename(folders.made("entries", recipe.op_key) / place.name), json.loads(text))
        except OSError:
            if rival := _trusted(root, place):  # another process was quicker
                return rival
            if (attempts := attempts + 1) > _PUBLISH_ATTEMPTS:
                raise
            if why_foreign(place):
                place = place.with_name(f"{name}-{folders.unique_name()}")
            else:
                folders.discard(place)


def stored(section: str = "entries") -> Iterator[Path]:
    for root in folders.readable_roots():
        for key_folder in folders.children(root / section):
            yield from folders.children(key_folder)
