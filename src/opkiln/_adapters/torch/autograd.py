"""Records a call with torch's autograd, keeping only the tensors that its backward pass will read."""

from collections.abc import Sequence
from typing import Any

import torch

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


class Recorded:
    def __init__(self, call: Call) -> None:
        self.call = call
        arguments = call.arguments
        self.wanted = tuple(position for position, info in enumerate(arguments.infos) if info.needs_gradient)
        self.tape = Tape(arguments.program, call.reads(self.wanted))
        self.results = len(arguments.program.results)

    def run(self, values: Sequence[Any]) -> Any:
        arguments = self.call.arguments
        scalars = arguments.numbers(arguments.scalars(values))
        return arguments.returned(_apply(self, scalars, *arguments.tensors(values)))


class FusedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorded: Recorded, scalars: list[float], *tensors: Any) -> tuple[Any, ...]:
        outputs = recorded.call.forward(tensors, scalars, True)
        ctx.recorded, ctx.scalars = recorded, scalars
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*recorded.tape.kept((*tensors, *outputs)))
        return tuple(outputs[: recorded.results])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        recorded: Recorded = ctx.recorded
        # With create_graph, the gradient has to be made of operations that torch can differentiate again.
        call = recorded.call.plain if torch.is_grad_enabled() else recorded.call
        found = call.backward(recorded.tape.restored(ctx.saved_tensors, cotangents), ctx.scalars, recorded.wanted)
        gradients: list[Any] = [None] * len(ctx.needs_input_grad)
        for position, gradient in zip(recorded.wanted, found, strict=True):
            gradients[2 + position] = gradient
        return tuple(gradients)


# Function.apply's own Python serves torch.func, whose calls do not come here.
_apply: Any = super(torch.autograd.Function, FusedOp).apply
