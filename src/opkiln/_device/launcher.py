"""Calls a device library: on the tensor's own device and current stream, with a workspace from the framework."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opkiln._device.opened import Opened, device_index
from opkiln._errors import DeviceError, OpkilnError
from opkiln._runtime.library import DEVICE_ERROR, NEEDS_WORKSPACE, Context, Function, Launcher

if TYPE_CHECKING:
    from opkiln._adapters import Adapter
    from opkiln._device.builder import DeviceOpBuilder

_ERROR_SIZE = 1024


class LauncherWithWorkspace(Launcher):
    absent_address = 0

    def __init__(self, backend: type[DeviceOpBuilder], adapter: Adapter, device: str, cores: int) -> None:
        self._backend = backend
        self._adapter = adapter
        self._device = device
        self._index = device_index(device)
        self._cores = cores

    def _call(self, function: Function, count: Any, items: Any, stream: Callable[[Context], int]) -> None:
        error = ctypes.create_string_buffer(_ERROR_SIZE)
        context = Context(ctypes.sizeof(Context), self._index, threads=self._cores, error_size=_ERROR_SIZE)
        context.error = ctypes.addressof(error)
        # Never cached, and read last: that is also what sends a framework's queued operators ahead of ours.
        context.stream = stream(context)
        status = function.call(ctypes.byref(context), count, items)
        if status == NEEDS_WORKSPACE:
            # The framework reuses this memory in stream order, so it may be freed once the launch is made.
            workspace = self._adapter.allocator((context.workspace_needed,), "uint8", self._device)()
            context.workspace, context.workspace_size = self._adapter.address(workspace), context.workspace_needed
            context.stream = stream(context)
            status = function.call(ctypes.byref(context), count, items)
        message = error.value.decode(errors="replace") if status else ""
        if status == DEVICE_ERROR:
            raise DeviceError(f"the {self._backend.backend} kernel could not be launched on {self._device}: {message}")
        if status:
            raise OpkilnError(f"a kernel refused its call: {message}")


class DeviceLauncher(LauncherWithWorkspace):
    def __init__(self, backend: type[DeviceOpBuilder], adapter: Adapter, device: str, opened: Opened) -> None:
        super().__init__(backend, adapter, device, opened.cores())
        self._opened = opened

    def launch(self, function: Function, count: Any, items: Any) -> None:
        opened = self._opened
        with opened.made_current():
            self._call(function, count, items, lambda context: opened.stream())
