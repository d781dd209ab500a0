"""A library's sources and flags, read and checked."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from opkiln._errors import ArgumentError
from opkiln._sources import flags, scan
from opkiln._sources.flags import Flag

C_SUFFIX = ".c"
CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C")
DEVICE_SUFFIXES = {".cu": "cuda", ".hip": "rocm", ".sycl": "xpu", ".asc": "npu", ".scpp": "sdaa", ".mlu": "mlu"}
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".cuh", ".inc")
_TEMPLATE = ".j2"
_NEAR_HEADERS = 16  # are searched for torch at every load, which a large template library must not slow down
_MODULE = re.compile(r"\bPYBIND11_MODULE\s*\(")
_USES_TORCH = re.compile(r"""#\s*include\s*[<"](torch|ATen|c10)/|\bTORCH_LIBRARY\w*\s*\(""")

Location = str | os.PathLike[str]


class Source(NamedTuple):
    name: str
    text: str
    folder: Path | None  # where its quoted includes are looked for
    is_written: bool = False  # into the build folder, since no file holds this text

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix

    @property
    def path(self) -> str:
        """As a command names it."""
        return str(self.folder / self.name) if self.folder and not self.is_written else f"./{self.name}"


class Request(NamedTuple):
    """What a user asks for. Relative paths start at `base`."""

    name: str
    sources: Iterable[Location | Source]
    base: Path
    context: Mapping[str, Any]
    include_dirs: Iterable[Location]
    host_flags: Iterable[str]
    device_flags: Iterable[str]
    link_flags: Iterable[str]
    kind: str | None = None  # by default, the sources tell


class Project(NamedTuple):
    name: str
    kind: str  # plain; or against torch: module, operators or program
    sources: list[Source]
    headers: list[Source]  # rendered from templates
    host_flags: list[Flag]
    device_flags: list[Flag]
    link_flags: list[Flag]

    @property
    def written(self) -> dict[str, str]:
        return {each.name: each.text for each in self.sources + self.headers if each.is_written}

    @property
    def backend(self) -> str | None:
        """The one that the sources' suffixes call for."""
        named = sorted({DEVICE_SUFFIXES[each.suffix] for each in self.sources if each.suffix in DEVICE_SUFFIXES})
        if len(named) > 1:
            raise ArgumentError(f"{self.name} has sources for {' and '.join(named)}. Build a library for each.")
        return named[0] if named else None


def listed(values: Any, what: str) -> list[Any]:
    """A lone string or path is a list of one. DeepSpeed's hooks return empty strings for nothing."""
    if values is None or isinstance(values, str | os.PathLike):
        values = [values] if values else []
    if not isinstance(values, Iterable):
        raise ArgumentError(f"{what} must be a list, not {values!r}.")
    values = sorted(values, key=str) if isinstance(values, set | frozenset) else list(values)
    for each in values:
        if not isinstance(each, str | os.PathLike | Source):
            raise ArgumentError(f"{what} must hold strings or paths, not {each!r}.")
    return [each for each in values if each != ""]


def _source(given: Location | Source, request: Request, include_dirs: Sequence[Path]) -> Source:
    if isinstance(given, Source):
        return given
    folder, name = os.path.split(given)
    flags.check_one_line(path := flags.located(request.base, folder) / name)
    if name.startswith("@"):
        raise ArgumentError(f"a compiler takes the name {name} for a file of flags. Rename it without the @.")
    try:
        text = scan.source_text(path)
    except OSError as error:
        raise ArgumentError(f"{request.name}'s source {path} cannot be read: {error.strerror}.") from None
    if path.suffix.lower() == _TEMPLATE:
        from opkiln._sources.rendering import rendered

        return Source(path.stem, rendered(path, request.context, include_dirs), path.parent, is_written=True)
    if path.suffix in _HEADER_SUFFIXES:
        raise ArgumentError(f"{path.name} is a header. Leave it out: the headers that sources include are tracked.")
    return Source(path.name, text, path.parent)


def _kind(sources: Sequence[Source], include_dirs: Sequence[Path]) -> str:
    code = "\n".join(scan.code(each.text) for each in sources)
    if _MODULE.search(code):
        return "module"
    near = (islice(scan.own_headers(each.text, each.folder, include_dirs), _NEAR_HEADERS) for each in sources)
    texts = chain([code], (text for headers in near for _, text in headers))
    return "operators" if any(map(_USES_TORCH.search, texts)) else "plain"


def _words(given: Iterable[str], what: str, kind: str, base: Path) -> list[str]:
    words = [os.fspath(each) for each in listed(given, what)]
    if kind != "plain":  # torch hands its flags to a shell, and extensions rely on that
        words = [word for each in words for word in flags.split(each)]
    return list(flags.expanded(words, base))


def _check_name(name: object, kind: str | None) -> None:
    if kind in ("operators", "program"):  # as in torch, where it only names the file
        if not (isinstance(name, str) and name.isprintable() and re.fullmatch(r"[^ /]+", name)):
            raise ArgumentError(f"an extension's name must be one word with no slash, such as my-ops, not {name!r}.")
    elif not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ArgumentError(f"a library's name must be a C identifier, such as my_ops, not {name!r}.")


def read(request: Request) -> Project:
    name, base = request.name, request.base
    _check_name(name, request.kind)
    include_dirs = [flags.located(base, each) for each in listed(request.include_dirs, "the include folders")]
    files = [_source(each, request, include_dirs) for each in listed(request.sources, "the sources")]
    sources = [each for each in files if each.suffix not in _HEADER_SUFFIXES]
    if not sources:
        raise ArgumentError(f"{name} has no source to compile. Name at least one.")
    written = [each.name for each in files if each.is_written]
    if twice := next((each for each in written if written.count(each) > 1), None):
        raise ArgumentError(f"two of {name}'s templates render to {twice}. Rename one.")
    kind = request.kind or _kind(sources, include_dirs)
    includes = [Flag(("-I",), folder) for folder in include_dirs]
    return Project(
        name,
        kind,
        sources,
        [each for each in files if each.suffix in _HEADER_SUFFIXES],
        includes + flags.for_compiler(_words(request.host_flags, "the compiler flags", kind, base), base),
        includes + flags.for_compiler(_words(request.device_flags, "the device compiler's flags", kind, base), base),
        flags.for_linker(_words(request.link_flags, "the linker flags", kind, base), base),
    )
