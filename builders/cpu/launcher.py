"""The threads that CPU kernels run on."""

import sys
import threading
from functools import cache
from pathlib import Path

from opkiln import _machine, _settings
from opkiln._errors import DataError, OpkilnError, named
from opkiln._runtime.tables import BAD_DATA, Launcher


@cache
def _default_threads() -> int:
    return _settings.omp_threads() or _machine.usable_cores()


def thread_count() -> int:
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else _default_threads()


def _refusal(op: str, status: int, message: bytes) -> Exception:
    text = message.decode(errors="replace")
    return named(op, DataError(text)) if status == BAD_DATA else OpkilnError(f"a kernel refused its call: {text}")


@cache
def launcher(framework: str) -> Launcher:
    """torch's OpenMP threads are still spinning after its last op, so a second pool would fight them.

    They serve only the main thread: another would get a whole team of its own, and a forked child would hang.
    """
    if framework != "torch":
        return Launcher(_refusal, thread_count)
    torch = sys.modules["torch"]
    team = _machine.loaded_symbol(Path(torch.__path__[0]) / "lib" / "libtorch_cpu.so", "GOMP_parallel")
    if not team or _machine.may_be_forked():
        return Launcher(_refusal, torch.get_num_threads)
    return Launcher(_refusal, torch.get_num_threads, team, threading.main_thread().ident or 0)
