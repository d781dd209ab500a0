"""The op catalogue. `from opkiln.ops import rms_norm` builds that op, or finds it in the cache.

Any package can add to it, through the entry point group `opkiln.ops`.
"""

import contextlib as _contextlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from opkiln import _errors, _registry, _settings
from opkiln._op import OpLike as _OpLike

if _TYPE_CHECKING:
    from opkiln._backend.builder import OpBuilder


def _is_import_statement() -> bool:
    """Whether `from opkiln.ops import ...` is what called `__getattr__`."""
    from opcode import opname

    frame = _sys._getframe(1).f_back
    return frame is not None and opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


def _builder_to_load(op: _OpLike) -> "OpBuilder":
    """Detecting devices imports every backend, which takes longer than loading a library that is there."""
    from opkiln._backend.builder import get_builder
    from opkiln._build import cache, prebuilt

    if not _settings.backend():
        with _contextlib.suppress(_errors.OpkilnError):
            on_cpu, first = get_builder(op, "cpu"), op._definitions[0]
            if prebuilt.targets(first.name, "cpu") or cache.has_entries(on_cpu._backend.recipe(first).op_key):
                return on_cpu
    return get_builder(op)


def __getattr__(name: str) -> _OpLike:
    if name == "__all__":
        return _registry.names(_registry.OPS)  # type: ignore[return-value]
    if name.startswith("_"):
        raise AttributeError(f"module 'opkiln.ops' has no attribute {name!r}")
    try:
        op: _OpLike = _registry.catalogue_op(name)
    except _errors.UnknownNameError as error:
        if _is_import_statement():  # which would replace an AttributeError, and lose the suggestion
            raise ImportError(str(error), name=__name__) from None
        raise AttributeError(str(error)) from None  # Python's protocol for a missing name, as hasattr expects

    _builder_to_load(op)._load_if_possible()
    globals()[name] = op
    return op


def __dir__() -> list[str]:
    return _registry.names(_registry.OPS)
