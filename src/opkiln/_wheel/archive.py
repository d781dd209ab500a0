"""Reads and writes wheel files. The same contents always give the same bytes."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import re
import stat
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln._build import folders, prebuilt
from opkiln._errors import ArgumentError, BuildError
from opkiln._version import VERSION

if TYPE_CHECKING:
    from opkiln._wheel.kernels import Kernels

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?")
_PURE = "-none-any"


def _escaped(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


class Archive:
    def __init__(self, file_name: str, files: dict[str, bytes], executables: frozenset[str] = frozenset()) -> None:
        self.stem = file_name.removesuffix(".whl")
        self.files = files
        self._executables = executables
        [self._record] = [path.partition("/")[0] for path in files if re.fullmatch(r"[^/]+\.dist-info/WHEEL", path)]

    @classmethod
    def new(cls, name: str) -> Archive:
        """A wheel with nothing in it but its metadata."""
        if not _NAME.fullmatch(name):
            raise ArgumentError(f"{name!r} cannot name a wheel. Use letters and digits, joined by '-', '_' or '.'.")
        if _escaped(name) == "opkiln":
            raise ArgumentError("a wheel named 'opkiln' would replace opkiln itself. Choose another name.")
        stem = f"{_escaped(name)}-{VERSION}"
        metadata = (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\nSummary: Prebuilt kernels for opkiln\n"
            f"Requires-Dist: opkiln>={VERSION}\n"
        )
        wheel = f"Wheel-Version: 1.0\nGenerator: opkiln ({VERSION})\nRoot-Is-Purelib: true\nTag: py3{_PURE}\n"
        files = {f"{stem}.dist-info/METADATA": metadata.encode(), f"{stem}.dist-info/WHEEL": wheel.encode()}
        return cls(f"{stem}-py3{_PURE}.whl", files)

    @classmethod
    def read(cls, path: Path) -> Archive:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if not each.is_dir()]
            executables = frozenset(each.filename for each in members if each.external_attr >> 16 & stat.S_IXUSR)
            return cls(path.name, {each.filename: archive.read(each) for each in members}, executables)

    def add(self, kernels: Kernels) -> None:
        """With their entry point. A pure wheel takes their platform; one with code of its own keeps its tag."""
        package = _escaped(self.stem.partition("-")[0])
        self.files |= {f"{prebuilt.NAMESPACE}/{package}/{path}": content for path, content in kernels.files.items()}
        points = f"{self._record}/entry_points.txt"
        declared = f"\n[{prebuilt.GROUP}]\n{package} = {prebuilt.NAMESPACE}.{package}\n"
        self.files[points] = (self.files.get(points, b"") + declared.encode()).lstrip()
        if self.stem.endswith(_PURE):
            self.stem = f"{self.stem.removesuffix('any')}{kernels.platform.tag}"
            text = self.files[f"{self._record}/WHEEL"].decode()
            text = text.replace(_PURE, f"-none-{kernels.platform.tag}")
            text = re.sub(r"(?i)Root-Is-Purelib: *true", "Root-Is-Purelib: false", text)
            self.files[f"{self._record}/WHEEL"] = text.encode()

    def _in_order(self) -> dict[str, bytes]:
        record = f"{self._record}/RECORD"
        paths = sorted(self.files.keys() - {record}, key=lambda path: (path.startswith(self._record), path))
        listing = io.StringIO()
        rows = csv.writer(listing, lineterminator="\n")
        for path in paths:
            digest = base64.urlsafe_b64encode(hashlib.sha256(self.files[path]).digest()).rstrip(b"=").decode()
            rows.writerow([path, f"sha256={digest}", len(self.files[path])])
        rows.writerow([record, "", ""])
        return {path: self.files[path] for path in paths} | {record: listing.getvalue().encode()}

    def write(self, folder: Path) -> Path:
        partial = folder / f".{folders.unique_name()}.partial"
        try:
            with zipfile.ZipFile(partial, "w") as archive:
                for path, content in self._in_order().items():
                    member = zipfile.ZipInfo(path)  # dated 1980
                    is_executable = path in self._executables or path.endswith(".so")
                    member.external_attr = (stat.S_IFREG | (0o755 if is_executable else 0o644)) << 16
                    archive.writestr(member, content, zipfile.ZIP_DEFLATED)
            return partial.replace(folder / f"{self.stem}.whl")
        except OSError as error:
            raise BuildError(f"the wheel cannot be written to {folder}: {error.strerror}.") from None
        finally:
            partial.unlink(missing_ok=True)
