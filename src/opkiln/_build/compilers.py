"""Finds a C compiler: a command that says who it is through its macros, and passes a trial build."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _settings
from opkiln._build import folders, trials, wrappers
from opkiln._build.plan import key_of
from opkiln._build.trials import Unusable
from opkiln._errors import CannotBuildError, SettingError

_OLDEST = {"gcc": 9, "clang": 10}
_ZIG_SECONDS = 180  # its first link for a target builds its own runtime


class Trial(NamedTuple):
    """What a compiler must get through: `trial.c`, with these flags, to a library for this machine."""

    files: Callable[[], Mapping[str, str]]
    flags: tuple[str, ...]
    libraries: tuple[str, ...]
    machine_macro: str


class Compiler(NamedTuple):
    command: tuple[str, ...]
    family: str
    version: str
    identity: str  # of its content, so that moving or touching it rebuilds nothing

    def __str__(self) -> str:
        return f"{self.family} {self.version} ({' '.join(self.command)})"


def zig_for(machine: str) -> Iterator[list[str]]:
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


def find(candidates: Iterable[Sequence[str]], trial: Trial, remedy: str) -> Compiler:
    """CC if it is set, else the first candidate that works."""
    if explicit := _settings.c_compiler():
        try:
            return _taken(_prove(explicit, trial), "CC names it")
        except Unusable as problem:
            trials.watcher.weighed(" ".join(explicit), "refused", str(problem))
            raise SettingError(f"CC={' '.join(explicit)!r} {problem}. Mend it, or unset it.") from None
    refusals = []
    named = (("zig" if _is_zig(command) else command[0], command) for command in candidates)
    for name, command in named:
        try:
            compiler = _taken(_prove(command, trial), "it is the first to pass a trial build")
        except Unusable as problem:
            trials.watcher.weighed(name, "refused", str(problem))
            refusals.append(f"{name} {problem}")
        else:
            trials.watcher.unneeded(later for later, _ in named)
            return compiler
    raise CannotBuildError(f"no working C compiler: {'; '.join(refusals)}. {remedy}")


def _taken(compiler: Compiler, reason: str) -> Compiler:
    trials.watcher.weighed(str(compiler), "taken", reason)
    return compiler


def _prove(words: Sequence[str], trial: Trial) -> Compiler:
    """A passed trial is remembered for as long as the programs' files stay as they are."""
    first = shutil.which(words[0])
    if first is None:
        raise Unusable("was not found")
    command = (str(Path(first).absolute()), *words[1:])
    programs = wrappers.programs_in(command)
    key = key_of("c", command, trials.stamps(programs), trial.flags)

    def holds(answer: dict[str, Any]) -> bool:
        return bool(answer["stamps"] == wrappers.stamps(programs, answer["behind"]))

    answer = trials.remembered(key, lambda folder: _try(command, programs, trial, folder), holds)
    return Compiler(command, answer["family"], answer["version"], answer["identity"])


def _identify(listing: str, machine_macro: str) -> tuple[str, str]:
    """A compiler's family and version, from its macros."""
    macros = dict(re.findall(r"^#define (\w+) ?(\S*)", listing, re.MULTILINE))
    if "__clang__" in macros:
        family, numbers = "clang", ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
    elif "__GNUC__" in macros:
        family, numbers = "gcc", ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")
    else:
        raise Unusable("is neither gcc nor clang")
    version = [macros.get(name, "0")[:20] for name in numbers]
    if not version[0].isdecimal() or int(version[0]) < _OLDEST[family]:
        raise Unusable(f"is {family} {version[0]}, and {_OLDEST[family]} or later is needed")
    if machine_macro not in macros:
        raise Unusable(f"does not compile for {machine_macro.strip('_')}")
    if "__FAST_MATH__" in macros:  # such a library also switches denormals off for the whole process
        raise Unusable("turns on -ffast-math, which would make kernels wrong")
    return family, ".".join(version)


def _try(command: tuple[str, ...], programs: list[Path], trial: Trial, folder: Path) -> dict[str, Any]:
    for name, text in trial.files().items():
        (folder / name).write_text(text, encoding="utf-8")
    listing = trials.output([*command, "-dM", "-E", "-x", "c", os.devnull], folder, "does not answer as a C compiler")
    family, version = _identify(listing, trial.machine_macro)
    behind = wrappers.behind(programs, trials.output([*command, "-v"], folder, None))
    stamps = wrappers.stamps(programs, behind)
    build = [*command, *spelt_for(command, trial.flags), "trial.c", "-o", "trial.so", *trial.libraries]
    trials.output(build, folder, "fails a trial build", seconds=_ZIG_SECONDS if _is_zig(command) else None)
    if not (folder / "trial.so").exists():
        raise Unusable("reports success, but writes no library")
    options = [word for word in command if word.startswith("-")]
    identity = key_of(sorted(re.findall(r"#define .*", listing)), options, wrappers.digests(programs, behind))
    return {"family": family, "version": version, "identity": identity, "behind": behind, "stamps": stamps}
