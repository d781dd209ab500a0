"""The C++ compilers that nvcc might use for a kernel's host side."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opkiln._build import compilers, trials
from opkiln.backend import program_output, setting

from .. import _gpu_compilers
from .._installed import is_file

_OLDEST = 7  # of gcc and of clang, for C++17
_NEWEST_TRIED = 30
_FOR_NVCC = ("CUDAHOSTCXX", "NVCC_CCBIN")


class Host(NamedTuple):
    path: str
    flags: list[str]
    family: str
    major: int
    variable: str | None  # that named it

    def __str__(self) -> str:
        return f"{self.family} {self.major} ({f'{self.variable}=' if self.variable else ''}{self.path})"

    @property
    def is_demanded(self) -> bool:
        """CXX is only a preference, since it is seldom set with nvcc in mind."""
        return self.variable in _FOR_NVCC


class Range(NamedTuple):
    newest: dict[str, int]  # by family, where it is known

    @classmethod
    def of(cls, host_config: str) -> "Range":
        """From the messages in a toolkit's crt/host_config.h."""
        gcc = re.search(r"gcc versions later than (\d{1,9})", host_config)
        clang = re.search(r"clang version must be less than (\d{1,9})", host_config)
        return cls(({"gcc": int(gcc[1])} if gcc else {}) | ({"clang": int(clang[1]) - 1} if clang else {}))

    def accepts(self, host: Host) -> bool:
        return _OLDEST <= host.major <= self.newest.get(host.family, host.major)

    def __str__(self) -> str:
        ends = {family: f"to {newest}" for family, newest in self.newest.items()}
        return " or ".join(f"{family} {_OLDEST} {ends.get(family, 'and later')}" for family in ("gcc", "clang"))


def _identified(words: list[str], variable: str | None = None) -> Host | None:
    path = shutil.which(words[0])
    if path is None:
        return None
    path = str(Path(path).absolute())
    macros = program_output([path, *words[1:], "-dM", "-E", "-x", "c++", os.devnull]) or ""
    for family, macro in (("icx", "__INTEL_LLVM_COMPILER"), ("clang", "__clang_major__"), ("gcc", "__GNUC__")):
        if found := re.search(rf"#define {macro} (\d{{1,9}})", macros):
            # Intel's passes for clang, but nvcc refuses it.
            return Host(path, words[1:], family, 0 if family == "icx" else int(found[1]), variable)
    return None


def _named(variable: str) -> Host | None:
    text = setting(variable)
    if text is None:
        return None
    try:
        words = [text] if os.access(text, os.F_OK) else shlex.split(text)
    except ValueError:
        words = [text]
    if words[0] and is_file(within := Path(words[0], "g++")):  # nvcc allows a folder
        words = [str(within)]
    if Path(words[0]).name in compilers.LAUNCHERS and words[1:]:  # nvcc takes one word
        words = words[1:]
    if host := _identified(words, variable):
        return host
    raise trials.bad_setting(variable, text, "does not answer as gcc or clang")


def hosts(beside: Path) -> Iterator[Host]:
    """Best first. `beside` is nvcc's folder, where conda puts a compiler that goes with it."""
    for variable in _FOR_NVCC:
        if host := _named(variable):
            yield host
            return
    if host := _named("CXX"):
        yield host
    seen = {Path(host.path).resolve()} if host and not host.flags else set()
    for name in _names(beside):
        if (path := shutil.which(name)) and (real := Path(path).resolve()) not in seen:
            seen.update([real] if real.name not in compilers.LAUNCHERS else [])
            if host := _identified([path]):
                yield host


def _names(beside: Path) -> Iterator[str]:
    yield from map(str, beside.glob("*-conda-linux-gnu-g++"))
    for name in ("g++", "clang++"):
        yield name
        yield from (f"{name}-{major}" for major in range(_NEWEST_TRIED, _OLDEST - 1, -1))
        yield from map(str, sorted(_gpu_compilers.SYSTEM_ROOT.glob(f"opt/rh/*/root/usr/bin/{name}"), reverse=True))
    yield "c++"
