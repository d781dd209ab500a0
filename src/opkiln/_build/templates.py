"""Reads and renders the files of opkiln.templates."""

import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opkiln._build.plan import file_digest, key_of

if TYPE_CHECKING:
    import jinja2

_CORE = Path(__file__).parent.parent


@cache
def _root() -> Path:
    from importlib import import_module

    return Path(import_module("opkiln.templates").__path__[0])


def path(name: str) -> Path:
    return _root() / name


@cache
def text(name: str) -> str:
    return path(name).read_text(encoding="utf-8")


def headers(folder: str) -> dict[str, str]:
    return {file.name: text(f"{folder}/{file.name}") for file in sorted(path(folder).glob("*.h"))}


def c_string(value: str) -> str:
    """A C literal in which nothing but letters, digits and plain punctuation stands for itself."""
    safe = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 .,:;'()_-=")
    return '"' + "".join(chr(b) if b in safe else f"\\{b:03o}" for b in value.encode(errors="replace")) + '"'


@cache
def jinja_environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(text),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c_string"] = c_string
    return environment


def render(name: str, **context: Any) -> str:
    return jinja_environment().get_template(name).render(**context)


@cache
def generator_digest(template_folders: tuple[str, ...], code_folders: tuple[Path, ...]) -> str:
    """Changes whenever the source generated for an op might: with the templates, or the code behind them."""
    folders = (_root(), *map(path, template_folders), _CORE / "_graph", _CORE / "_lowering", *code_folders)
    files = [file for folder in folders for file in sorted(each.path for each in os.scandir(folder))]
    return key_of([file_digest(file) for file in files if file.endswith((".py", ".c", ".h", ".j2"))])
