"""Finds a C or C++ compiler for hand-written sources, and proves it by a trial with their language standard."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _settings
from opkiln._build import trials, wrappers
from opkiln._build.plan import key_of
from opkiln._errors import CannotBuildError, SettingError

_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_VERSIONS = range(25, 7, -1)


class Language(NamedTuple):
    name: str  # as -x has it
    variable: str
    gcc: str
    clang: str
    usual: str
    trial: str


C = Language("c", "CC", "gcc", "clang", "cc", "#include <stdint.h>\nint32_t trial(void) { return 0; }\n")
CXX = Language("c++", "CXX", "g++", "clang++", "c++", "#include <new>\nint *trial() { return new int; }\n")


class Host(NamedTuple):
    launcher: tuple[str, ...]
    command: tuple[str, ...]
    family: str
    version: str
    identity: str  # of its content. A launcher is no part of it
    system_dirs: list[str]


def _launcher_and_compiler(words: Sequence[str]) -> tuple[tuple[str, ...], Sequence[str]]:
    launcher = []
    while Path(words[0]).name in _LAUNCHERS and words[1:] and not words[1].startswith("-"):
        if (found := shutil.which(words[0])) is None:
            raise trials.Unusable(f"begins with {words[0]}, which was not found")
        launcher.append(str(Path(found).absolute()))
        words = words[1:]
    return tuple(launcher), words


def chosen_launcher() -> tuple[str, ...]:
    """The launcher in CXX, for a device's compiler to use too."""
    words = _settings.cxx_compiler()
    try:
        return _launcher_and_compiler(words)[0] if words else ()
    except trials.Unusable as problem:
        raise SettingError(f"CXX={' '.join(words or ())!r} {problem}. Mend it, or unset it.") from None


def _candidates(language: Language, machine: str) -> Iterator[list[str]]:
    if machine != os.uname().machine:
        yield from ([f"{machine}-linux-gnu-{language.gcc}"], [language.clang, f"--target={machine}-linux-gnu"])
        return
    yield from ([name] for name in (language.gcc, language.clang, language.usual))
    yield from ([f"{name}-{major}"] for name in (language.gcc, language.clang) for major in _VERSIONS)


def find(language: Language, standard: str | None, machine: str) -> Host:
    """CC or CXX if it is set, else the first compiler that works."""
    if explicit := _settings.command(language.variable):
        try:
            return _prove(explicit, language, standard, machine)
        except trials.Unusable as problem:
            raise SettingError(f"{language.variable}={' '.join(explicit)!r} {problem}. Mend it, or unset it.") from None
    refusals = []
    for command in _candidates(language, machine):
        try:
            if shutil.which(command[0]):
                return _prove(command, language, standard, machine)
        except trials.Unusable as problem:
            refusals.append(f"{command[0]} {problem}")
    package = language.gcc + ("" if machine == os.uname().machine else f"-{machine}-linux-gnu".replace("_", "-"))
    raise CannotBuildError(
        f"no working {language.name.upper()} compiler: {'; '.join(refusals) or 'none was found'}. "
        f"Install one (on Debian, `apt install {package}`), or set {language.variable}."
    )


def _prove(words: Sequence[str], language: Language, standard: str | None, machine: str) -> Host:
    launcher, words = _launcher_and_compiler(words)
    if (first := shutil.which(words[0])) is None:
        raise trials.Unusable("was not found")
    command = (str(Path(first).absolute()), *words[1:])
    programs = wrappers.programs_in(command)
    named = [(_settings.setting(name) or "").split(os.pathsep) for name in _SEARCH_VARIABLES]
    # A compiler leaves a folder out of its list for as long as it does not exist.
    searched = [[(each, os.access(each, os.F_OK)) for each in folders] for folders in named]
    key = key_of("sources", command, trials.stamps(programs), language.name, standard, machine, searched)

    def attempt(folder: Path) -> dict[str, Any]:
        return _try(command, programs, language, standard, machine, folder)

    def holds(answer: dict[str, Any]) -> bool:
        return bool(answer["stamps"] == wrappers.stamps(programs, answer["behind"]))

    return Host(launcher, command, **trials.remembered(key, attempt, holds)["host"])


def _try(
    command: tuple[str, ...], programs: list[Path], language: Language, standard: str | None, machine: str, folder: Path
) -> dict[str, Any]:
    listing = trials.output([*command, "-v", "-dM", "-E", "-x", language.name, os.devnull], folder, None)
    macros = dict(re.findall(r"^#define (\S+) (.*)", listing, re.MULTILINE))
    if "__clang__" in macros:
        family, numbers = "clang", ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
    elif "__GNUC__" in macros:
        family, numbers = "gcc", ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")
    else:
        raise trials.Unusable(f"does not answer as gcc or clang for {language.name.upper()}")
    version = ".".join(macros.get(name, "0") for name in numbers)
    if machine in ("x86_64", "aarch64") and f"__{machine}__" not in macros:
        raise trials.Unusable(f"does not compile for {machine}")
    (folder / "trial").write_text(language.trial)
    chosen = [f"-std={standard}"] if standard else []
    build = [*command, *chosen, "-fPIC", "-shared", "-x", language.name, "trial", "-o", "trial.so"]
    trials.output(build, folder, " ".join([f"is {family} {version}, and fails a trial build", *chosen]))
    if not (folder / "trial.so").exists():
        raise trials.Unusable("reports success, but writes no library")
    searched = listing.partition("#include <...>")[2].partition("\nEnd of search list")[0]
    options = [word for word in command if word.startswith("-")]
    behind = wrappers.behind(programs, listing)
    digests = wrappers.digests(programs, behind)
    host = {
        "family": family,
        "version": version,
        "identity": key_of(sorted(macros.items()), options, digests),
        "system_dirs": [os.path.realpath(each) for each in re.findall(r"^ (/.*)", searched, re.MULTILINE)],
    }
    return {"host": host, "behind": behind, "stamps": wrappers.stamps(programs, behind)}
