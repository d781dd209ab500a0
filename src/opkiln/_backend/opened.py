"""A device that kernels can be launched on. Under torch its backend knows how; under other frameworks, the adapter."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from opkiln._backend.hooks import DeviceHooks
from opkiln._errors import OpNotImplementedError
from opkiln._runtime.adapter import Adapter


class Opened(NamedTuple):
    chip: Callable[[], str]
    target: Callable[[], str]
    cores: Callable[[], int]
    made_current: Callable[[], AbstractContextManager[Any]]
    stream: Callable[[], int]
    is_capturing: Callable[[], bool]
    # Gives a function for the current device's index, if asking that is quicker than `made_current`.
    current_reader: Callable[[], Callable[[], int] | None] = lambda: None


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def opened(backend: type[DeviceHooks], device: str, adapter: Adapter | None) -> Opened:
    if adapter is None or adapter.name == "torch" or device == "cpu":  # host memory needs no framework's help
        index = device_index(device)
        return Opened(
            partial(backend.device_name, index),
            partial(backend.device_target, index),
            partial(backend.core_count, index),
            partial(backend.on_device, index),
            backend._stream_reader(index),
            backend.is_capturing,
            backend._current_reader,
        )
    seen = adapter.open_device(device)
    target, usual_cores = backend.identify(chip := seen.chip)
    if not (cores := seen.cores or usual_cores):
        raise OpNotImplementedError(f"{adapter.name} does not say how many cores {device} has.")
    return Opened(lambda: chip, lambda: target, lambda: cores, seen.made_current, seen.stream, seen.is_capturing)
