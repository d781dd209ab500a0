"""Calls CPU kernels: supplies their threads and their workspace."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opkiln import _machine, _settings
from opkiln._errors import DataError, OpkilnError
from opkiln._runtime.library import BAD_DATA, NEEDS_WORKSPACE, Context, Function, Launcher

_KEPT_WORKSPACE = 32 << 20  # a larger one is freed after its call
_ERROR_SIZE = 512


@cache
def _default_threads() -> int:
    return _settings.omp_threads() or _machine.usable_cores()


def thread_count() -> int:
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else _default_threads()


def _torch_parallel() -> int | None:
    """torch's OpenMP threads are still spinning after its last op, so a second pool would fight them.

    Another Python thread would get a whole team of its own, and a forked child would hang.
    """
    if threading.current_thread() is not threading.main_thread() or _machine.may_be_forked():
        return None
    folder = Path(sys.modules["torch"].__path__[0])
    return _machine.loaded_symbol(folder / "lib" / "libtorch_cpu.so", "GOMP_parallel")


class _State:
    """One Python thread's context."""

    __slots__ = ("context", "error", "reference", "workspace")

    def __init__(self, parallel: int | None) -> None:
        self.error = ctypes.create_string_buffer(_ERROR_SIZE)
        self.context = Context(size=ctypes.sizeof(Context), parallel=parallel, error_size=_ERROR_SIZE)
        self.context.error = ctypes.addressof(self.error)
        self.reference = ctypes.byref(self.context)
        self.resize(0)

    def resize(self, size: int) -> None:
        workspace = np.empty(size, np.uint8)
        self.context.workspace_size = 0
        self.workspace = workspace
        self.context.workspace, self.context.workspace_size = workspace.ctypes.data, size


class CPULauncher(Launcher):
    def __init__(self, framework: str, support: Callable[[str], int | None]) -> None:
        self._under_torch = framework == "torch"
        self._thread_count = sys.modules["torch"].get_num_threads if self._under_torch else thread_count
        self._support = support
        self.okl_scan = support("okl_scan_torch")
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._local = threading.local()

    def launch(self, function: Function, count: Any, items: Any) -> None:
        try:
            state = self._local.state
        except AttributeError:
            state = self._local.state = _State(
                (self._under_torch and _torch_parallel()) or self._support("okl_pool_parallel")
            )
        state.context.threads = self._thread_count()
        status = function.call(state.reference, count, items)
        if not status:
            return
        if status == NEEDS_WORKSPACE:
            state.resize(state.context.workspace_needed)
            status = function.call(state.reference, count, items)
            if state.workspace.size > _KEPT_WORKSPACE:
                state.resize(0)
        if status:
            message = state.error.value.decode(errors="replace")
            raise (DataError(message) if status == BAD_DATA else OpkilnError(f"a kernel refused its call: {message}"))

    def own_threads(self) -> tuple[int | None, int]:
        return self._support("okl_pool_parallel"), thread_count()

    def prepare_output(self, address: int, size: int) -> None:
        _machine.prefer_huge_pages(address, size)
