"""Finds libraries in installed wheels. It needs no compiler and writes nothing. docs/wheels.md has the format."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from opkiln._build.cache import Entry, checksum
from opkiln._build.plan import Recipe, Wanted, file_digest
from opkiln._version import ABI_VERSION
from opkiln._version import VERSION

FORMAT = 1
GROUP = "opkiln.prebuilt"
NAMESPACE = "opkiln_prebuilt"
MANIFEST = "manifest.json"
_INSIDE = r"(?:[A-Za-z0-9_+-]+/)*[A-Za-z0-9_+-]+\.[a-z]+"  # a path that cannot leave the wheel's folder


class Revocation(NamedTuple):
    """Kernels that a release of opkiln is known to have generated wrongly."""

    generator: str
    reason: str
    backend: str | None = None  # None: all
    op: str | None = None


REVOKED: tuple[Revocation, ...] = ()


class Packed(NamedTuple):
    """One library of a wheel. Its interface file says which variants it holds, and how to call them."""

    op: str
    backend: str
    target: str
    library: str
    library_digest: str
    interface: str
    interface_digest: str


class Wheel(NamedTuple):
    name: str
    version: str
    folder: Path
    generator: str = ""  # the version of opkiln that built it
    libraries: tuple[Packed, ...] = ()
    problem: str | None = None  # why none of it can be used, and the fix

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(each.backend for each in self.libraries))

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(each.target for each in self.libraries))


_unloadable: dict[Path, str] = {}


def installed() -> list[Wheel]:
    """Every wheel with prebuilt kernels, in the order of sys.path. An unusable one has a `problem`."""
    wheels: dict[str, Wheel] = {}
    for place in sys.path:
        for wheel in _wheels_in(place) if isinstance(place, str) else ():
            wheels.setdefault(wheel.name, wheel)
    return list(wheels.values())


@cache
def _wheels_in(place: str) -> list[Wheel]:
    """Reading every distribution's entry points would cost more than loading an op. The namespace says whose to."""
    root = Path(place)
    try:
        packages = {each.name for each in (root / NAMESPACE).iterdir()}
        records = sorted(each.name for each in os.scandir(root) if each.name.endswith(".dist-info"))
    except (OSError, ValueError):
        return []
    wheels = []
    for record in records:
        name, _, version = record.removesuffix(".dist-info").partition("-")
        package = name.lower().replace(".", "_")
        if package in packages and _declares_kernels(root / record):
            wheels.append(_read(Wheel(package.replace("_", "-"), version, root.absolute() / NAMESPACE / package)))
    return wheels


def _declares_kernels(record: Path) -> bool:
    try:
        return f"[{GROUP}]".encode() in (record / "entry_points.txt").read_bytes()
    except OSError:
        return False


def _read(wheel: Wheel) -> Wheel:
    try:
        manifest = json.loads((wheel.folder / MANIFEST).read_bytes())
        if repr(manifest["format"]) != repr(FORMAT):
            problem = f"its manifest has format {manifest['format']!r:.20}, and opkiln {VERSION} reads format {FORMAT}"
            return wheel._replace(problem=f"{problem}. Upgrade opkiln, or build the wheel again")
        if manifest["checksum"] != checksum(manifest):
            raise ValueError("it does not match its checksum")
        libraries = tuple(Packed(*(_text(each, name) for name in Packed._fields)) for each in manifest["libraries"])
        return wheel._replace(generator=_text(manifest, "generator"), libraries=libraries, problem=_misfit(manifest))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        return wheel._replace(problem=f"its manifest is damaged ({_why(error)}). Install the wheel again")


def _text(fields: dict[str, Any], name: str) -> str:
    value, is_path = fields[name], name in ("library", "interface")
    if not (value and isinstance(value, str)) or (is_path and not re.fullmatch(_INSIDE, value)):
        raise ValueError(f"its {name} is {value!r:.80}")
    return value


def _why(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{Path(error.filename or '').name}: {error.strerror}"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def _misfit(manifest: dict[str, Any]) -> str | None:
    if _text(manifest, "machine") != (machine := os.uname().machine):
        return f"it was built for {manifest['machine']}, and this machine is {machine}. Install a wheel for {machine}"
    if repr(manifest["abi"]) != repr(ABI_VERSION):
        return f"its kernels have ABI {manifest['abi']}, and opkiln {VERSION} calls ABI {ABI_VERSION}. Build it again"
    return None


def _libraries(op: str, backend: str) -> Iterator[tuple[Wheel, Packed]]:
    for wheel in installed():
        yield from ((wheel, each) for each in wheel.libraries if each.op == op and each.backend == backend)


def targets(op: str, backend: str) -> set[str]:
    return {packed.target for wheel, packed in _libraries(op, backend) if not wheel.problem}


def _examine(wheel: Wheel, packed: Packed, recipe: Recipe, wanted: Wanted, takes_faulty: bool) -> Entry | str:
    """The library's entry, or why it may not be used."""
    if wheel.problem:
        return f"is unsuitable: {wheel.problem}"
    for each in REVOKED:
        if (
            each.generator == wheel.generator
            and each.backend in (None, packed.backend)
            and each.op in (None, packed.op)
        ):
            return f"is revoked: opkiln {each.generator} built it, and {each.reason}. Build the wheel again"
    if wanted.rank(packed.target) is None:
        return f"is unsuitable: it does not serve {recipe.target}. Build a wheel for that target"
    try:
        text = (wheel.folder / packed.interface).read_bytes()
        if hashlib.sha256(text).hexdigest() != packed.interface_digest:
            raise ValueError(f"{packed.interface} does not match its digest")
        interface = json.loads(text)
        for digest, variant in wanted.contents:
            if variant not in interface["variants"]:
                return f"is unsuitable: it lacks the variant ({variant}). Build a wheel that has it"
            if interface["variants"][variant] != digest:
                return "is stale: the op's definition has changed since. Build the wheel again"
        if recipe.is_current and not recipe.is_current(interface["exports"], False):
            return "is stale: a header has changed since. Build the wheel again"
        if not takes_faulty and (fault := recipe.fault(interface["exports"])):
            return f"is outdated: {fault}. Build the wheel again"
        if file_digest(wheel.folder / packed.library) != packed.library_digest:
            raise ValueError(f"{packed.library} does not match its digest")
        manifest = {**packed._asdict(), "name": packed.op, "op_key": recipe.op_key, "exports": interface["exports"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        return f"is damaged: {_why(error)}. Install the wheel again"
    entry = Entry(wheel.folder, manifest, str(wheel))
    if problem := _unloadable.get(entry.library):
        return f"is unsuitable: it cannot be loaded ({problem}). Build a wheel on this system"
    return entry


def _verdicts(recipe: Recipe, takes_faulty: bool = False) -> Iterator[Entry | str]:
    """For each library of the op and backend, best target first."""
    if (wanted := recipe.wanted) is None:
        return
    found = list(_libraries(wanted.op, recipe.backend))
    ranks = {packed.target: wanted.rank(packed.target) for _, packed in found}
    found.sort(key=lambda each: (ranks[each[1].target] is None, ranks[each[1].target] or 0))
    for wheel, packed in found:
        verdict = _examine(wheel, packed, recipe, wanted, takes_faulty)
        yield verdict if isinstance(verdict, Entry) else f"{packed.op} ({packed.target}) in {wheel} {verdict}."
    # A wheel whose manifest could not be read may hold the op too.
    yield from (f"wheel {each} is passed over: {each.problem}." for each in installed() if not each.generator)


def find(recipe: Recipe, takes_faulty: bool = False) -> Entry | None:
    return next((each for each in _verdicts(recipe, takes_faulty) if isinstance(each, Entry)), None)


def refusals(recipe: Recipe) -> list[str]:
    """Why each library of the op and backend is not used, as far as the one that is."""
    reasons = []
    for verdict in _verdicts(recipe):
        if isinstance(verdict, Entry):
            break
        reasons.append(verdict)
    return reasons


def pass_over(entry: Entry, problem: str) -> None:
    """For the rest of this process: the loader refused that library."""
    _unloadable[entry.library] = problem
