"""Which Python packages are installed, and their versions. None is imported."""

import contextlib
import re
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from opkiln._build.folders import children


class Installed(NamedTuple):
    version: str
    distribution: str | None  # paddlepaddle-gpu, say, for the package paddle


def origin(package: str) -> Path | None:
    """The file that an import would run."""
    top, *inner = package.split(".")
    with contextlib.suppress(ImportError, ValueError):
        spec = find_spec(top)
        for name in inner:  # given a dotted name, find_spec would import the packages above it
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        if spec and spec.origin:
            return Path(spec.origin)
    return None


def _owner(package: str, file: Path) -> metadata.Distribution | None:
    """The distribution that lists the file. metadata.packages_distributions would parse the lists of all."""
    site = file.parent.parent if file.stem == "__init__" else file.parent
    row = re.compile(rb"^%b," % re.escape(bytes(file.relative_to(site))), re.MULTILINE)
    records = [each for each in children(site) if each.suffix == ".dist-info"]
    for record in sorted(records, key=lambda each: not each.name.lower().startswith(package)):
        with contextlib.suppress(OSError):
            if row.search((record / "RECORD").read_bytes()):
                return metadata.PathDistribution(record)
    return None


def installed(package: str) -> Installed | None:
    if (file := origin(package)) is None:
        return None
    with contextlib.suppress(metadata.PackageNotFoundError, OSError, ValueError, KeyError):
        # An editable install, or a system's own package, lists no such file.
        about = (_owner(package, file) or metadata.distribution(package)).metadata
        if about["Version"]:
            return Installed(about["Version"], about["Name"])
    return Installed("unknown", None)
