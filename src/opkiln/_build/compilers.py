"""Finds a C compiler: a command that says who it is through its macros, and passes a trial build."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln import _settings
from opkiln._build import folders
from opkiln._build.plan import file_digest, key_of
from opkiln._errors import BuildError, CannotBuildError, SettingError

_TRIAL_SECONDS = 30
_OLDEST = {"gcc": 9, "clang": 10}


class Trial(NamedTuple):
    """What a compiler must get through: `trial.c`, with these flags, to a library for this machine."""

    files: Mapping[str, str]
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


class _Unusable(Exception):
    pass


def find(candidates: Sequence[Sequence[str]], trial: Trial, remedy: str) -> Compiler:
    """CC if it is set, else the first candidate that works."""
    if explicit := _settings.c_compiler():
        try:
            return _prove(explicit, trial)
        except _Unusable as problem:
            raise SettingError(f"CC={' '.join(explicit)!r} {problem}. Mend it, or unset it.") from None
    refusals = []
    for command in candidates:
        try:
            return _prove(command, trial)
        except _Unusable as problem:
            refusals.append(f"{command[0]} {problem}")
    raise CannotBuildError(f"no working C compiler: {'; '.join(refusals)}. {remedy}")


def forget_trials() -> None:
    """After a failed build: a compiler can lose its linker or headers while its own file stays the same."""
    for passed in (folders.writable_root() / "compilers").glob("*.json"):
        with contextlib.suppress(OSError):
            passed.unlink()


def _prove(words: Sequence[str], trial: Trial) -> Compiler:
    """A passed trial is remembered for as long as the programs' files stay as they are."""
    first = shutil.which(words[0])
    if first is None:
        raise _Unusable("was not found")
    command = (str(Path(first).absolute()), *words[1:])
    # Behind a launcher such as ccache, later words name programs too.
    programs = [Path(found) for word in command if not word.startswith("-") and (found := shutil.which(word))]
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in map(os.stat, programs)]
    key = key_of(command, stamps, trial.flags)

    def remembered() -> Compiler | None:
        for root in folders.readable_roots():
            with contextlib.suppress(OSError, ValueError, TypeError):
                return Compiler(command, **json.loads((root / "compilers" / f"{key}.json").read_bytes()))
        return None

    if compiler := remembered():
        return compiler

    from opkiln._build import locking

    try:
        with locking.exclusive(key, "a trial library", remembered), folders.private_folder() as folder:
            if compiler := remembered():
                return compiler
            facts = _try(command, programs, trial, folder)
            (folder / "facts").write_text(json.dumps(facts))
            place = folders.writable_root() / "compilers"
            place.mkdir(exist_ok=True)
            (folder / "facts").replace(place / f"{key}.json")
            return Compiler(command, **facts)
    except OSError as error:
        raise BuildError(
            f"the compiler could not be tried: {error}. "
            f"Check the space and permissions of {folders.writable_root()}, or set OPKILN_CACHE_DIR."
        ) from error


def _try(command: tuple[str, ...], programs: list[Path], trial: Trial, folder: Path) -> dict[str, str]:
    for name, text in trial.files.items():
        (folder / name).write_text(text, encoding="utf-8")
    listing = _output(
        [*command, "-dM", "-E", "-x", "c", os.devnull], folder, "does not answer as a C compiler"
    )
    defines = sorted(line for line in listing.splitlines() if line.startswith("#define "))
    macros = {name: value for _, name, value, *_ in (f"{line} ".split(" ") for line in defines)}
    if "__clang__" in macros:
        family, numbers = "clang", ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
    elif "__GNUC__" in macros:
        family, numbers = "gcc", ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")
    else:
        raise _Unusable("is neither gcc nor clang")
    version = [macros.get(name, "0") for name in numbers]
    if not version[0].isdecimal() or int(version[0]) < _OLDEST[family]:
        raise _Unusable(f"is {family} {version[0]}, and {_OLDEST[family]} or later is needed")
    if trial.machine_macro not in macros:
        raise _Unusable(f"does not compile for {trial.machine_macro.strip('_')}")
    if "__FAST_MATH__" in macros:  # such a library also switches denormals off for the whole process
        raise _Unusable("turns on -ffast-math, which would make kernels wrong")
    build = [*command, *trial.flags, "trial.c", "-o", "trial.so", *trial.libraries]
    _output(build, folder, "fails a trial build")
    if not (folder / "trial.so").exists():
        raise _Unusable("reports success, but writes no library")
    options = [word for word in command if word.startswith("-")]
    identity = key_of(defines, options, [file_digest(program) for program in programs])
    return {"family": family, "version": ".".join(version), "identity": identity}


def _output(command: list[str], folder: Path, failure: str) -> str:
    import subprocess

    from opkiln._build.ninja import first_diagnostic, ran_out_of_space

    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=_settings.tool_environment(Path(command[0]).parent, folder),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _Unusable(f"did not finish in {_TRIAL_SECONDS} s") from None
    except OSError as error:
        raise _Unusable(f"cannot be started ({error.strerror})") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace")
        if ran_out_of_space(said):  # no fault of this compiler's, so no reason to try another
            raise OSError(first_diagnostic(said))
        raise _Unusable(f"{failure} ({first_diagnostic(said)})")
    return done.stdout.decode(errors="replace")
