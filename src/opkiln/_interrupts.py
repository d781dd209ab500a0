"""Keeps Ctrl-C, and the signals that stop a job, from landing between writes that belong together."""

import _signal  # `signal` makes an enum of each handler, which costs more than all else here
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable
from operator import methodcaller
from signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from typing import Any

Action = Callable[[], Any]

_SIGNALS = tuple(map(int, (SIGINT, SIGTERM, SIGHUP, SIGALRM, SIGUSR1, SIGUSR2)))
_sigaction = ctypes.PyDLL(None).sigaction
_Disposition = ctypes.c_int64 * 32  # room for any platform's struct sigaction
_call = methodcaller("__call__")


def run_uninterrupted(actions: Iterable[Action]) -> None:
    """Python's handlers for the signals that arrive meanwhile run afterwards."""
    handlers: dict[int, tuple[Any, Any]] = {}
    arrived: dict[int, Any] = {}
    is_holding = True

    def hold(number: int, frame: Any) -> None:
        if is_holding:
            arrived[number] = frame
        else:
            handlers[number][0](number, frame)

    try:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := _signal.getsignal(number)):
                # A C library may have put its own handler in front of Python's, and Python would not put that back.
                _sigaction(number, None, disposition := _Disposition())
                handlers[number] = handler, disposition
                _signal.signal(number, hold)
        deque(map(_call, actions), 0)  # with no Python between them, where another thread could raise in this one
    finally:
        is_holding = False
        for number, (handler, disposition) in handlers.items():
            _signal.signal(number, handler)
            _sigaction(number, disposition, None)
        _deliver(list(arrived.items()), handlers)


def _deliver(arrived: list[tuple[int, Any]], handlers: dict[int, tuple[Any, Any]]) -> None:
    """All of them, even if one raises."""
    if arrived:
        try:
            handlers[arrived[0][0]][0](*arrived[0])
        finally:
            _deliver(arrived[1:], handlers)
