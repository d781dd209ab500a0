"""Chooses a call's route: a hand-written or generated kernel, the vendor's fused op, or plain framework ops."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING

from opkiln import _registry, _settings
from opkiln._builder import OpBuilder, builder_for
from opkiln._errors import (
    ArgumentError,
    BuildError,
    CannotBuildError,
    FallbackError,
    FallbackWarning,
    OpNotImplementedError,
    UnknownNameError,
)
from opkiln._runtime.kernel_call import KernelCall

if TYPE_CHECKING:
    from opkiln._adapters import Adapter
    from opkiln._op import Op
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.calls import Call
    from opkiln._runtime.vendor import VendorOp
    from opkiln._sources.replacement import Replacement

_GRADIENT_UNUSED = " The framework differentiates the op's formula, and does not use its hand-written gradient."


def _callers_stack_level() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("opkiln."):
        frame, level = frame.f_back, level + 1
    return level


def _why_no_kernel(arguments: Arguments) -> str | None:
    for label, info in zip(arguments.labels, arguments.infos, strict=True):
        if info.plain_only:
            is_lost = arguments.needs_gradient and arguments.program.gradients is not None and not arguments.is_recorded
            return f"{label} {info.plain_only}." + (_GRADIENT_UNUSED if is_lost else "")
        if info.dtype == "float64":
            return f"{label} is float64, and kernels take float32, float16 or bfloat16."
    if arguments.is_staged and arguments.device != "cpu":
        return f"{arguments.adapter.name} is tracing it for {arguments.device}, and traced calls have only CPU kernels."
    return None


def _kind_of(arguments: Arguments) -> Hashable:
    return arguments.adapter.name, arguments.device, arguments.variant, arguments.is_staged


class Router:
    """For one op. With a `pinned` builder, every call takes that builder's kernel or raises."""

    def __init__(self, op: Op, pinned: OpBuilder | None, checks_first_use: bool) -> None:
        self._op = op
        self._pinned = pinned
        self._checks_first_use = checks_first_use
        self._builders: dict[tuple[str, str], OpBuilder] = {}
        self._vendor_ops: dict[str, tuple[VendorOp, bool] | None] = {}
        self.unavailable: dict[Hashable, str] = {}
        self._warned: set[str] = set()
        self.takes_hand_written = pinned is None

    def builder(self, arguments: Arguments) -> OpBuilder | str:
        """The builder to ask for a kernel, or the reason why there is none to ask."""
        if reason := _why_no_kernel(arguments):
            return reason
        device, pinned = arguments.device, self._pinned
        if pinned and not pinned._takes_tensors_on(device):
            loaded_for = (
                f"{pinned.backend} in emulation, which takes host tensors" if pinned.emulated else pinned.backend
            )
            raise ArgumentError(f"{arguments.labels[0]} is on {device}, but the op was loaded for {loaded_for}.")
        if pinned and pinned.emulated and arguments.is_staged:
            return "an emulator cannot be called from a framework's compiled code."
        if reason := self.unavailable.get(_kind_of(arguments)):
            return reason
        key = arguments.adapter.name, device
        if key not in self._builders:
            backend = _registry.backend_for_device(device)
            try:
                builder = (pinned or builder_for(self._op, backend))._for_device(device, arguments.adapter)
            except (UnknownNameError, OpNotImplementedError) as error:  # a chip that is too new, or has no stream
                if pinned:
                    raise
                return str(error)
            self._builders[key] = builder._or_not_implemented()
        return self._builders[key]

    def replacement(self, device: str) -> Replacement | None:
        replacements = self._op._replacements
        return (
            replacements.get(_registry.backend_for_device(device)) if replacements and self.takes_hand_written else None
        )

    def hand_written(self, arguments: Arguments) -> Replacement | None:
        """The user's own kernel, if it takes this call."""
        replacement = None if arguments.is_staged else self.replacement(arguments.device)
        return replacement if replacement and not _why_no_kernel(arguments) and replacement.accepts(arguments) else None

    def route(self, arguments: Arguments) -> Call | str:
        if (replacement := self.hand_written(arguments)) is None:
            return self.kernel(arguments)
        from opkiln._sources.replacement import HandWrittenCall

        call = HandWrittenCall(arguments, replacement, self)
        if arguments.needs_gradient:  # autograd asks at once what the backward pass reads
            call.generated()
        return call

    def kernel(self, arguments: Arguments) -> Call | str:
        """The call's kernel, built and checked if need be, or the reason why it has none."""
        builder = self.builder(arguments)
        if isinstance(builder, str):
            return builder
        try:
            library = builder._library(self._op, arguments.variant)
            launcher = builder._launcher(arguments.adapter, arguments.device)
            if arguments.is_staged:
                from opkiln._runtime.staging import StagedCall

                return StagedCall(arguments, library, launcher, self.allow_fallback)
        except (BuildError, OpNotImplementedError) as error:
            was_tried = not isinstance(error, CannotBuildError | OpNotImplementedError)
            if self._pinned or (was_tried and builder.run_on_hardware):
                raise
            reason = f"{error}\n{builder._what_to_send()}" if was_tried else str(error)
        else:
            reason, lasts = builder._distrust(self._op, library, arguments) if self._checks_first_use else ("", False)
            if not reason:
                return KernelCall(arguments, library, launcher)
            if not lasts:
                return reason
        self.unavailable[_kind_of(arguments)] = reason
        return reason

    def vendor_op(self, adapter: Adapter, device: str) -> tuple[VendorOp, bool] | None:
        """The vendor's op for that device, and whether its backend puts it first."""
        if adapter.name != "torch":  # they are operators of the vendors' torch packages
            return None
        if device not in self._vendor_ops:
            backend = None if self._pinned else _registry.load(_registry.BACKENDS, _registry.backend_for_device(device))
            vendor = backend and backend.vendor_op(self._op)
            self._vendor_ops[device] = (vendor, backend.vendor_ops_first) if backend and vendor else None
        return self._vendor_ops[device]

    def vendor_for(self, arguments: Arguments) -> tuple[VendorOp, bool] | None:
        """The same for a call, with the user's preference taken into account."""
        found = (
            None
            if arguments.is_empty or _why_no_kernel(arguments)
            else self.vendor_op(arguments.adapter, arguments.device)
        )
        if found and self.hand_written(arguments):
            return None
        return found and (found[0], found[1] and not _settings.prefer_generated())

    def allow_fallback(self, reason: str) -> None:
        name = self._op.__name__
        if self._pinned:
            raise FallbackError(f"{name} has no kernel for this call, and a loaded op never falls back: {reason}")
        if not _settings.fallback_allowed():
            raise FallbackError(f"{name} has no kernel for this call, and OPKILN_FALLBACK=0 is set: {reason}")
        self.warn(f"{name} runs as plain framework ops, which is slower: {reason}")

    def warn(self, message: str) -> None:
        if message not in self._warned:
            warnings.warn(message, FallbackWarning, stacklevel=_callers_stack_level())
            self._warned.add(message)
