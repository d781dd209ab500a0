"""A build backend (PEP 517) that adds prebuilt kernels to the wheel of another. docs/wheels.md is its guide."""

import sys as _sys
import tempfile as _tempfile
import zipfile as _zipfile
from collections.abc import Iterator as _Iterator
from contextlib import contextmanager as _contextmanager
from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import Any as _Any

from opkiln import _errors, _settings
from opkiln._wheel import project as _project

# prepare_metadata_for_build_wheel is not among them: the kernels change the metadata.
_PASSED_ON = (
    "build_sdist",
    "build_editable",
    "get_requires_for_build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_editable",
    "prepare_metadata_for_build_editable",
)


@_contextmanager
def _without_traceback(advice: str = "") -> _Iterator[None]:
    try:
        yield
    except _errors.OpkilnError as error:
        raise SystemExit(f"opkiln: error: {error}{advice}") from None


def _inner_backend() -> _Any:
    with _without_traceback():
        name = _project.read(_Path("pyproject.toml")).build_backend
        module, _, attributes = name.partition(":")
        try:
            backend = _import_module(module)
            for attribute in filter(None, attributes.split(".")):
                backend = getattr(backend, attribute)
        except (ImportError, AttributeError) as error:
            raise _errors.SettingError(
                f"the build backend {name} cannot be imported: {error}. Add its package to [build-system] requires."
            ) from None
        if not hasattr(backend, "build_wheel"):
            raise _errors.SettingError(f"{name} is no build backend, as it has no build_wheel. Mend build-backend.")
    return backend


def __getattr__(name: str) -> _Any:
    if name not in _PASSED_ON:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_inner_backend(), name)


def build_wheel(
    wheel_directory: str, config_settings: dict[str, _Any] | None = None, metadata_directory: str | None = None
) -> str:
    """The other backend's wheel, with the kernels that [tool.opkiln] and the environment choose."""
    from opkiln._wheel import kernels
    from opkiln._wheel.archive import Archive

    with _without_traceback():
        project = _project.read(_Path("pyproject.toml"))
        names, targets = _project.chosen_ops(project.ops), _project.chosen_targets(project.targets)
    if not names:
        return str(_inner_backend().build_wheel(wheel_directory, config_settings))
    advice = "\nWith OPKILN_BUILD_OPS=0, the package is built without kernels, and compiles them at first use."
    with _tempfile.TemporaryDirectory(prefix="opkiln-wheel-") as scratch, _without_traceback(advice):
        plain = _Path(scratch, _inner_backend().build_wheel(scratch, config_settings))
        with _zipfile.ZipFile(plain) as contents:
            contents.extractall(f"{scratch}/unpacked")
        archive = Archive.read(plain)
        ops = _imported(names, f"{scratch}/unpacked")
        archive.add(kernels.built(ops, targets, _settings.setting("OPKILN_BUILD_MACHINE")))
        return archive.write(_Path(wheel_directory)).name


def _imported(names: list[str], unpacked: str) -> list[_Any]:
    """From the wheel and not the checkout, so that the kernels match what is shipped, whatever the layout."""
    from opkiln._named_ops import find_buildable

    _sys.path[:0] = [unpacked, str(_Path.cwd())]  # the search would otherwise put the checkout first
    try:
        return [find_buildable(name) for name in names]
    except _errors.UnknownNameError as error:
        raise _errors.UnknownNameError(
            f"{error} Whatever its module imports must be in [build-system] requires."
        ) from None
