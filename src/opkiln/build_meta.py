"""A build backend (PEP 517) that adds prebuilt kernels to the wheel of another. docs/wheels.md is its guide."""

import sys as _sys
import tempfile as _tempfile
import zipfile as _zipfile
from collections.abc import Callable as _Callable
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
_WITHOUT_KERNELS = "\nWith OPKILN_BUILD_OPS=0, the package is built without kernels, and compiles them at first use."
_AS_PACKAGE_DATA = (
    "\nA builder's sources and headers are read from the finished wheel, and are needed to load it. "
    "List them as package data (for setuptools, in [tool.setuptools.package-data])."
)


@_contextmanager
def _without_traceback(advice: _Callable[[Exception], str] = lambda error: "") -> _Iterator[None]:
    try:
        yield
    except _errors.OpkilnError as error:
        raise SystemExit(f"opkiln: error: {error}{advice(error)}") from None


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
    from opkiln._sources.builder import SourceBuilder
    from opkiln._wheel import kernels
    from opkiln._wheel.archive import Archive

    with _without_traceback():
        project = _project.read(_Path("pyproject.toml"))
        names, targets = _project.chosen_ops(project.ops), _project.chosen_targets(project.targets)
    if not names:
        return str(_inner_backend().build_wheel(wheel_directory, config_settings))
    with _tempfile.TemporaryDirectory(prefix="opkiln-wheel-") as scratch, _without_traceback():
        plain = _Path(scratch, _inner_backend().build_wheel(scratch, config_settings))
        with _zipfile.ZipFile(plain) as contents:
            contents.extractall(f"{scratch}/unpacked")
        archive = Archive.read(plain)
        with _without_traceback(lambda error: _WITHOUT_KERNELS * isinstance(error, _errors.UnknownNameError)):
            ops = _imported(names, f"{scratch}/unpacked")
        builders = [each for each in ops if isinstance(each, SourceBuilder)]
        with _without_traceback(lambda error: _AS_PACKAGE_DATA):
            for builder in builders:
                _check_packaged(builder, _Path(scratch))
        with _without_traceback(lambda error: _advice(error, bool(builders))):
            archive.add(kernels.built(ops, targets, _settings.setting("OPKILN_BUILD_MACHINE")))
        return archive.write(_Path(wheel_directory)).name


def _check_packaged(builder: _Any, scratch: _Path) -> None:
    """Raises if a source cannot be read. One that is read from the checkout works only for those who have that."""
    for source in builder._project().sources:
        if source.folder.is_relative_to(_Path.cwd()) and not source.folder.is_relative_to(scratch.resolve()):
            _settings.announce(
                f"{builder.name} reads {source.folder / source.name} from the checkout, and will not load without it. "
                "Make it package data, and name it by a path from the module's own file."
            )


def _advice(error: Exception, has_sources: bool) -> str:
    """Building nothing helps only where this machine is at fault: the same sources would fail for their users."""
    if not has_sources or isinstance(error, _errors.CannotBuildError | _errors.SettingError):
        return _WITHOUT_KERNELS * (not isinstance(error, _errors.TraceError))
    return _AS_PACKAGE_DATA * any(words in str(error) for words in ("No such file", "file not found"))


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
