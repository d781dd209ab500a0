"""Takes each call along its route, and remembers the plans it has made."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from opkiln._adapters import Adapter, adapter_for
from opkiln._errors import ArgumentError, DataError

if TYPE_CHECKING:
    from opkiln._builder import OpBuilder
    from opkiln._op import Op
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.calls import Call
    from opkiln._runtime.lists import Batch, Zipped
    from opkiln._runtime.routes import Router
    from opkiln._runtime.vendor import VendorCall

_MOST_PLANS = 4096
_MOST_BATCHES = 256
_MOST_ALIKE_BATCHES = 64  # of one length, as with a parameter group for each layer


def _remember(plans: dict[Any, Any], key: Hashable, plan: object, most: int) -> None:
    if len(plans) >= most:
        plans.clear()
    plans[key] = plan


class Dispatcher:
    """Calls one op. With a `builder`, every call takes that builder's kernel or raises."""

    def __init__(
        self, op: Op, builder: OpBuilder | None = None, checks_first_use: bool = False, adapter: Adapter | None = None
    ) -> None:
        self._op = op
        self._adapter = adapter
        self._checks_first_use = checks_first_use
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
        self._vendor_calls: dict[Hashable, VendorCall] = {}
        self._twins: dict[frozenset[str], Dispatcher] = {}

    @cached_property
    def router(self) -> Router:
        from opkiln._runtime.routes import Router

        return Router(self._op, self._pinned, self._checks_first_use)

    def forget_fallbacks(self) -> None:
        if "router" in vars(self):
            self.router.unavailable.clear()

    def forget_plans(self) -> None:
        self.shortcut = lambda args: None
        for plans in (self._runs, self._calls, self._batches, self._vendor_calls):
            plans.clear()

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
        return self._adapter or adapter_for(values[lead], repr(self._signature.names[lead]))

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
        if key is None and (detour := adapter._detour(self._op, values, self._pinned is not None)):
            return detour()
        if twin := self._twin(adapter, values[self._signature.lead], values):
            return twin.call((), dict(zip(self._signature.names, values, strict=True)))
        if by_vendor := self.vendor_call(adapter, values):
            return by_vendor.run(values)
        call = self.plan(adapter, values)
        run = call.entry
        vendor = self.router.vendor_for(call.arguments)
        # A vendor's op that comes first may take the next call, whose scalars differ.
        if self._calls.get(key) is call and not (vendor and vendor[1]):
            _remember(self._runs, key, run, _MOST_PLANS)
        return run(values)

    def _twin(self, adapter: Adapter, lead: Any, values: Sequence[Any]) -> Dispatcher | None:
        """For a call on a device, some of whose floats are tensors there."""
        device = adapter.device(lead)
        if device == "cpu" and not (self._pinned and self._pinned.emulated):
            return None
        if self.router.replacement(device):  # it takes numbers
            return None
        from opkiln._runtime import device_scalars

        names = device_scalars.names_on(device, self._signature, adapter, values)
        if names and names not in self._twins:
            twin = device_scalars.twin(self._op, names)
            self._twins[names] = Dispatcher(twin, self._pinned, self._checks_first_use, self._adapter)
        return self._twins.get(names)

    def vendor_call(self, adapter: Adapter, values: Sequence[Any]) -> VendorCall | None:
        """The vendor's op, if that is this item's route."""
        lead = values[self._signature.lead]
        if not adapter.owns(lead) or not self.router.vendor_op(adapter, adapter.device(lead)):
            return None
        from opkiln._runtime.arguments import Arguments
        from opkiln._runtime.vendor import VendorCall

        key = self._key(adapter.fingerprint(values), values)
        call = self._vendor_calls.get(key)
        arguments = call.arguments if call else Arguments(self._definition, adapter, values)
        if not (found := self.router.vendor_for(arguments)):
            return None
        vendor, comes_first = found
        if call is None:
            call = VendorCall(arguments, vendor)
            if key is not None:
                _remember(self._vendor_calls, key, call, _MOST_PLANS)
        if not vendor.accepts(call.named(values)):
            return None
        if not comes_first:
            if key in self._calls or not isinstance(reason := self.router.kernel(arguments), str):
                return None
            self.router.warn(f"{self._definition.name} runs as {vendor.name}, not as a generated kernel: {reason}")
        return call

    def plan(self, adapter: Adapter, values: Sequence[Any]) -> Call:
        """How to run one item, as a kernel or else as plain ops. This builds its kernel if need be."""
        from opkiln._runtime.arguments import Arguments
        from opkiln._runtime.calls import PlainCall

        key = self._key(adapter.fingerprint(values), values)
        if known := self._calls.get(key):
            return known
        arguments = Arguments(self._definition, adapter, values)
        call = PlainCall(arguments) if arguments.is_empty else self.router.route(arguments)
        if isinstance(call, str):
            # Not remembered, so that each such call heeds OPKILN_FALLBACK.
            plain = PlainCall(arguments)
            self.router.allow_fallback(call)
            return plain
        if key is not None:
            _remember(self._calls, key, call, _MOST_PLANS)
        return call

    def prepare(self, zipped: Zipped) -> Callable[[], Any]:
        """Check and build all that a call with lists needs. What is returned does the work."""
        from opkiln._runtime.calls import PlainCall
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
        first = zipped.item(0)
        adapter = self.adapter(first)
        twin = self._twin(adapter, first[signature.lead], zipped.values)
        if twin and not adapter._detour(self._op, zipped.values, self._pinned is not None):
            return twin.prepare(zipped)
        tensors = zipped.flat(signature.present(structure, "tensor"))
        key = (adapter.name, structure, zipped.listed, zipped.count)
        known = self._batches.get(key, [])
        for batch in known:
            if (addresses := batch.match(tensors)) is not None and self._keeps_its_routes(batch, adapter, zipped):
                return batch.prepare(zipped, tensors, addresses)
        if detour := adapter._detour(self._op, zipped.values, self._pinned is not None):
            return detour
        calls = [self._plan_item(adapter, zipped, number) for number in range(zipped.count)]
        if any(call.arguments.needs_gradient or call.arguments.is_staged for call in calls):
            return lambda: transposed([self._call_unplanned(tuple(zipped.item(n))) for n in range(zipped.count)])
        batch = Batch(adapter, calls, tensors)
        if all(not isinstance(call, PlainCall) or call.arguments.is_empty for call in calls):
            _remember(self._batches, key, [batch, *known][:_MOST_ALIKE_BATCHES], _MOST_BATCHES)
        return batch.prepare(zipped, tensors)

    def _keeps_its_routes(self, batch: Batch, adapter: Adapter, zipped: Zipped) -> bool:
        """Whether a vendor's op takes an item depends on the scalars too."""
        if not any(self.router.vendor_op(adapter, device) for device in batch.devices):
            return True
        return [n for n in range(zipped.count) if self.vendor_call(adapter, zipped.item(n))] == list(batch.by_vendor)

    def _plan_item(self, adapter: Adapter, zipped: Zipped, number: int) -> Call:
        try:
            values = zipped.item(number)
            return self.vendor_call(adapter, values) or self.plan(adapter, values)
        except ArgumentError as error:
            raise ArgumentError(f"at index {number} of the lists, {error}") from None
