"""Decides which precompiled torch header a source can use without any change of meaning."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from opkiln._build import trials
from opkiln._build.plan import key_of
from opkiln._sources import scan
from opkiln._sources.flags import Flag
from opkiln._sources.project import Source
from opkiln._sources.torch_build import TorchBuild

_WHOLE = "torch/extension.h"
_TORCHS = ("torch/", "ATen/", "c10/")
_FOR_WINDOWS = ("NOMINMAX", "WIN32_LEAN_AND_MEAN")
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(\w*)")
_GUARD = re.compile(r"\s*#\s*(endif|pragma\s+once|(ifndef|define)\s+\w+_H(PP)?_*)\s*$")
# torch's C++ training API is much of what torch/extension.h costs, and few extensions use it.
_TRAINING = ("nn", "optim", "data")
_NAMES_TRAINING = re.compile(r"\b(nn|optim)\b|\bdata\s*::|\btorch\s*(::|/)\s*data\b|\bnamespace\s+data\b")
MISSES_TRAINING = re.compile(r"error.*(torch::(nn|optim|data)\b|'(nn|optim|data)')|FAILED: .*\.gch")


class Header(NamedTuple):
    includes: tuple[str, ...]
    flags: tuple[Flag, ...]  # those of the source that could change it
    is_lean: bool

    def files(self, torch: TorchBuild) -> dict[str, str]:
        """To write in a folder that comes before torch's on the path."""
        stand_ins = {f"torch/{name}.h": _stand_in(torch, name) for name in _TRAINING} if self.is_lean else {}
        return {"torch.h": "".join(f"#include <{name}>\n" for name in self.includes), **stand_ins}


@cache
def _stand_in(torch: TorchBuild, part: str) -> str:
    """Includes all that this part of the training API includes from elsewhere, so that only its own names go."""
    api = torch.include_dirs["torch-api"]
    inner, outer = [f"torch/{part}.h"], {}
    for name in inner:
        for _, spelt in scan.INCLUDE.findall(scan.code(scan.read(api / name))):
            included = spelt.removeprefix("torch/csrc/api/include/")
            if not re.match(rf"torch/({'|'.join(_TRAINING)})[/.]", included):
                outer[included] = f"#if __has_include(<{spelt}>)\n#include <{spelt}>\n#endif\n"
            elif included not in inner:
                inner.append(included)
    return "".join(["#pragma once\n", *outer.values(), f"namespace torch::{part} {{}}\n"])


def _noticed(macros: Sequence[str], torch: TorchBuild) -> set[str]:
    """Those that torch's, Python's or the system's headers may look at."""
    asked = sorted({name for name in macros if not name.startswith("_") and name != "NDEBUG"})

    def search(folder: Path) -> list[str]:
        found = set()
        patterns = {name.encode(): re.compile(rf"\b{re.escape(name)}\b".encode()) for name in asked}
        for file in (file for label in ("torch", "python") for file in torch.include_dirs[label].rglob("*.h")):
            text = file.read_bytes()
            found |= {name.decode() for name, word in patterns.items() if name in text and word.search(text)}
        return sorted(found)

    mentioned = trials.remembered(key_of("macros", torch.description, asked), search) if asked else []
    return {name for name in macros if name not in asked or name in mentioned}


def _opening(text: str, folder: Path | None, dirs: Sequence[Path], seen: set[Path]) -> Iterator[tuple[str, str]]:
    """The includes and macros that a source begins with, through its own headers, and then ("code", "")."""
    for line in filter(str.strip, scan.code(text).splitlines()):
        directive, name = found.groups() if (found := _DIRECTIVE.match(line)) else ("", "")
        if included := scan.INCLUDE.match(line):
            if (path := scan.resolved(included[1], included[2], folder, dirs)) is None:
                yield "include", included[2]
            elif path.resolve() not in seen:
                yield from _opening(scan.read(path), path.parent, dirs, seen | {path.resolve()})
        elif not _GUARD.match(line):
            yield ("macro", name) if directive in ("define", "undef") else ("code", "")


def _leading_includes(source: Source, dirs: Sequence[Path], torch: TorchBuild) -> tuple[str, ...]:
    """The torch headers that may be read before all else. Anything that could change them ends the run."""
    includes: list[str] = []
    macros: list[str] = []
    pending: list[str] = []
    for kind, name in _opening(source.text, source.folder, dirs, set()):
        if kind == "code":
            break
        if kind == "macro" and name not in _FOR_WINDOWS:
            pending.append(name)
        elif name.startswith(_TORCHS) and _WHOLE not in includes:
            includes.append(name)
            macros += pending
    if not includes or _noticed(macros, torch):
        return ()
    return (_WHOLE,) if _WHOLE in includes else tuple(dict.fromkeys(includes))


def header_for(source: Source, flags: Sequence[Flag], torch: TorchBuild, may_be_lean: bool) -> Header | None:
    if any(flag.option in ("-include", "-imacros") for flag in flags):
        return None
    dirs = [flag.path for flag in flags if flag.path]
    if not (includes := _leading_includes(source, dirs, torch)):
        return None
    # Every extension defines these two, and torch's headers do not look at the first.
    usual = {"TORCH_EXTENSION_NAME": False, "TORCH_API_INCLUDE_EXTENSION_H": True}
    noticed = _noticed([flag.macro for flag in flags if flag.macro and flag.macro not in usual], torch)

    def matters(flag: Flag) -> bool:
        if flag.macro:
            return usual.get(flag.macro, flag.macro in noticed)
        return not flag.path and not re.match(r"-W(?![ap],)|-fdiagnostics|-w$", flag.option)

    texts = [scan.code(source.text), *(text for _, text in scan.own_headers(source.text, source.folder, dirs))]
    is_lean = may_be_lean and not any(map(_NAMES_TRAINING.search, texts))
    has_parts = all((torch.include_dirs["torch-api"] / f"torch/{name}.h").is_file() for name in _TRAINING)
    return Header(includes, tuple(filter(matters, flags)), is_lean and has_parts)
