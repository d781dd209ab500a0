"""Records the headers that a compiler read, and tells later whether it would read the same again.

A header is named by a search folder's label and a path below it, so a record holds wherever the folders move.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._build import trials
from opkiln._build.plan import file_digest, key_of
from opkiln._errors import BuildError

Record = Mapping[str, Any]


def _digest(file: str | Path) -> str | None:
    try:
        return file_digest(Path(file))
    except OSError:
        return None


def digest_of_many(files: Sequence[str | Path]) -> str | None:
    """For files that are large or many. They are read again only when one's inode has changed."""
    if not files:
        return ""
    try:
        key = key_of("digest", list(map(str, files)), trials.stamps(files))
    except OSError:
        return None

    def digest(folder: Path | None = None) -> str:
        return key_of(list(map(_digest, files)))

    try:
        return str(trials.remembered(key, digest))
    except BuildError:  # there is nowhere to note it
        return digest()


def _below(file: str, folder: str) -> str | None:
    prefix = folder.rstrip("/") + "/"
    return file.removeprefix(prefix) if file.startswith(prefix) else None


def _existing(folder: str, names: Iterable[str]) -> list[str]:
    try:
        tops = {"..", *os.listdir(folder)}  # noqa: PTH208
    except OSError:
        return []
    return [name for name in names if name.partition("/")[0] in tops and os.access(f"{folder}/{name}", os.F_OK)]


def portable(record: Record) -> Record:
    """For a wheel: without the headers of the machine that built it."""
    return {
        **record,
        "system": {},
        "outside": {},
        "system_digest": "",
        "namesakes": [n for n in record["namesakes"] if n[0].isdigit()],
    }


class Places(NamedTuple):
    own: Sequence[Path]  # the user's, labelled by position
    system: Mapping[str, Path] | None  # None where no compiler is at hand to say

    def record(self, files: Iterable[str], probed: Iterable[str] = ()) -> Record:
        own: set[tuple[int, str, str | None]] = set()
        system: dict[str, set[str]] = {}
        own_folders = list(map(str, self.own))
        system_folders = sorted(((str(folder), label) for label, folder in (self.system or {}).items()), reverse=True)
        for file in set(files):
            real = os.path.realpath(file) if "/../" in file else file
            # In reverse order, a folder comes before those above it.
            folder, label = next((each for each in system_folders if _below(real, each[0])), ("", ""))
            holders = [n for n, each in enumerate(own_folders) if _below(file, each) and len(each) > len(folder)]
            if folder and not any(_below(own_folders[n], folder) for n in holders):
                holders = []
            if holders:  # there is no telling through which of them it was found
                digest = _digest(file)
                own |= {(n, _below(file, own_folders[n]) or "", digest) for n in holders}
                continue
            if not folder:
                folder = label = real.rpartition("/include/")[0] + "/include" if "/include/" in real else "/"
            system.setdefault(label, set()).add(_below(real, folder) or "")
        record: dict[str, Any] = {
            "own": [list(each) for each in sorted(own)],
            "system": {label: sorted(system[label]) for label in sorted(system)},
            "probed": sorted(set(probed)),
        }
        # Included by their full paths, these may well be the user's.
        record["outside"] = {f"/{name}": _digest(f"/{name}") for name in record["system"].get("/", [])}
        record["system_digest"] = digest_of_many(self._system_files(record))
        record["namesakes"] = sorted(self._namesakes(record))
        return record

    def _system_files(self, record: Record) -> list[str]:
        folders = {label: (self.system or {}).get(label, label) for label in record["system"]}
        return [f"{folders[label]}/{name}" for label, names in record["system"].items() for name in names]

    def files(self, record: Record) -> list[str]:
        return [f"{self.own[n]}/{name}" for n, name, _ in record["own"]] + self._system_files(record)

    @staticmethod
    def _names(record: Record) -> set[str]:
        system = (name for names in record["system"].values() for name in names)
        return {*system, *(name for _, name, _ in record["own"]), *record["probed"]}

    def _searched(self, record: Record) -> Iterator[tuple[str, str]]:
        yield from ((str(n), str(folder)) for n, folder in enumerate(self.own))
        for n, inner in {(n, name.rpartition("/")[0]) for n, name, _ in record["own"] if "/" in name}:
            yield f"{n}/{inner}", f"{self.own[n]}/{inner}"
        yield from ((label, str(folder)) for label, folder in (self.system or {}).items())

    def _namesakes(self, record: Record) -> dict[str, str]:
        """The other files that an #include of the same name could find. A new one may come earlier on the path."""
        names = self._names(record)
        read_from = {str(self.system.get(label)): set(n) for label, n in record["system"].items() if self.system}
        return {
            f"{label}:{name}": f"{folder}/{name}"
            for label, folder in self._searched(record)
            for name in _existing(folder, names - read_from.get(folder, set()))
        }

    def watched(self, record: Record) -> list[str]:
        return [*self.files(record), *self._namesakes(record).values()]

    def is_current(self, record: Record) -> bool:
        """Without a compiler only the user's files count, and those that were left behind do not."""
        for n, name, digest in record["own"]:
            found = _digest(f"{self.own[n]}/{name}") if n < len(self.own) else None
            if found != digest and (found or self.system is not None or n >= len(self.own)):
                return False
        if any(_digest(file) not in (None, digest) for file, digest in record["outside"].items()):
            return False
        if self.system is not None and digest_of_many(self._system_files(record)) != record["system_digest"]:
            return False
        return set(self._namesakes(record)) <= set(record["namesakes"])
