"""One OpBuilder for each backend."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__all__ = [
    "CPUOpBuilder",
    "CUDAOpBuilder",
    "MLUOpBuilder",
    "NPUOpBuilder",
    "ROCmOpBuilder",
    "SDAAOpBuilder",
    "XPUOpBuilder",
]

if _TYPE_CHECKING:
    from .cpu import CPUOpBuilder
    from .cuda import CUDAOpBuilder
    from .mlu import MLUOpBuilder
    from .npu import NPUOpBuilder
    from .rocm import ROCmOpBuilder
    from .sdaa import SDAAOpBuilder
    from .xpu import XPUOpBuilder
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f".{name.removesuffix('OpBuilder').lower()}", __name__), name)
