"""Decides which precompiled torch header a source can use without any change of meaning."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from opkiln._build import trials
from opkiln._build.plan import key_of
from opkiln._sources import depfiles, scan
from opkiln._sources.flags import Flag
from opkiln._sources.project import Source
from opkiln._sources.tools import Compiler
from opkiln._sources.torch_build import TorchBuild

_WHOLE = "torch/extension.h"
_TORCHS = ("torch/", "ATen/", "c10/")
_FOR_WINDOWS = ("NOMINMAX", "WIN32_LEAN_AND_MEAN")
_HARMLESS = re.compile(r"-W(?![ap],)|-fdiagnostics|-w$|-DTORCH_EXTENSION_NAME=")
_ALWAYS_DEFINED = "TORCH_API_INCLUDE_EXTENSION_H"
_LISTING_SECONDS = 300
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(\w*)")
_GUARD = re.compile(r"\s*#\s*(endif|pragma\s+once|(ifndef|define)\s+\w+_H(PP)?_*)\s*$")
# These parts of torch's C++ API are much of what torch/extension.h costs, and few extensions use them.
_RARE_PARTS = ("nn", "optim", "data", "jit", "serialize", "autograd")
_RARE_HEADER = re.compile(rf"torch/({'|'.join(_RARE_PARTS)})[/.]")
_BEHIND_THEM = re.compile(r"torch/csrc/(jit/|autograd/(autograd|custom_function))")
_NAMES_A_RARE_PART = re.compile(
    r"\b(nn|optim|jit|serialize|autograd|CustomClassHolder|Dispatcher|RegisterOperators)\b"
    r"|\btorch\s*(::|/)\s*(data|save|load|class_|python\s*::)\b"
)


class Header(NamedTuple):
    includes: tuple[str, ...]
    flags: tuple[Flag, ...]  # those of the source that could change it
    is_lean: bool

    def files(self, torch: TorchBuild) -> dict[str, str]:
        """To write in a folder that comes before torch's on the path."""
        # All that torch/python.h itself declares is for binding a torch::nn::Module.
        present = [
            name for name in (*_RARE_PARTS, "python") if (torch.include_dirs["torch-api"] / f"torch/{name}.h").is_file()
        ]
        stand_ins = {f"torch/{name}.h": _stand_in(torch, name) for name in present if self.is_lean}
        return {"torch.h": _including(self.includes), **stand_ins}


def _including(names: Sequence[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in names)


@cache
def _stand_in(torch: TorchBuild, part: str) -> str:
    """Only what that part includes from elsewhere. The registration of operators comes with the rest, and stays."""
    api = torch.include_dirs["torch-api"]
    inner, outer = [f"torch/{part}.h"], ["torch/library.h"]
    for name in inner:
        for _, spelt in scan.INCLUDE.findall(scan.code(scan.read(api / name))):
            included = spelt.removeprefix("torch/csrc/api/include/")
            if _RARE_HEADER.match(included):
                inner += [included] * (included not in inner)
            elif not _BEHIND_THEM.match(included):
                outer.append(spelt)
    lines = (f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n" for name in dict.fromkeys(outer))
    return "#pragma once\n" + "".join(lines)


def _mentioned(macros: Sequence[str], includes: Sequence[str], command: Sequence[str], torch: TorchBuild) -> list[str]:
    """Those macros that occur in a header which the command reads for these includes."""

    def files(folder: Path) -> list[str]:
        (folder / "torch.cpp").write_text(_including(includes))
        trials.output([*command, "-M", "-MF", "torch.d", "torch.cpp"], folder, "fails", seconds=_LISTING_SECONDS)
        return depfiles.reported(folder / "torch.d", folder)

    def search(folder: Path) -> list[str]:
        found = set()
        for file in trials.remembered(key_of("listing", identity), files):
            text = scan.read(Path(file))
            found |= {name for name in macros if name in text and re.search(rf"\b{name}\b", scan.code(text))}
        return sorted(found)

    identity = [torch.description, trials.stamps(command[:1]), command, includes]
    return list(trials.remembered(key_of("macros", identity, macros), search)) if macros else []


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


def _leading(source: Source, dirs: Sequence[Path]) -> tuple[tuple[str, ...], list[str]]:
    """The torch headers that come before any code, and the macros that the source sets before them."""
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
    return (_WHOLE,) if _WHOLE in includes else tuple(dict.fromkeys(includes)), macros


def header_for(source: Source, compiler: Compiler, torch: TorchBuild, may_be_lean: bool) -> Header | None:
    dirs = [flag.path for flag in compiler.flags if flag.path]
    includes, own_macros = _leading(source, dirs)
    if not includes or any(flag.option in ("-include", "-imacros") for flag in compiler.flags):
        return None
    flags = [flag for flag in compiler.flags if not flag.path and not _HARMLESS.match(flag.option)]
    unnoticed = {*own_macros, *(flag.macro for flag in flags if flag.macro)} - {_ALWAYS_DEFINED}
    while True:  # a macro that matters may bring in headers that look at another
        mattering = tuple(flag for flag in flags if flag.macro not in unnoticed)
        try:
            noticed = _mentioned(sorted(unnoticed), includes, compiler.words((), mattering), torch)
        except (trials.Unusable, OSError):  # the compile itself will say what is wrong
            return None
        if set(noticed) & set(own_macros):
            return None
        if not noticed:
            break
        unnoticed -= set(noticed)
    texts = [scan.code(source.text), *(text for _, text in scan.own_headers(source.text, source.folder, dirs))]
    return Header(includes, mattering, may_be_lean and not any(map(_NAMES_A_RARE_PART.search, texts)))
