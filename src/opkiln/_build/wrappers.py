"""The programs behind a compiler's command, so that one which is replaced behind an unchanged wrapper is noticed."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from opkiln import _settings
from opkiln._build import trials
from opkiln._build.plan import file_digest, key_of

_LONGEST_SCRIPT = 1 << 16
_GCC_DRIVER = r"^COLLECT_GCC=(.+)$"
_CLANG_FOLDER = r"^InstalledDir: (/.*)$"
_NAMED_IN_SCRIPT = r"""(?:'(/[^'\n]+)'|"(/[^"\n]+)"|(?<![^\s=])(/[^\s;'"]+)|\bexec[ \t]+([\w.+-]+)(?!\S))"""


def programs_in(command: Sequence[str]) -> list[Path]:
    """Behind a launcher such as ccache, later words name programs too."""
    return [Path(found) for word in command if not word.startswith("-") and (found := shutil.which(word))]


def _named_by(program: str) -> list[str]:
    try:
        with Path(program).open("rb") as file:
            text = os.fsdecode(file.read(_LONGEST_SCRIPT)) if file.read(2) == b"#!" else ""
    except OSError:
        return []
    return ["".join(groups) for groups in re.findall(_NAMED_IN_SCRIPT, text.partition("\n")[2])]


def located(names: Iterable[str], beside: Path) -> list[str]:
    """Every program of those names. A wrapper such as ccache's link passes over the first on PATH."""
    places = [each for each in _settings.tool_path(beside).split(os.pathsep) if each.startswith(os.sep)]
    paths = (each for name in names for each in ([name] if os.sep in name else (f"{p}/{name}" for p in places)))
    return [each for each in paths if each.startswith(os.sep) and "\0" not in each and shutil.which(each)]


def behind(programs: list[Path], banner: str = "") -> list[str]:
    """Names and paths: what the compiler's `-v` banner calls its driver, and what wrapper scripts mention."""
    drivers = re.findall(_GCC_DRIVER, banner, re.MULTILINE)
    drivers += [f"{folder}/clang" for folder in re.findall(_CLANG_FOLDER, banner, re.MULTILINE)]
    own, beside = list(map(str, programs)), programs[0].parent
    names = [each for each in drivers if each not in own]
    if any(Path(each).name == programs[0].name for each in names):  # a link to ccache, which searches PATH
        names.append(programs[0].name)
    files = own + located(names, beside)
    for file in files:  # which grows
        new = [name for name in _named_by(file) if name not in names + own and located([name], beside)]
        names += new
        files += located(new, beside)
    return list(dict.fromkeys(names))


def stamps(programs: list[Path], names: Iterable[str]) -> str:
    """Of what is behind the programs. It is the same for any PATH that has the same files, in the same order."""
    return key_of(list(dict.fromkeys(trials.stamps(located(names, programs[0].parent)))))


def _digest(program: Path) -> str:
    try:
        return file_digest(program)
    except PermissionError:  # it may be run, but not read
        return key_of(trials.stamps([program]))


def digests(programs: list[Path], names: Iterable[str]) -> list[str]:
    """Of the programs and what is behind them, each once."""
    hidden = map(Path, located(names, programs[0].parent))
    return list(map(_digest, dict.fromkeys(each.resolve() for each in (*programs, *hidden))))
