"""Puts the binder in the wheel, and tags that by what it needs. Everything else is in pyproject.toml."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "src/binder"))
import build_binder

BINDER = Extension("opkiln._runtime._binder", [], py_limited_api=not build_binder.FREE_THREADED)


class WithEditableData(Distribution):
    """An editable install asks for data files, here opkiln.pth, by a name that setuptools does not define."""

    has_data = Distribution.has_data_files


class BuildBinder(build_ext):
    library: Path | None = None

    def run(self) -> None:
        self.machine = build_binder.HOST if self.inplace else build_binder.wanted_machine()
        folder = Path(self.get_ext_fullpath(BINDER.name)).parent
        if not self.inplace:
            for earlier in folder.glob("_binder.*.so"):  # in build/, for another machine or Python
                earlier.unlink()
        self.library = build_binder.build(self.machine, folder)


class TaggedWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        if not build_binder.FREE_THREADED:
            python, abi = "cp310", "abi3"
        binder = self.get_finalized_command("build_ext")
        if binder.library:
            platform = f"linux_{binder.machine}"
            if find_spec("elftools"):  # with --no-build-isolation it may be missing, and the plain tag is true too
                from opkiln._wheel import platforms

                if binder.machine in platforms.MACHINES.values():
                    platform = platforms.of_all([binder.library.read_bytes()]).tag
        return python, abi, platform


os.environ.setdefault("SOURCE_DATE_EPOCH", "315532800")  # so that two builds give the same bytes
setup(distclass=WithEditableData, ext_modules=[BINDER], cmdclass={"build_ext": BuildBinder, "bdist_wheel": TaggedWheel})
