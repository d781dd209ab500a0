"""The check that a kernel must pass on the user's device, when its backend has never run on hardware."""

import contextlib

from opkiln._backend.builder import OpBuilder
from opkiln._backend.hooks import DeviceHooks
from opkiln._backend.opened import opened
from opkiln._build import notes
from opkiln._build.plan import key_of
from opkiln._errors import CannotBuildError
from opkiln._runtime.kernel_call import KernelCall

_verdicts: dict[str, str] = {}  # empty for a pass
_UNCHECKED_IN_CAPTURE = (
    "its kernel has not been checked on this device yet, and cannot be while a graph is captured. "
    "Call the op once before the capture."
)


def distrust(builder: OpBuilder, call: KernelCall) -> tuple[str, bool]:
    """Why the kernel may not be used, and whether that will stay so. There is no reason once it has passed."""
    if not isinstance(builder, DeviceHooks):
        return "", True
    arguments = call.arguments
    device = opened(type(builder), arguments.device, arguments.adapter)
    setting = device.chip(), arguments.adapter.name, sorted(builder.versions().items())  # the stream is the framework's
    variant = arguments.definition.describe(arguments.variant)
    key = key_of(call.library.entry.manifest["library_digest"], variant, *setting)
    failure = _verdicts.get(key)
    if failure is None:
        failure = next(notes.read("verdicts", key), None)
    if failure is None:
        with device.made_current():
            if device.is_capturing():
                return _UNCHECKED_IN_CAPTURE, False
            from opkiln._verify.quick import first_use_failure

            try:
                failure = first_use_failure(call) or ""
            except Exception as error:  # it may not recur, as with running out of memory, so it is not stored
                failure = f"{type(error).__name__}: {error}"
            else:
                with contextlib.suppress(OSError, CannotBuildError):
                    notes.write("verdicts", key, failure)
    _verdicts[key] = failure
    if not failure:
        return "", True
    problem = f"its kernel failed the first-use check on {arguments.device}: {failure.rstrip('.')}"
    return f"{problem}. {builder._backend.what_to_send} `opkiln cache prune` forgets this result.", True
