"""Finds gcc or clang: a command that says who it is through its macros, and passes a trial build."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _settings
from opkiln._build import folders, trials, wrappers
from opkiln._build.plan import key_of
from opkiln._build.trials import Unusable

LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_VERSION_MACROS = {  # clang defines gcc's too
    "clang": ("__clang_major__", "__clang_minor__", "__clang_patchlevel__"),
    "gcc": ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__"),
}
_OLDEST = {"gcc": 9, "clang": 10}
_ZIG_SECONDS = 180  # its first link for a target builds its own runtime


class Language(NamedTuple):
    name: str  # as -x has it
    variable: str
    gcc: str
    clang: str
    usual: str

    def commands(self, machine: str) -> list[list[str]]:
        """The usual compilers for an architecture, best first."""
        if machine == os.uname().machine:
            return [[self.gcc], [self.clang], [self.usual]]
        return [[f"{machine}-linux-gnu-{self.gcc}"], [self.clang, f"--target={machine}-linux-gnu"]]

    def debian_package(self, machine: str) -> str:
        return self.gcc if machine == os.uname().machine else f"{self.gcc}-{machine}-linux-gnu".replace("_", "-")


C = Language("c", "CC", "gcc", "clang", "cc")
CXX = Language("c++", "CXX", "g++", "clang++", "c++")


class Trial(NamedTuple):
    """What a compiler of kernels must get through: `trial.c`, with these flags, to a library for the machine."""

    files: Callable[[], Mapping[str, str]]
    flags: tuple[str, ...]
    libraries: tuple[str, ...]
    machine: str


class Compiler(NamedTuple):
    command: tuple[str, ...]
    family: str
    version: str
    identity: str  # of its content, so that moving or touching it rebuilds nothing

    def __str__(self) -> str:
        return f"{self.family} {self.version} ({' '.join(self.command)})"


def _zig_for(machine: str) -> Iterator[list[str]]:
    """The compiler of the `zig` extra, if that is installed. It brings its own linker and glibc headers."""
    from importlib.util import find_spec

    if (spec := find_spec("ziglang")) and spec.origin:
        # Its default cache is under a home folder, which there may not be.
        caches = [f"ZIG_{scope}_CACHE_DIR={folders.writable_root() / 'zig'}" for scope in ("GLOBAL", "LOCAL")]
        env, program = shutil.which("env", path=os.defpath) or "env", str(Path(spec.origin).with_name("zig"))
        yield [env, *caches, program, "cc", f"--target={machine}-linux-gnu.2.17"]


def _is_zig(command: Sequence[str]) -> bool:
    return "cc" in command and any(Path(word).name in ("zig", "ziglang", "python-zig") for word in command)


def spelt_for(command: Sequence[str], flags: Sequence[str]) -> tuple[str, ...]:
    """zig has its own names for processors, and by default adds sanitizers and debug information with paths in it."""
    if not _is_zig(command):
        return tuple(flags)
    return (*("-mcpu=baseline" if flag.startswith("-march=") else flag for flag in flags), "-fno-sanitize=all", "-s")


def find(
    language: Language, commands: Iterable[Sequence[str]], prove: Callable[[Sequence[str]], Any], remedy: str
) -> Any:
    """The proof of CC or CXX if it is set, else of the first command that works."""
    variable = language.variable
    candidates: Iterable[trials.Candidate] = (
        trials.Candidate("zig" if _is_zig(command) else command[0], partial(prove, command), describe=str)
        for command in commands
    )
    if named := _settings.command(variable):
        candidates = [trials.Candidate(" ".join(named), partial(prove, named), f"{variable} names it", variable, str)]
    return trials.first_working(candidates, f"{language.name.upper()} compiler", remedy)[0]


def remembered(
    purpose: str, command: Sequence[str], conditions: Sequence[object], attempt: Callable[[list[Path], Path], Any]
) -> Any:
    """A passed trial is remembered while the programs' files stay as they are, and those that it found `behind`."""
    programs = wrappers.programs_in(command)

    def holds(answer: dict[str, Any]) -> bool:
        return bool(answer["stamps"] == wrappers.stamps(programs, answer["behind"]))

    key = key_of(purpose, command, trials.stamps(programs), *conditions)
    return trials.remembered(key, partial(attempt, programs), holds)


def macros_in(listing: str) -> dict[str, str]:
    return dict(re.findall(r"^#define (\S+) (.*)", listing, re.MULTILINE))


def family_and_version(macros: Mapping[str, str], if_neither: str) -> tuple[str, str]:
    for family, names in _VERSION_MACROS.items():
        if names[0] in macros:
            return family, ".".join(macros.get(name, "0").strip()[:20] for name in names)
    raise Unusable(if_neither)


def for_kernels(trial: Trial) -> Compiler:
    def prove(words: Sequence[str]) -> Compiler:
        command = trials.absolute(words)
        answer = remembered("c", command, [trial.flags], partial(_try, command, trial))
        return Compiler(command, answer["family"], answer["version"], answer["identity"])

    package = C.debian_package(trial.machine)
    remedy = f"Install one (on Debian, `apt install {package}`; anywhere, `pip install 'opkiln[zig]'`), or set CC."
    compiler: Compiler = find(C, chain(C.commands(trial.machine), _zig_for(trial.machine)), prove, remedy)
    return compiler


def _identify(listing: str, machine: str) -> tuple[str, str]:
    macros = macros_in(listing)
    family, version = family_and_version(macros, "is neither gcc nor clang")
    major = version.partition(".")[0]
    if not major.isdecimal() or int(major) < _OLDEST[family]:
        raise Unusable(f"is {family} {major}, and {_OLDEST[family]} or later is needed")
    if f"__{machine}__" not in macros:
        raise Unusable(f"does not compile for {machine}")
    if "__FAST_MATH__" in macros:  # such a library also switches denormals off for the whole process
        raise Unusable("turns on -ffast-math, which would make kernels wrong")
    return family, version


def _try(command: tuple[str, ...], trial: Trial, programs: list[Path], folder: Path) -> dict[str, Any]:
    for name, text in trial.files().items():
        (folder / name).write_text(text, encoding="utf-8")
    listing = trials.output([*command, "-dM", "-E", "-x", "c", os.devnull], folder, "does not answer as a C compiler")
    family, version = _identify(listing, trial.machine)
    behind = wrappers.behind(programs, trials.output([*command, "-v"], folder, None))
    stamps = wrappers.stamps(programs, behind)
    build = [*command, *spelt_for(command, trial.flags), "trial.c", "-o", "trial.so", *trial.libraries]
    trials.build([build], folder / "trial.so", seconds=_ZIG_SECONDS if _is_zig(command) else None)
    options = [word for word in command if word.startswith("-")]
    identity = key_of(sorted(re.findall(r"#define .*", listing)), options, wrappers.digests(programs, behind))
    return {"family": family, "version": version, "identity": identity, "behind": behind, "stamps": stamps}
