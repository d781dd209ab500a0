"""A call as any framework's autograd needs it: a forward pass that says what to keep, and a backward pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opkiln._graph.program import Program
    from opkiln._runtime.calls import Call


class Tape:
    """Picks what to keep from a forward pass, and lays it out again as `Call.backward` takes it."""

    def __init__(self, program: Program, reads: frozenset[int]) -> None:
        self._inputs, self._results = inputs, results = len(program.inputs), len(program.results)
        self._size = inputs + 2 * results + len(program.saved)
        self._slots = [n for n in range(self._size) if n in reads or n >= inputs + 2 * results]
        self._slots = [n for n in self._slots if not inputs <= n < inputs + results]
        self._sources = [n if n < inputs else n - results for n in self._slots]

    def kept(self, inputs_and_outputs: Sequence[Any]) -> list[Any]:
        return [inputs_and_outputs[n] for n in self._sources]

    def restored(self, kept: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        tensors: list[Any] = [None] * self._size
        for slot, tensor in zip(self._slots, kept, strict=True):
            tensors[slot] = tensor
        tensors[self._inputs : self._inputs + self._results] = cotangents[: self._results]
        return tensors


class Recording:
    """Serves every call with the same dtypes, shapes and strides, and holds no tensor."""

    def __init__(self, call: Call, wanted: Iterable[int]) -> None:
        self._call = call
        self.name = call.arguments.definition.name
        self.wanted = tuple(wanted)  # the positions, among the tensors, of those that get a gradient
        self.is_hand_written = call.arguments.program.gradients is not None  # so plain `results` would not give it
        self._inputs, self._results = len(call.arguments.infos), len(call.arguments.program.results)

    @cached_property
    def _tape(self) -> Tape:
        return Tape(self._call.arguments.program, self._call.reads(self.wanted))

    def narrowed(self, wanted: Iterable[int]) -> Recording:
        """For a framework that learns only later which gradients it needs."""
        return Recording(self._call, wanted)

    def results(self, tensors: Sequence[Any], scalars: Sequence[Any], *, plain: bool = False) -> list[Any]:
        """The forward pass where no backward one will follow. `plain` is as for `backward`."""
        return (self._call.plain if plain else self._call).forward(tensors, scalars, False)

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results, and the tensors to keep for `backward`."""
        outputs = self._call.forward(tensors, scalars, True)
        return outputs[: self._results], self._tape.kept((*tensors, *outputs))

    def backward(
        self, kept: Sequence[Any], cotangents: Sequence[Any], scalars: Sequence[Any], *, plain: bool = False
    ) -> list[Any]:
        """A gradient or None for each tensor. A cotangent may be None, for zeros.

        With `plain`, they are made of the framework's own ops, which it can differentiate again.
        """
        call = self._call.plain if plain else self._call
        gradients: list[Any] = [None] * self._inputs
        found = call.backward(self._tape.restored(kept, cotangents), scalars, self.wanted)
        for position, gradient in zip(self.wanted, found, strict=True):
            gradients[position] = gradient
        return gradients

    def _run(self, values: Sequence[Any]) -> Any:
        arguments = self._call.arguments
        scalars = arguments.numbers(arguments.scalars(values))
        return arguments.returned(arguments.adapter.record(self, arguments.tensors(values), scalars))
