"""A planned call, and the form of it that runs as a framework's plain ops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from opkiln._graph.nodes import Node
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.recording import Recording


class Call(ABC):
    """Runs an op on any tensors with the dtypes, shapes and strides that it was planned for."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.written = list(arguments.program.updates)
        self.check_overlap: Callable[[list[int]], None] | None = None
        if self.written and not any(info.plain_only for info in arguments.infos):
            from opkiln._runtime.overlap import OverlapCheck, check_self_overlap

            for position in self.written:
                check_self_overlap(arguments.infos[position], arguments.labels[position])
            mutable = [tensor.mutable for tensor in arguments.program.inputs]
            self.check_overlap = OverlapCheck(arguments.infos, mutable, arguments.labels.__getitem__)

    def run(self, values: Sequence[Any]) -> Any:
        arguments = self.arguments
        return arguments.returned(self.forward(arguments.tensors(values), arguments.scalars(values), False))

    @cached_property
    def entry(self) -> Callable[[Sequence[Any]], Any]:
        """Like `run`, and recorded by the framework's autograd if a gradient is needed."""
        return Recording(self, self.arguments.wanted)._run if self.arguments.is_recorded else self.run

    @abstractmethod
    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        """The results, followed by the saved reductions if `save`."""

    @abstractmethod
    def backward(self, tensors: Sequence[Any], scalars: Sequence[float], wanted: tuple[int, ...]) -> list[Any]:
        """The gradients of the inputs at the `wanted` positions.

        `tensors` are the inputs, cotangents, results and saved reductions. None stands for zeros,
        and for anything that is not among `reads(wanted)`.
        """

    def reads(self, wanted: Sequence[int]) -> frozenset[int]:
        from opkiln._graph import autodiff

        reads = autodiff.backward(self.arguments.program).reads
        return frozenset().union(*(reads[position] for position in wanted))

    @cached_property
    def plain(self) -> "PlainCall":
        return PlainCall(self.arguments)


class PlainCall(Call):
    """With `reference`, it computes in float64, returns floats unrounded, and assigns nothing."""

    def __init__(self, arguments: Arguments, reference: bool = False) -> None:
        from opkiln._graph.evaluate import Evaluator
        from opkiln._graph.numpy_ops import NumPyOps

        super().__init__(arguments)
        self._reference = reference
        dtypes = arguments.variant.dtypes
        self._in_numpy = reference and not arguments.adapter.has_float64
        self._ops = ops = NumPyOps() if self._in_numpy else arguments.adapter.plain_ops(arguments.device)
        arithmetic = "float64" if reference or "float64" in dtypes else "float32"
        self._evaluator = Evaluator(arguments.program, arguments.shapes, dtypes, ops, arithmetic)

    def _assembled(self, values: dict[Node, Any], nodes: Sequence[Node], position: int) -> Any:
        buffer = self.arguments.buffers[position]
        dtype = "float64" if self._reference and nodes[0].kind == "float" else buffer.dtype
        return self._evaluator.assemble([values[node] for node in nodes], buffer.form, dtype)

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        arguments = self.arguments
        program, adapter = arguments.program, arguments.adapter
        if self.check_overlap and not self._reference:
            self.check_overlap(adapter._addresses(tensors))
        if self._in_numpy:
            tensors = [adapter.to_numpy(tensor) for tensor in tensors]
            scalars = [adapter.to_numpy(each).item() if adapter.owns(each) else each for each in scalars]
        saved = program.saved if save else []
        values = self._evaluator.run(program.roots + saved, dict(enumerate(tensors)), arguments.numbers(scalars))
        made = [result.values for result in program.results] + [(node,) for node in saved]
        outputs = [self._assembled(values, nodes, n) for n, nodes in enumerate(made, len(tensors))]
        updates = {position: self._assembled(values, nodes, position) for position, nodes in program.updates.items()}
        if self._reference:
            return outputs + list(updates.values())
        for position, value in updates.items():
            self._ops.assign(tensors[position], value)
        return outputs

    def backward(self, tensors: Sequence[Any], scalars: Sequence[float], wanted: tuple[int, ...]) -> list[Any]:
        from opkiln._graph import autodiff

        gradients = autodiff.backward(self.arguments.program).gradients
        roots = [node for position in wanted for node in gradients[position]]
        values = self._evaluator.run(roots, dict(enumerate(tensors)), self.arguments.numbers(scalars))
        return [self._assembled(values, gradients[n], n) for n in wanted]
