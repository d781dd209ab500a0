"""Finds a C or C++ compiler for hand-written sources, and proves it by a trial with their language standard."""

import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _settings
from opkiln._build import compilers, trials, wrappers
from opkiln._build.compilers import CXX, C, Language
from opkiln._build.plan import key_of

_SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_VERSIONS = range(25, 7, -1)
_TRIALS = {
    C: "#include <stdint.h>\nint32_t trial(void) { return 0; }\n",
    CXX: "#include <new>\nint *trial() { return new int; }\n",
}


class Host(NamedTuple):
    launcher: tuple[str, ...]
    command: tuple[str, ...]
    family: str
    version: str
    identity: str  # of its content. A launcher is no part of it
    system_dirs: list[str]


def _launcher_and_compiler(words: Sequence[str]) -> tuple[tuple[str, ...], Sequence[str]]:
    launcher: tuple[str, ...] = ()
    while Path(words[0]).name in compilers.LAUNCHERS and words[1:] and not words[1].startswith("-"):
        launcher += trials.absolute(words[:1], f"begins with {words[0]}, which was not found")
        words = words[1:]
    return launcher, words


def chosen_launcher() -> tuple[str, ...]:
    """The launcher in CXX, for a device's compiler to use too."""
    words = _settings.command(CXX.variable) or []
    try:
        return _launcher_and_compiler(words)[0] if words else ()
    except trials.Unusable as problem:
        raise trials.bad_setting(CXX.variable, " ".join(words), problem) from None


def find(language: Language, standard: str | None, machine: str) -> Host:
    commands = language.commands(machine)
    if machine == os.uname().machine:
        commands += [[f"{name}-{major}"] for name in (language.gcc, language.clang) for major in _VERSIONS]
    installed = (command for command in commands if shutil.which(command[0]))
    remedy = f"Install one (on Debian, `apt install {language.debian_package(machine)}`), or set {language.variable}."
    host: Host = compilers.find(language, installed, partial(_prove, language, standard, machine), remedy)
    return host


def _prove(language: Language, standard: str | None, machine: str, words: Sequence[str]) -> Host:
    launcher, words = _launcher_and_compiler(words)
    command = trials.absolute(words)
    named = [(_settings.setting(name) or "").split(os.pathsep) for name in _SEARCH_VARIABLES]
    # A compiler leaves a folder out of its list for as long as it does not exist.
    searched = [[(folder, os.access(folder, os.F_OK)) for folder in folders] for folders in named]
    attempt = partial(_try, command, language, standard, machine)
    answer = compilers.remembered("sources", command, [language.name, standard, machine, searched], attempt)
    return Host(launcher, command, **answer["host"])


def _try(
    command: tuple[str, ...], language: Language, standard: str | None, machine: str, programs: list[Path], folder: Path
) -> dict[str, Any]:
    listing = trials.output([*command, "-v", "-dM", "-E", "-x", language.name, os.devnull], folder, None)
    macros = compilers.macros_in(listing)
    if_neither = f"does not answer as gcc or clang for {language.name.upper()}"
    family, version = compilers.family_and_version(macros, if_neither)
    if machine in ("x86_64", "aarch64") and f"__{machine}__" not in macros:
        raise trials.Unusable(f"does not compile for {machine}")
    (folder / "trial").write_text(_TRIALS[language])
    chosen = [f"-std={standard}"] if standard else []
    build = [*command, *chosen, "-fPIC", "-shared", "-x", language.name, "trial", "-o", "trial.so"]
    trials.build([build], folder / "trial.so", " ".join([f"is {family} {version}, and fails a trial build", *chosen]))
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
