"""Finds ops, backends and framework adapters by entry point: opkiln's own like anyone else's."""

import contextlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from typing import Any

from opkiln import _settings
from opkiln._errors import OpkilnError, SettingError, UnknownNameError, suggest

OPS = "opkiln.ops"
SOURCES = "opkiln.sources"
BACKENDS = "opkiln.backends"
ADAPTERS = "opkiln.adapters"

# Naming one of these is no spelling mistake, even where no backend for it is installed.
_CHIPS = ("cpu", "cuda", "rocm", "xpu", "npu", "sdaa", "mlu")
_ALIASES = {"ascend": "npu"}


@cache
def _own() -> dict[tuple[str, str], metadata.EntryPoint]:
    try:
        return {(point.group, point.name): point for point in metadata.distribution("opkiln").entry_points}
    except metadata.PackageNotFoundError:
        raise OpkilnError("opkiln finds its parts through its package metadata: install it with pip.") from None


def _all(group: str) -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group=group)}


def names(group: str) -> list[str]:
    return sorted(_all(group))


def load(group: str, name: str) -> Any | None:
    # Scanning every installed package takes longer than loading an op, so ours is looked at first.
    point = _own().get((group, name)) or _all(group).get(name)
    if point is None:
        return None
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise OpkilnError(f"the plug-in {name!r} ({point.value}) cannot be loaded: {error}") from error


def own_adapter(framework: str) -> Any:
    """The class of one of opkiln's own."""
    return _own()[ADAPTERS, framework].load()


def catalogue_op(name: str) -> Any:
    op = load(OPS, name)
    if op is None:
        raise UnknownNameError(f"there is no op named {name!r}. {suggest(name, names(OPS))}")
    return op


def _backends() -> Iterator[tuple[str, Any]]:
    for name in names(BACKENDS):
        with contextlib.suppress(Exception):  # the report tells of a broken plug-in
            backend = load(BACKENDS, name)
            yield name, backend


@cache
def _detected() -> str:
    """The first backend that has a device. None is opened."""
    for name, backend in _backends():
        with contextlib.suppress(Exception):
            if backend.device_type != "cpu" and backend.device_count():
                return name
    return "cpu"


def backend_for_device(device: str) -> str:
    """The backend for tensors on a device such as "npu:1", whatever the default is."""
    kind = device.partition(":")[0]
    if kind == "cuda" and getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
        return "rocm"
    if kind in _CHIPS or kind == "meta":
        return kind
    return next((name for name, backend in _backends() if getattr(backend, "device_type", None) == kind), kind)


def backend_name(given: str | None) -> str:
    """The usual spelling of a backend's name; for None, this machine's default."""
    variable = None
    if given is None:
        variable, given = _settings.backend() or (None, _detected())
    name = _ALIASES.get(given.lower(), given.lower())
    if name in _CHIPS or name in names(BACKENDS):
        return name
    advice = suggest(name, {*_CHIPS, *_ALIASES, *names(BACKENDS)})
    if variable:
        raise SettingError(f"{variable}={given!r} names no backend. {advice}")
    raise UnknownNameError(f"there is no backend named {given!r}. {advice}")
