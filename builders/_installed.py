"""Reads what vendors have installed. A thing that is missing, forbidden or garbled is an answer, never an error."""

import os
from functools import cache
from importlib import metadata
from pathlib import Path

# pathlib's methods raise for a path that is too long, below a folder that may not be read, or at an unknown home.


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112


def named_path(text: str) -> Path:
    """As a user writes it in a variable, where the shell may have left a tilde."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def text_of(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


@cache
def distribution_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except (metadata.PackageNotFoundError, OSError, ValueError, KeyError):
        return None
