"""A library author's [tool.opkiln] table, and the environment variables that choose from it."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _registry, _settings
from opkiln._errors import SettingError, UnknownNameError, suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = ("ops", "targets", "build-backend")
_BACKEND = re.compile(r"(?!opkiln\.)\w[\w.]*(:[\w.]+)?")


class Project(NamedTuple):
    ops: list[str]
    targets: dict[str, list[str]]
    build_backend: str


def read(file: Path) -> Project:
    def refuse(problem: str) -> SettingError:
        return SettingError(f"{file.name}, [tool.opkiln]: {problem}")

    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool")
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"{file} cannot be read as TOML in UTF-8: {error}.") from None
    table = tools.get("opkiln") if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise refuse('the table is missing. Add it, with a line such as ops = ["my_package:my_op"].')
    if unknown := [key for key in table if key not in _KEYS]:
        raise refuse(f"there is no key {unknown[0]!r}. {suggest(unknown[0], _KEYS)}")
    ops, named = table.get("ops"), table.get("targets", {"cpu": []})
    backend = table.get("build-backend", "setuptools.build_meta")
    if not ops or not _is_names(ops):
        raise refuse('ops must list catalogue names or module:function, as in ops = ["my_package:my_op"].')
    if not named or not isinstance(named, dict) or not all(map(_is_names, named.values())):
        raise refuse('targets must give each backend a list, as in targets = { cpu = [], cuda = ["8.0 9.0+PTX"] }.')
    if not _is_names([backend]) or not _BACKEND.fullmatch(backend.strip()):
        raise refuse('build-backend must name the one that builds the rest, such as "hatchling.build".')
    targets: dict[str, list[str]] = {}
    for name, own in named.items():
        try:
            targets.setdefault(_registry.backend_name(name), []).extend(each.strip() for each in own)
        except UnknownNameError as error:
            raise refuse(f"in targets, {error}") from None
    return Project([name.strip() for name in ops], targets, backend.strip())


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) and each.strip() for each in value)


def chosen_ops(names: Sequence[str]) -> list[str]:
    variables = {name: f"OPKILN_BUILD_{name.rpartition(':')[2].upper()}" for name in names}
    default, switches = _settings.build_switches()
    for stray in sorted(switches.keys() - variables.values()):  # no error, as it may be meant for another package
        _settings.announce(f"{stray} names no op of this package. {suggest(stray, variables.values())}")
    return [name for name in names if switches.get(variables[name], default)]


def chosen_targets(targets: dict[str, list[str]]) -> dict[str, list[str]]:
    text = _settings.setting("OPKILN_BUILD_BACKENDS")
    if text is None:
        return targets
    try:
        backends = [_registry.backend_name(name) for name in text.replace(",", " ").split() or [text]]
    except UnknownNameError as error:
        raise SettingError(f"OPKILN_BUILD_BACKENDS={text!r}: {error}") from None
    return {backend: targets.get(backend, []) for backend in backends}
