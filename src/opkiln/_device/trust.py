"""The check that a kernel must pass on the user's device, when its backend has never run on hardware."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opkiln._build import notes
from opkiln._build.plan import key_of
from opkiln._device.opened import opened
from opkiln._errors import CannotBuildError

if TYPE_CHECKING:
    from opkiln._device.builder import DeviceOpBuilder
    from opkiln._op import Op
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.library import Library

_verdicts: dict[str, str] = {}  # empty for a pass
_UNCHECKED_IN_CAPTURE = (
    "its kernel has not been checked on this device yet, and cannot be while a graph is captured. "
    "Call the op once before the capture."
)


def _key(builder: DeviceOpBuilder, library: Library, arguments: Arguments, chip: str) -> str:
    variant = arguments.definition.describe(arguments.variant)
    setting = chip, arguments.adapter.name, sorted(builder.versions().items())  # the stream is the framework's
    return key_of(library.entry.manifest["library_digest"], variant, *setting)


def _check(builder: DeviceOpBuilder, op: Op, arguments: Arguments) -> str:
    from opkiln._runtime.dispatch import Dispatcher
    from opkiln._selftest.quick import first_use_failure
    from opkiln._selftest.windows import WindowAdapter

    adapter = arguments.adapter if arguments.adapter.name == "torch" else WindowAdapter(arguments.adapter)
    unchecked = Dispatcher(op, builder, adapter=adapter)

    def call_with_lists(values: Sequence[Any]) -> Any:
        zipped = unchecked.zipped(values)
        assert zipped is not None
        return unchecked.prepare(zipped)()

    return first_use_failure(arguments, adapter, lambda each: unchecked.plan(adapter, each), call_with_lists) or ""


def distrust(builder: DeviceOpBuilder, op: Op, library: Library, arguments: Arguments) -> tuple[str, bool]:
    """Why the kernel may not be used, and whether that will stay so. There is no reason once it has passed."""
    device = opened(type(builder), arguments.device, arguments.adapter)
    key = _key(builder, library, arguments, device.chip())
    failure = _verdicts.get(key)
    if failure is None:
        failure = next(notes.read("verdicts", key), None)
    if failure is None:
        with device.made_current():
            if device.is_capturing():
                return _UNCHECKED_IN_CAPTURE, False
            try:
                failure = _check(builder, op, arguments)
            except Exception as error:  # it may not recur, as with running out of memory, so it is not stored
                failure = f"{type(error).__name__}: {error}"
            else:
                with contextlib.suppress(OSError, CannotBuildError):
                    notes.write("verdicts", key, failure)
    _verdicts[key] = failure
    if not failure:
        return "", True
    problem = f"its kernel failed the first-use check on {arguments.device}: {failure.rstrip('.')}"
    return f"{problem}. {builder._what_to_send()} `opkiln cache prune` forgets this result.", True
