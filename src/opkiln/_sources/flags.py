"""Takes the paths out of a user's flags, since keys hold none and commands run in another folder."""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln._errors import ArgumentError
from opkiln._sources import scan

_FOLDER_OPTIONS = ("-isystem", "-iquote", "-idirafter", "-I")
_FILE_OPTIONS = ("-include", "-imacros")
_JOINED = ("-D", "-U", "-L", "-l")
_PASSING_ON = ("-Xlinker", "-Xcompiler", "-Xclang", "-Xcudafe", "-Xptxas", "-mllvm", "--compiler-options")
_SEARCH_PATHS = ("-Wl,-rpath", "-Wl,--rpath", "-Wl,-R")
_OUTPUTS = re.compile(r"-o$|-M{1,2}D?$|-M[FTQ]|-M[GP]$|-Wp,-M")


class Flag(NamedTuple):
    """An option with its value. A folder or a file is kept apart, as `path`."""

    words: tuple[str, ...]
    path: Path | None = None

    @property
    def option(self) -> str:
        return self.words[0] if self.words else ""

    @property
    def folder(self) -> Path | None:
        """Where it makes the compiler find headers."""
        return self.path.parent if self.path and self.option in _FILE_OPTIONS else self.path

    @property
    def macro(self) -> str | None:
        return self.option[2:].partition("=")[0].partition("(")[0] if self.option.startswith(("-D", "-U")) else None


def check_one_line(word: str | Path) -> None:
    """Neither ninja nor a compiler's list of headers can hold more."""
    if re.search(r"[\n\r\0]", str(word)):
        raise ArgumentError(f"{str(word)!r} holds a line break or a null, which no build can pass on. Take it out.")


def located(base: Path, given: str | os.PathLike[str]) -> Path:
    check_one_line(base / given)
    check_one_line(path := (base / given).resolve())
    return path


def split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ArgumentError(f"the flags {text!r} cannot be split into words: {error}.") from None


def expanded(words: Iterable[str], base: Path, within: Sequence[Path] = ()) -> Iterator[str]:
    """A response file's words count as flags, so that changing them builds again."""
    for word in words:
        check_one_line(word)
        if not word.startswith("@") or not (file := located(base, word[1:])).is_file():
            yield word
        elif file in within:
            raise ArgumentError(f"the response file {file} includes itself. Take {word} out of it.")
        else:
            yield from expanded(split(scan.source_text(file)), base, [*within, file])


def _pairs(words: Sequence[str], options: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each word, or each of these options with its value, whether they are written apart or together."""
    remaining = iter(words)
    for word in remaining:
        if _OUTPUTS.match(word):
            raise ArgumentError(f"the flag {word} decides what a compiler writes, and opkiln does that. Leave it out.")
        if word in (*options, *_PASSING_ON):
            if (value := next(remaining, None)) is None:
                raise ArgumentError(f"the flag {word} needs a value after it.")
            yield word, value
        elif option := next((each for each in options if word.startswith(each) and each not in _FILE_OPTIONS), None):
            yield option, word.removeprefix(option).removeprefix("=")
        else:
            yield word, None


def _plain(option: str, value: str | None) -> Flag:
    return Flag((option,) if value is None else (option + value,) if option in _JOINED else (option, value))


def for_compiler(words: Sequence[str], base: Path) -> list[Flag]:
    flags = []
    for option, value in _pairs(words, (*_FOLDER_OPTIONS, *_FILE_OPTIONS, "-D", "-U")):
        if (value and option in _FOLDER_OPTIONS) or (value and option in _FILE_OPTIONS and (base / value).is_file()):
            flags.append(Flag((option,), located(base, value)))
        else:
            flags.append(_plain(option, value))
    return flags


def for_linker(words: Sequence[str], base: Path) -> list[Flag]:
    flags = []
    for option, value in _pairs(words, ("-L", "-l")):
        if value and option == "-L":
            flags.append(Flag((option,), base / value))
        elif not option.startswith("-") and (base / option).is_file():
            flags.append(Flag((), base / option))
        else:
            flags.append(_plain(option, value))
    return flags


def spelt(flags: Iterable[Flag]) -> list[str]:
    return [word for flag in flags for word in (*flag.words, *([str(flag.path)] if flag.path else []))]


def without_paths(flags: Iterable[Flag]) -> list[tuple[str, ...]]:
    """What goes in a key. A file counts by its name, and a folder by its place among the flags."""

    def words(flag: Flag) -> tuple[str, ...]:
        if flag.option.startswith(_SEARCH_PATHS):
            return (_SEARCH_PATHS[0],)
        return (*flag.words, flag.path.name) if flag.path and flag.option in ("", *_FILE_OPTIONS) else flag.words

    return [words(flag) for flag in flags]


def search_paths(flags: Iterable[Flag]) -> list[str]:
    """The paths that a library itself will hold."""
    return [flag.option for flag in flags if flag.option.startswith(_SEARCH_PATHS)]


def library_folders(flags: Iterable[Flag]) -> list[Path]:
    return [flag.path for flag in flags if flag.option == "-L" and flag.path]


def _libraries(option: str, folders: Sequence[Path]) -> list[Path]:
    """What -lNAME finds in these folders. Failing that, the latest libNAME.so.N: all that pip's toolkits have."""
    name = option.removeprefix("-l")
    names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
    if found := [folder / each for folder in folders for each in names if os.access(folder / each, os.R_OK)]:
        return found
    versioned = [each for folder in folders for each in folder.glob(f"{glob.escape(names[0])}.[0-9]*")]
    return sorted(versioned, key=lambda each: list(map(int, re.findall(r"\d+", each.name))), reverse=True)[:1]


def with_versioned_names(flags: Iterable[Flag], folders: Sequence[Path]) -> Iterator[Flag]:
    for flag in flags:
        found = _libraries(flag.option, folders) if flag.option.startswith("-l") else []
        yield Flag((f"-l:{found[0].name}",)) if found and ".so." in found[0].name else flag


def linked_files(flags: Sequence[Flag]) -> list[Path]:
    """The archives, objects, libraries and scripts that the flags name, or lead to in their own -L folders."""
    files = [flag.path for flag in flags if not flag.words and flag.path]
    for option in (flag.option for flag in flags if flag.option.startswith("-l")):
        files += _libraries(option, library_folders(flags))
    passed_on = [word for flag in flags if flag.option.startswith(("-Wl,", "-Xlinker")) for word in flag.words]
    pieces = [Path(piece) for word in passed_on for piece in re.split("[,=]", word) if piece.startswith("/")]
    return files + [piece for piece in pieces if os.access(piece, os.R_OK) and piece.is_file()]


def standard(flags: Iterable[Flag]) -> str | None:
    """The last language standard that they choose."""
    chosen = [flag.option.partition("=")[2] for flag in flags if flag.option.startswith(("-std=", "--std="))]
    return chosen[-1] if chosen else None
