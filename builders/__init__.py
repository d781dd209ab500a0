"""One OpBuilder for each backend."""

from .cpu import CPUOpBuilder

__all__ = ["CPUOpBuilder"]
