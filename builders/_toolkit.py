"""Finds a toolkit that keeps its compiler in ROOT/bin, as Tecorigin's and Cambricon's both do."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from opkiln.backend import CannotBuildError, program_output, setting

from ._installed import distribution_version, is_file, named_path


def package_version(name: str) -> str:
    return distribution_version(name) or "not installed"


class Toolkit(NamedTuple):
    compiler: str
    variable: str  # names the root
    usual_root: str
    remedy: str

    def _program(self, root: Path) -> Path:
        return root / "bin" / self.compiler

    def _holds_compiler(self, root: Path) -> bool:
        return is_file(self._program(root))

    def locate(self) -> tuple[Path, Path]:
        """The root and the compiler. A variable that is set is never passed over."""
        if named := setting(self.variable):
            root = named_path(named)
            if self._holds_compiler(root):
                return root, self._program(root)
            meant = next(filter(self._holds_compiler, root.parents[:2]), None)
            raise CannotBuildError(
                f"{self.variable} is {root}, which holds no bin/{self.compiler}. "
                + (f"Did you mean {meant}? " if meant else "")
                + f"Set it to the toolkit's folder, such as {self.usual_root}, or unset it."
            )
        if self._holds_compiler(root := Path(self.usual_root)):
            return root, self._program(root)
        if on_path := shutil.which(self.compiler):
            # It is run by the name it was found under, which is how clang's drivers know their language.
            return Path(on_path).resolve().parent.parent, Path(on_path).absolute()
        raise CannotBuildError(
            f"{self.compiler} was not found: {self.variable} is unset, and it is neither in {self.usual_root}/bin "
            f"nor on PATH. {self.remedy}"
        )

    def version(self) -> str:
        try:
            program = self.locate()[1]
        except CannotBuildError:
            return "not found"
        text = program_output([str(program), "--version"]) or ""
        # Both may also print the version of the clang that they are made from.
        number = r"([0-9]{1,9}(?:\.[0-9]{1,9})+)"
        found = re.search(rf"{self.compiler}\b[^\d\n]*{number}", text, re.I) or re.search(number, text)
        return found[1] if found else "of unknown version"
