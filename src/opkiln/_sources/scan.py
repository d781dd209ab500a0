"""What can be told from a source's text, before any compiler has seen it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""", re.DOTALL)
INCLUDE = re.compile(r"""^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]""", re.MULTILINE)
_HAS_INCLUDE = re.compile(r"""__has_include\s*\(\s*[<"]([^>"\n]+)""")


def read(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig", errors="surrogateescape")


def code(text: str) -> str:
    """The text without its comments and line continuations."""
    joined = text.replace("\r\n", "\n").replace("\\\n", "")
    return _COMMENT_OR_LITERAL.sub(lambda found: found[1] or " ", joined)


def resolved(quote: str, name: str, folder: Path | None, include_dirs: Sequence[Path]) -> Path | None:
    """The user's file that an #include leads to, if it leads to one."""
    places = [folder, *include_dirs] if folder and quote == '"' else include_dirs
    return next((place / name for place in places if (place / name).is_file()), None)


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
