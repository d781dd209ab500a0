"""Renders a user's Jinja2 template."""

import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from opkiln._build.templates import jinja_environment
from opkiln._errors import BuildError
from opkiln._sources import scan


def rendered(path: Path, context: Mapping[str, Any], include_dirs: Sequence[Path]) -> str:
    templates: set[str] = set()

    def load(name: str) -> tuple[str, str, None] | None:
        """Like any other source, a template may have comments that are not UTF-8."""
        inner = Path(*jinja2.loaders.split_template_path(name))
        for file in filter(Path.is_file, (folder / inner for folder in (path.parent, *include_dirs))):
            templates.add(str(file))
            return scan.source_text(file), str(file), None
        return None

    environment = jinja_environment().overlay(loader=jinja2.FunctionLoader(load))
    try:
        text = environment.get_template(path.name).render(context)
        text.encode(errors="surrogateescape")
    except Exception as error:  # a template can call anything in its context
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename in templates]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else path
        advice = " Pass it in `context`." if isinstance(error, jinja2.UndefinedError) else ""
        problem = f"{type(error).__name__}: {error}".rstrip(".")
        raise BuildError(f"{place} cannot be rendered: {problem}.{advice}") from None
    return text
