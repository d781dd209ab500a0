"""Chooses each call's route, a kernel or plain framework ops, and remembers the plans it has made."""

from __future__ import annotations

import struct
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from opkiln import _settings
from opkiln._adapters import Adapter, adapter_for
from opkiln._errors import (
    ArgumentError,
    CannotBuildError,
    DataError,
    FallbackError,
    FallbackWarning,
    OpNotImplementedError,
)

if TYPE_CHECKING:
    from opkiln._builder import OpBuilder
    from opkiln._op import Op
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.calls import Call
    from opkiln._runtime.lists import Batch, Zipped

_MOST_PLANS = 4096
_MOST_BATCHES = 256
_MOST_ALIKE_BATCHES = 64  # of one length, as with a parameter group for each layer


def _remember(plans: dict[Any, Any], key: Hashable, plan: object, most: int) -> None:
    if len(plans) >= most:
        plans.clear()
    plans[key] = plan


def _callers_stack_level() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("opkiln."):
        frame, level = frame.f_back, level + 1
    return level


class Dispatcher:
    """Calls one op. With a `builder`, every call takes that builder's kernel or raises."""

    def __init__(self, op: Op, builder: OpBuilder | None = None) -> None:
        self._op = op
        self._pinned = builder
        self._definition = op._definition
        self._signature = signature = op._definition.signature
        self._options = signature.positions(lambda parameter: parameter.role == "option")
        self._listable = signature.positions(lambda parameter: parameter.role != "option")
        self._fingerprint: Callable[[Sequence[Any]], Hashable] = lambda values: None
        self._runs: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        # A plan that runs twice in a row gets a shortcut.
        self._last_run: object = None
        self._shortcut_run: object = None
        self.shortcut: Callable[[tuple[Any, ...]], Any] = lambda args: None
        self._calls: dict[Hashable, Call] = {}
        self._batches: dict[Hashable, list[Batch]] = {}
        self._unbuildable: dict[Hashable, str] = {}
        self._warned: set[str] = set()

    def forget_fallbacks(self) -> None:
        self._unbuildable.clear()

    def _key(self, fingerprint: Hashable, values: Sequence[Any]) -> Hashable:
        if self._options and fingerprint is not None:
            return fingerprint, *[values[position] for position in self._options]
        return fingerprint

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            values = self._signature.bind(args, kwargs)
            key = self._fingerprint(values)
            key = self._key(key, values) if self._options else key
            run = self._runs.get(key)
            if run is None:
                return self._call_unplanned(values)
            if run is self._last_run and run is not self._shortcut_run and not kwargs:
                self._learn_shortcut(key, run, values, len(args))
            self._last_run = run
            return run(values)
        except (ArgumentError, DataError) as error:
            raise self.named(error) from None
        except (struct.error, OverflowError):  # a planned call does not look at its scalars' values
            self.checked(values)
            raise

    def _learn_shortcut(self, key: Hashable, run: object, values: Sequence[Any], given: int) -> None:
        from opkiln._runtime.kernel_call import KernelCall
        from opkiln._runtime.shortcut import make_shortcut

        self._shortcut_run = run
        call = self._calls.get(key)
        if isinstance(call, KernelCall) and not call.arguments.needs_gradient:
            self.shortcut = make_shortcut(call, values, given, self.named) or self.shortcut

    def named(self, error: Exception) -> Exception:
        prefix = f"{self._definition.name}: "
        return type(error)(prefix + str(error).removeprefix(prefix))

    def bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            return self._signature.bind(args, kwargs)
        except ArgumentError as error:
            raise self.named(error) from None

    def checked(self, values: Sequence[Any]) -> list[tuple[Arguments, Sequence[Any]]]:
        """The checked arguments and the values of each item of a call."""
        from opkiln._runtime.arguments import Arguments

        try:
            zipped = self.zipped(values)
            items = [zipped.item(number) for number in range(zipped.count)] if zipped else [values]
            return [(Arguments(self._definition, self.adapter(item), item), item) for item in items]
        except ArgumentError as error:
            raise self.named(error) from None

    def adapter(self, values: Sequence[Any]) -> Adapter:
        lead = self._signature.lead
        return adapter_for(values[lead], repr(self._signature.names[lead]))

    def zipped(self, values: Sequence[Any]) -> Zipped | None:
        listed = tuple(position for position in self._listable if isinstance(values[position], list | tuple))
        if not listed:
            return None
        from opkiln._runtime.lists import Zipped

        return Zipped(self._signature, values, listed)

    def _call_unplanned(self, values: tuple[Any, ...]) -> Any:
        if zipped := self.zipped(values):
            return self.prepare(zipped)()
        if self._definition.is_traced_value(values):
            return self._definition.inline(values)
        adapter = self.adapter(values)
        self._fingerprint = adapter.fingerprint
        key = self._key(adapter.fingerprint(values), values)
        if key is None and (detour := adapter.detour(self._op, values, self._pinned is not None)):
            return detour()
        call = self.plan(adapter, values)
        run = adapter.differentiable(call) if call.arguments.needs_gradient else call.run
        if self._calls.get(key) is call:
            _remember(self._runs, key, run, _MOST_PLANS)
        return run(values)

    def plan(self, adapter: Adapter, values: Sequence[Any]) -> Call:
        """How to run one item. This builds its kernel if need be."""
        from opkiln._runtime.arguments import Arguments
        from opkiln._runtime.calls import PlainCall
        from opkiln._runtime.kernel_call import KernelCall

        key = self._key(adapter.fingerprint(values), values)
        if call := self._calls.get(key):
            return call
        arguments = Arguments(self._definition, adapter, values)
        if arguments.is_empty:
            call = PlainCall(arguments)
        else:
            route = self.route(arguments)
            if not isinstance(route, str):
                try:
                    library = route._library(self._op, arguments.variant)
                    call = KernelCall(arguments, library, route._launcher(adapter.name, arguments.device))
                except (CannotBuildError, OpNotImplementedError) as error:
                    if self._pinned:
                        raise
                    route = self._unbuildable[arguments.device, arguments.variant] = str(error)
            if call is None:
                # Not remembered, so that each such call heeds OPKILN_FALLBACK.
                call = PlainCall(arguments)
                self._allow_fallback(str(route))
                return call
        if key is not None:
            _remember(self._calls, key, call, _MOST_PLANS)
        return call

    def route(self, arguments: Arguments) -> OpBuilder | str:
        """The builder to ask for a kernel, or the reason why there is none to ask."""
        from opkiln._builder import builder_for

        for label, info in zip(arguments.labels, arguments.infos, strict=True):
            if info.plain_only:
                return f"{label} {info.plain_only}."
            if info.dtype == "float64":
                return f"{label} is float64, and kernels take float32, float16 or bfloat16."
        backend = arguments.device.partition(":")[0]
        if self._pinned and self._pinned.backend != backend:
            raise ArgumentError(
                f"{arguments.labels[0]} is on {arguments.device}, but the op was loaded for {self._pinned.backend}."
            )
        unbuildable = self._unbuildable.get((arguments.device, arguments.variant))
        return self._pinned or unbuildable or builder_for(self._op, backend)

    def _allow_fallback(self, reason: str) -> None:
        name = self._definition.name
        if self._pinned:
            raise FallbackError(f"{name} has no kernel for this call, and a loaded op never falls back: {reason}")
        if not _settings.fallback_allowed():
            raise FallbackError(f"{name} has no kernel for this call, and OPKILN_FALLBACK=0 is set: {reason}")
        if reason not in self._warned:
            message = f"{name} runs as plain framework ops, which is slower: {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=_callers_stack_level())
            self._warned.add(reason)

    def prepare(self, zipped: Zipped, marked: int | None = None) -> Callable[[], Any]:
        """Check and build all that a call with lists needs. What is returned does the work.

        With `marked`, autograd hears only of the writes to that many leading InOut arguments.
        """
        from opkiln._runtime.kernel_call import KernelCall
        from opkiln._runtime.lists import Batch

        signature = self._signature
        structure = signature.structure(zipped.values)
        program = self._definition.program(structure)

        def transposed(items: list[Any]) -> Any:
            if program.returns_tuple:
                return tuple([item[number] for item in items] for number in range(len(program.results)))
            return items if program.results else None

        if not zipped.count:
            return lambda: transposed([])
        adapter = self.adapter(zipped.item(0))
        tensors = zipped.flat(signature.present(structure, "tensor"))
        key = (adapter.name, structure, zipped.listed, zipped.count)
        known = self._batches.get(key, [])
        for batch in known:
            if (addresses := batch.match(tensors)) is not None:
                return batch.prepare(zipped, tensors, addresses, marked)
        if detour := adapter.detour(self._op, zipped.values, self._pinned is not None):
            return detour
        calls = [self._plan_item(adapter, zipped, number) for number in range(zipped.count)]
        if any(call.arguments.needs_gradient for call in calls):
            return lambda: transposed([self._call_unplanned(tuple(zipped.item(n))) for n in range(zipped.count)])
        batch = Batch(adapter, calls, tensors)
        if all(isinstance(call, KernelCall) or call.arguments.is_empty for call in calls):
            _remember(self._batches, key, [batch, *known][:_MOST_ALIKE_BATCHES], _MOST_BATCHES)
        return batch.prepare(zipped, tensors, None, marked)

    def _plan_item(self, adapter: Adapter, zipped: Zipped, number: int) -> Call:
        try:
            return self.plan(adapter, zipped.item(number))
        except ArgumentError as error:
            raise ArgumentError(f"at index {number} of the lists, {error}") from None
