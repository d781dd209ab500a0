"""Runs a stored kernel of an op's former definition, for callers that count on today's saved reductions."""

from collections.abc import Sequence
from typing import Any

from opkiln._graph.shapes import Sizes
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import Call


class SupersededCall(Call):
    """Today's definition saves what the former one did, in the same forms, and may then repeat the last form."""

    def __init__(self, arguments: Arguments, former: Call) -> None:
        super().__init__(arguments)
        self.inner = former
        self._surplus = len(self.program.saved) - len(former.program.saved)

    def forward(self, tensors: Sequence[Any], scalars: Sequence[Any], save: bool) -> list[Any]:
        outputs, arguments = self.inner.forward(tensors, scalars, save), self.arguments
        surplus = arguments.buffers[len(tensors) + len(outputs) :] if save else []
        return outputs + [
            arguments.adapter.plain_ops(arguments.device).fresh(outputs[-1], each.dtype) for each in surplus
        ]

    def reads(self, wanted: Sequence[int]) -> frozenset[int]:
        return super().reads(wanted) | self.inner.reads(wanted)

    def backward(
        self, tensors: Sequence[Any], scalars: Sequence[Any], wanted: tuple[int, ...], sizes: tuple[Sizes, ...]
    ) -> list[Any]:
        return self.inner.backward(tensors[: len(tensors) - self._surplus], scalars, wanted, sizes)
