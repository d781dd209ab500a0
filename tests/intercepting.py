"""Stands between the binder and a library, or between a backend and its compiler."""

import contextlib
import ctypes
import traceback

from opkiln._dispatch.dispatcher import by_token
from opkiln._runtime.library import Library

NEEDS_WORKSPACE, BAD_CALL = 1, 2
_WORDS = "size device stream parallel threads workspace workspace_size workspace_needed error error_size"


class Context(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _WORDS.split())


FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(Context), ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
_callbacks = []  # a kernel holds only the address


def refuse(context, status, message):
    ctypes.memmove(context[0].error, message[:500] + b"\0", len(message[:500]) + 1)
    return status


def address_of(function):
    """Of an okl_function that is written in Python."""

    def guarded(context, count, items):
        try:
            return function(context, count, items)
        except BaseException:  # ctypes would swallow it, and report success
            return refuse(context, BAD_CALL, traceback.format_exc()[-500:].encode())

    _callbacks.append(FUNCTION(guarded))
    return ctypes.cast(_callbacks[-1], ctypes.c_void_p).value


def _forget_kernels():
    for dispatcher in list(by_token.values()):
        dispatcher.table.entries.clear()
        dispatcher.router._kernels.clear()


@contextlib.contextmanager
def launching_through(hook):
    """Meanwhile every launch is `hook(function, context, count, items)`, which returns the status."""
    real = Library.address

    def address(library, symbol):
        function = FUNCTION(real(library, symbol))
        return address_of(lambda *arguments: hook(function, *arguments))

    Library.address = address
    _forget_kernels()
    try:
        yield
    finally:
        Library.address = real
        _forget_kernels()


@contextlib.contextmanager
def counted_launches():
    """Gives a list that gets the number of items in each launch."""
    counts = []

    def counting(function, context, count, items):
        if (status := function(context, count, items)) != NEEDS_WORKSPACE:
            counts.append(count)
        return status

    with launching_through(counting):
        yield counts


def with_edited_source(builder_class, edit, **members):
    """A builder whose source is `edit(builder, files)`."""

    class Editing(builder_class._backend_class):
        def render(self, source):
            return edit(self.hooks, super().render(source))

    return type(builder_class.__name__, (builder_class,), {"_backend_class": Editing, **members})
