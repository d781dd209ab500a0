"""A traced call as plain torch ops, for a graph that must hold no opkiln operator."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from opkiln._adapters.torch.plain import TorchOps
from opkiln._errors import FallbackWarning
from opkiln._graph.evaluate import Evaluator
from opkiln._graph.nodes import Node
from opkiln._graph.shapes import Shapes, Sizes
from opkiln._runtime.arguments import Arguments
from opkiln._runtime.calls import PlainCall


class _TracedOps(TorchOps):
    """Reads no value and no size, as either would be frozen into the graph."""

    def scalar(self, value: Any, dtype: str) -> Any:
        if isinstance(value, int | float):
            return super().scalar(value, dtype)
        if isinstance(value, torch.Tensor):  # torch.jit.trace's form of a size
            return value.to(self._device, getattr(torch, dtype))
        return torch.scalar_tensor(value, dtype=getattr(torch, dtype), device=self._device)

    def fresh(self, value: Any, dtype: str) -> Any:
        # Older versions of torch.export forbid a write to what `to` returns.
        return self.astype(value, dtype).clone(memory_format=torch.contiguous_format)

    def is_visibly_false(self, condition: Any) -> bool:
        return False


class _TracedEvaluator(Evaluator):
    def _compute(self, node: Node, inputs: list[Any], scalars: Sequence[float]) -> Any:
        if node.op == "require" and not torch._C._is_tracing():  # which would drop a statement with no result
            torch._assert_async(inputs[1].all(), node.attribute)
        return super()._compute(node, inputs, scalars)


class ExpandedCall(PlainCall):
    def _evaluator(self, sizes: Sequence[Sizes]) -> Evaluator:
        arguments, dtypes = self.arguments, self.arguments.variant.dtypes
        shapes, arithmetic = (
            Shapes(self.program, sizes, arguments.labels),
            "float64" if "float64" in dtypes else "float32",
        )
        return _TracedEvaluator(self.program, shapes, dtypes, _TracedOps(arguments.device), arithmetic)

    def _numbers(self, scalars: Sequence[Any]) -> list[Any]:
        ops, dtypes = _TracedOps(self.arguments.device), {"float": "float64", "int": "int64", "bool": "bool"}
        pairs = zip(scalars, self.program.scalars, strict=True)
        return [each if isinstance(each, int | float) else ops.scalar(each, dtypes[kind]) for each, kind in pairs]


def expand(arguments: Arguments, values: Sequence[Any], save: bool) -> list[Any]:
    """The results, and with `save` the saved reductions."""
    tensors = arguments.tensors(values)
    if arguments.program.gradients is not None and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        warnings.warn(
            f"{arguments.definition.name} is traced as plain torch ops, so the graph lacks its hand-written gradient. "
            "If the graph is only for inference, trace it under torch.no_grad().",
            FallbackWarning,
            stacklevel=2,
        )
    return ExpandedCall(arguments).forward(tensors, arguments.scalars(values), save)
