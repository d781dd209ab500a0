"""Each op's row in torch.profiler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

is_profiling: Callable[[], bool] = partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")


def row_of(op: str) -> str:
    """What a C string cannot carry is spelt out."""
    return f"opkiln::{op}".encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def in_row(op: str, work: Callable[..., Any], *arguments: Any) -> Any:
    with torch._C._profiler._RecordFunctionFast(row_of(op)):  # record_function is an operator, which a tracer would see
        return work(*arguments)


def profiled(op: str, work: Callable[[], Any]) -> Callable[[], Any]:
    return partial(in_row, op, work) if is_profiling() else work
