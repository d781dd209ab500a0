"""What can be told from a source's text, before any compiler has seen it."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from opkiln._errors import ArgumentError

_COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/
    | (?P<kept> \b\d[\w.]*(?:'\w+)+ | include[ \t]*<[^>\n]*> )
    | (?P<literal> \b(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\(.*?\)(?P=fence)"
                 | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])+' )""",
    re.DOTALL | re.VERBOSE,
)
INCLUDE = re.compile(r"""^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]""", re.MULTILINE)
_HAS_INCLUDE = re.compile(r"""__has_include\s*\(\s*[<"]([^>"\n]+)""")


def read(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig", errors="surrogateescape")


def source_text(path: Path) -> str:
    text = read(path)
    if text[:2].encode(errors="surrogateescape") in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) or "\0" in text[:2]:
        raise ArgumentError(f"{path} is in UTF-16 or UTF-32, which compilers do not read. Save it as UTF-8.")
    return text


def _joined(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\\\n", "")


def code(text: str) -> str:
    """The text without its comments and line continuations."""
    return _COMMENT_OR_LITERAL.sub(lambda found: found["kept"] or found["literal"] or " ", _joined(text))


def without_literals(text: str) -> str:
    """Like `code`, with every string and character emptied."""
    return _COMMENT_OR_LITERAL.sub(lambda found: found["kept"] or ('""' if found["literal"] else " "), _joined(text))


def resolved(quote: str, name: str, folder: Path | None, include_dirs: Sequence[Path]) -> Path | None:
    """The user's file that an #include leads to, if it leads to one."""
    places = [folder, *include_dirs] if folder and quote == '"' else include_dirs
    files = (place / os.fsdecode(name.encode(errors="surrogateescape")) for place in places)
    return next((file for file in files if os.access(file, os.R_OK) and file.is_file()), None)


def own_headers(text: str, folder: Path | None, include_dirs: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Each of the user's headers that the text may include, under any conditions, with its code. Nearest first."""
    seen: set[Path] = set()
    pending = [(code(text), folder)]
    for text, folder in pending:
        for quote, name in INCLUDE.findall(text):
            if (path := resolved(quote, name, folder, include_dirs)) and path.resolve() not in seen:
                seen.add(path.resolve())
                pending.append((code(read(path)), path.parent))
                yield path, pending[-1][0]


def probed_names(text: str) -> list[str]:
    """The headers whose mere presence decides something."""
    return _HAS_INCLUDE.findall(text)
