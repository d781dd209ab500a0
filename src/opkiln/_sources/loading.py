"""Brings a built library into this process: as C functions, as torch operators, or as a Python module."""

import ctypes
import re
import sys
import threading
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from opkiln._build.cache import Entry
from opkiln._errors import BuildError
from opkiln._sources import scan
from opkiln._sources.functions import Functions
from opkiln._sources.project import Project

_NAMESPACE = re.compile(r"^(?![ \t]*#).*?\bTORCH_LIBRARY(?:_EXPAND)?\s*\(\s*(\w+)", re.MULTILINE)
_OLD_RUNTIME = re.compile(r"(/[^:]*libstdc\+\+[^:]*): version [`'](([A-Z]+)_[\d.]+)' not found")

_lock = threading.RLock()
_loaded: dict[tuple[str, str], Any] = {}  # by name and digest
_namespaces: set[str] = set()


def loaded(project: Project, entry: Entry, device_type: str) -> Any:
    """Raises OSError if the system's loader refuses the library."""
    key = project.name, entry.manifest["library_digest"]
    with _lock:
        if key not in _loaded:
            _loaded[key] = _load(project, entry.library, device_type)
        return _loaded[key]


def _namespaces_in(text: str) -> list[str]:
    """Not those in a #define, where the name is the macro's parameter."""
    return _NAMESPACE.findall(scan.code(text).replace("\\\n", " "))


def _load(project: Project, file: Path, device_type: str) -> Any:
    texts = [each.text for each in project.sources]
    named = [name for text in texts if project.kind != "plain" for name in _namespaces_in(text)]
    namespaces = {project.name if name == "TORCH_EXTENSION_NAME" else name for name in named}
    if again := sorted(namespaces & _namespaces):  # torch would end the process
        raise BuildError(
            f"{project.name} defines the operators torch.ops.{again[0]}, which another library in this process has "
            "defined already. Start a new process to load the changed one."
        )
    handle = ctypes.CDLL(str(file))
    _namespaces.update(namespaces)
    if project.kind == "module":
        return _module(project.name, file)
    if project.kind == "operators":
        sys.modules["torch"].ops.load_library(str(file))
    return Functions(project.name, file, handle, texts, device_type)


def _module(name: str, file: Path) -> ModuleType:
    # pybind11 remembers a module by its full name, and Python finds the entry point by the last part.
    earlier = sum(each == name for each, _ in _loaded)
    full_name = f"v{earlier}.{name}" if earlier else name
    loader = ExtensionFileLoader(full_name, str(file))
    spec = spec_from_file_location(full_name, file, loader=loader)
    assert spec
    try:
        module = module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        advice = " Its sources need PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), or else pass is_python_module=False."
        raise BuildError(f"{name} cannot be imported: {error}.{advice * ('PyInit_' in str(error))}") from error
    return module


def refusal(title: str, error: OSError) -> BuildError:
    if old := _OLD_RUNTIME.search(str(error)):
        held = re.findall(rb"%b_(\d+(?:\.\d+)+)" % old[3].encode(), Path(old[1]).read_bytes())
        newest = max(held, key=lambda each: tuple(map(int, each.split(b"."))), default=b"none").decode()
        return BuildError(
            f"{title} needs {old[2]}, but this process has loaded {old[1]}, which ends at {old[3]}_{newest}. "
            "Update that libstdc++ (in conda, `conda install -c conda-forge libstdcxx-ng`), "
            "or set CXX to a compiler that goes with it."
        )
    if "undefined symbol" in str(error):
        advice = "A source or a library is missing from the build."
    elif "cannot open shared object" in str(error):
        advice = "Add that library's folder to LD_LIBRARY_PATH, or to the linker flags as -Wl,-rpath,FOLDER."
    else:
        advice = "If its folder forbids running programs, set OPKILN_CACHE_DIR."
    return BuildError(f"{title} was built, but cannot be loaded: {error}. {advice}")
