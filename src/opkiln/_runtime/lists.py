"""Calls with lists: they zip into items, and all items that share a kernel go in one launch."""

import ctypes
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkiln._adapters import Adapter
from opkiln._errors import ArgumentError
from opkiln._language.signature import Signature
from opkiln._runtime.arguments import check_scalar
from opkiln._runtime.calls import Call
from opkiln._runtime.kernel_call import KernelCall
from opkiln._runtime.overlap import OverlapCheck
from opkiln._runtime.vendor import VendorCall, run_items

# The types that need no check. An int does: it may be too large.
_PLAIN_SCALARS = {"float": {float}, "int": {bool}, "bool": {bool}}


class Zipped:
    """A call's values, of which those at `listed` are lists of one length.

    Autograd hears of writes to the arguments at `tracked`. A caller may leave out those that no graph holds.
    """

    def __init__(self, signature: Signature, values: Sequence[Any], listed: tuple[int, ...]) -> None:
        self.values = values
        self.listed = listed
        self.tracked: Container[int] = range(len(values))
        self._names = names = signature.names
        self.count = len(values[listed[0]])
        for position in listed:
            if len(values[position]) != self.count:
                raise ArgumentError(
                    f"{names[position]!r} has {len(values[position])} entries, but {names[listed[0]]!r} has "
                    f"{self.count}. Lists in one call must have the same length."
                )

    def item(self, number: int) -> list[Any]:
        values = list(self.values)
        for position in self.listed:
            values[position] = values[position][number]
            if values[position] is None:
                raise ArgumentError(f"{self._names[position]!r} holds None.")
        return values

    def column(self, position: int) -> Sequence[Any]:
        value = self.values[position]
        return value if position in self.listed else [value] * self.count

    def flat(self, positions: Sequence[int]) -> list[Any]:
        """The columns at these positions, end to end."""
        flat: list[Any] = []
        for position in positions:
            flat += self.column(position)
        return flat


class _Launch(NamedTuple):
    call: KernelCall  # any of its items: they share function and launcher
    items: Any  # an index into the table's rows
    count: Any


class Batch:
    """Planned for some lists' dtypes, shapes and strides, and run on any that `match` gives addresses for."""

    def __init__(self, adapter: Adapter, calls: Sequence[Call], tensors: list[Any]) -> None:
        self.calls = calls
        self._adapter = adapter
        self._arguments = first = calls[0].arguments
        self._plain = [number for number, call in enumerate(calls) if not isinstance(call, KernelCall | VendorCall)]
        self.by_vendor = {number: call for number, call in enumerate(calls) if isinstance(call, VendorCall)}
        self.devices = {call.arguments.device for call in calls}
        self._kernels = [(number, call) for number, call in enumerate(calls) if isinstance(call, KernelCall)]
        self.match = adapter._matcher(tensors, self._kernels[0][1].launcher.okl_scan if self._kernels else None)
        self._table = np.zeros((len(calls), 1 + len(first.buffers) + len(first.program.scalars)), np.int64)
        groups: dict[tuple[int, int], list[tuple[int, KernelCall]]] = {}
        for number, call in self._kernels:
            self._table[number, 0] = call.layout_address
            groups.setdefault((id(call.function.call), id(call.launcher)), []).append((number, call))
        self._launches = [
            _Launch(
                group[0][1],
                slice(None) if len(group) == len(calls) else np.array([number for number, _ in group]),
                ctypes.c_int64(len(group)),
            )
            for group in groups.values()
        ]
        inputs = range(len(first.infos))
        infos = [call.arguments.infos[position] for position in inputs for call in calls]
        self._has_memory = [not info.plain_only for info in infos]
        self._check_overlap = None
        if first.program.updates and all(self._has_memory):
            mutable = [tensor.mutable for tensor in first.program.inputs for _ in calls]
            self._check_overlap = OverlapCheck(infos, mutable, self._label)
        self._disjoint_at: Any = None

    def _label(self, index: int) -> str:
        position, number = divmod(index, len(self.calls))
        return f"{self._arguments.labels[position]}[{number}]"

    def prepare(self, zipped: Zipped, tensors: list[Any], addresses: Any = None) -> Callable[[], Any]:
        """Finish the checks, and return what does the work."""
        arguments, adapter = self._arguments, self._adapter
        written = [arguments.tensor_positions[position] for position in arguments.program.updates]
        table = self._with_addresses(tensors, addresses)
        self._fill_scalars(table, zipped)
        results: list[Any] = [None] * zipped.count
        if arguments.program.results:
            for number, call in self._kernels:
                results[number] = outputs = [allocate() for allocate in call.allocators]
                table[number, 1 + len(arguments.infos) :][: len(outputs)] = adapter._addresses(outputs)

        def run() -> Any:
            for position in written:
                if position in zipped.tracked:
                    adapter.mark_written(zipped.column(position))
            for call, items, count in self._launches:
                rows = table[items]
                call.launcher.launch(call.function, count, ctypes.c_void_p(rows.ctypes.data))
            by_vendor = run_items([(call, zipped.item(number)) for number, call in self.by_vendor.items()])
            for number, outputs in zip(self.by_vendor, by_vendor, strict=True):
                results[number] = outputs
            for number in self._plain:
                values = zipped.item(number)
                results[number] = self.calls[number].forward(
                    arguments.tensors(values), arguments.scalars(values), False
                )
            if not arguments.program.results:
                return None
            return arguments.returned([list(each) for each in zip(*results, strict=True)])

        return run

    def _with_addresses(self, tensors: list[Any], found: Any) -> Any:
        adapter = self._adapter
        if found is None:
            found = [adapter._addresses([t])[0] if has else 0 for t, has in zip(tensors, self._has_memory, strict=True)]
        addresses = np.asarray(found, np.int64)
        for index in np.flatnonzero(addresses == 0).tolist():
            if self._has_memory[index]:
                adapter.check_memory(tensors[index], self._label(index))
        if self._check_overlap and not np.array_equal(addresses, self._disjoint_at):
            self._check_overlap(addresses)
            self._disjoint_at = addresses
        table = self._table.copy()
        by_argument = addresses.reshape(-1, len(table))
        table[:, 1 : 1 + len(by_argument)] = by_argument.T
        return table

    def _fill_scalars(self, table: Any, zipped: Zipped) -> None:
        arguments = self._arguments
        names, kinds = arguments.definition.signature.names, arguments.program.scalars
        for word, (position, kind) in enumerate(zip(arguments.scalar_positions, kinds, strict=True), -len(kinds)):
            values = zipped.values[position] if position in zipped.listed else [zipped.values[position]]
            if set(map(type, values)) != _PLAIN_SCALARS[kind]:
                for number, value in enumerate(values):
                    label = repr(names[position]) + (f"[{number}]" if position in zipped.listed else "")
                    check_scalar(value, kind, label, self._adapter)
                values = list(map(float if kind == "float" else int, values))
            (table.view(np.float64) if kind == "float" else table)[:, word] = values
