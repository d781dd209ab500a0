"""Brings a built library into this process: as C functions, as torch operators, or as a Python module."""

import ctypes
import re
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from opkiln import _settings
from opkiln._build import cache, snapshots
from opkiln._build.cache import Entry
from opkiln._build.plan import key_of
from opkiln._errors import BuildError
from opkiln._sources import flags, prototypes, scan
from opkiln._sources.functions import Functions
from opkiln._sources.project import Project, Source
from opkiln._sources.prototypes import Prototype
from opkiln._sources.units import own_folders

_NAMESPACE = re.compile(r"^(?![ \t]*#).*?\bTORCH_LIBRARY(?:_EXPAND)?\s*\(\s*(\w+)", re.MULTILINE)
_MISSING = re.compile(r"(.*): cannot open shared object file: No such")
_OLD_RUNTIME = re.compile(r"(/[^:]*libstdc\+\+[^:]*): version [`'](([A-Z]+)_[\d.]+)' not found")
_MACRO_FLAG = re.compile(r"(?:^|[ ,=])(?:-D|--define-macro)[ =]?(\w+)(?:\([^)]*\))?=?(.*?)(?=[ ,]-|$)")

_Folders = Callable[[], Iterable[Path]]

_lock = threading.RLock()
_loaded: dict[tuple[str, ...], Any] = {}  # by name and digest
_namespaces: set[str] = set()


def loaded(project: Project, entry: Entry, device_type: str, folders: _Folders) -> Any:
    """`folders` may hold libraries that it needs. Raises snapshots.Changed, or the system loader's OSError."""
    # Other prototypes can compile to the same bytes.
    meaning = key_of(entry.manifest["op_key"], entry.manifest["exports"].get("prototypes"))
    key = project.name, entry.manifest["library_digest"], meaning if project.kind == "plain" else ""
    with _lock:
        if key in _loaded:
            return _loaded[key]
        if project.kind == "plain":
            handle = _with_its_needs(partial(snapshots.load, entry), folders, set())
        else:
            handle = _extension(project, entry, folders)
        if project.kind == "module":
            return _loaded.setdefault(key, _module(project.name, entry.library))
        find = _prototype_finder(project, entry)
        return _loaded.setdefault(key, Functions(project.name, entry.library, handle, find, device_type))


def _prototype_finder(project: Project, entry: Entry) -> Callable[[str], Prototype | None]:
    described = entry.manifest["exports"].get("prototypes")
    if described is None and project.kind == "plain":
        _settings.announce(
            f"an earlier opkiln built {project.name}, so its functions' types are read from the sources' text. "
            f"Build {'its wheel' if entry.wheel else 'it'} again to take them from the compiler."
        )

    def find(name: str) -> Prototype | None:
        if described and name in described:
            return prototypes.from_stored(described[name]) if described[name] else None
        may_be_elsewhere = bool(described or flags.linked_files(project.link_flags))
        texts = [each.text for each in project.sources]
        return prototypes.find(name, texts, _around_the_sources(project), may_be_elsewhere)

    return find


def _around_the_sources(project: Project) -> list[str]:
    """The user's headers, and directives that do what the flags do."""
    chosen = project.host_flags + project.device_flags
    words = " ".join([*flags.spelt(chosen), *(_settings.setting(name) or "" for name in ("CC", "CXX"))])
    lines = [f"#define {name} {body}" for name, body in _MACRO_FLAG.findall(words)]
    lines += [f'#include "{each.path}"' for each in chosen if each.path and each.path != each.folder]
    given = [Source("flags", "\n".join(lines), Path("/")), *project.headers]
    searched = own_folders(project.sources, chosen)
    included = (scan.own_headers(each.text, each.folder, searched) for each in given + project.sources)
    return [*(each.text for each in given), *dict(chain.from_iterable(included)).values()]


def _with_its_needs(open_it: Callable[[], ctypes.CDLL], folders: _Folders, supplied: set[str]) -> ctypes.CDLL:
    """A library holds no path, so that it can move. The loader is content with one of that name that is loaded."""
    while True:
        try:
            return open_it()
        except OSError as error:
            name = missing[1] if (missing := _MISSING.match(str(error))) else None
            if name is None or name in supplied or "/" in name:
                raise
            if (file := next(filter(Path.is_file, (folder / name for folder in folders())), None)) is None:
                raise
            supplied.add(name)
        _with_its_needs(partial(ctypes.CDLL, str(file)), folders, supplied)


def _namespaces_in(text: str) -> list[str]:
    """Not those in a #define, where the name is the macro's parameter."""
    return _NAMESPACE.findall(scan.without_literals(text))


def _in_place(entry: Entry) -> ctypes.CDLL:
    """Users hand an extension's path to torch.ops.load_library, and a second copy's operators would end the process."""
    try:
        return ctypes.CDLL(str(entry.library))
    except OSError as error:
        was_removed = (missing := _MISSING.match(str(error))) and missing[1] == str(entry.library)
        if was_removed or not (entry.wheel or cache.read(entry.folder)):
            raise snapshots.Changed(str(error)) from None
        raise


def _extension(project: Project, entry: Entry, folders: _Folders) -> ctypes.CDLL:
    named = [name for each in project.sources for name in _namespaces_in(each.text)]
    namespaces = {project.name if name == "TORCH_EXTENSION_NAME" else name for name in named}
    if again := sorted(namespaces & _namespaces):  # torch would end the process
        raise BuildError(
            f"{project.name} defines the operators torch.ops.{again[0]}, which another library in this process has "
            "defined already. Start a new process to load the changed one."
        )
    handle = _with_its_needs(partial(_in_place, entry), folders, set())
    _namespaces.update(namespaces)
    if project.kind == "operators":
        sys.modules["torch"].ops.loaded_libraries.add(str(entry.library.resolve()))
    return handle


def _module(name: str, file: Path) -> ModuleType:
    # pybind11 remembers a module by its full name, and Python finds the entry point by the last part.
    earlier = sum(key[0] == name for key in _loaded)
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
