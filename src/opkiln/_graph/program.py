"""A traced op: the tensors that it reads, and the values that it returns or assigns."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from opkiln._dtypes import Kind
from opkiln._graph.nodes import REDUCTIONS, Graph, Node, Shape, ancestors

# A dtype's name, or the position of the tensor whose dtype is meant.
DtypeRule = str | int

BROADCAST_RESULT = (
    "the result of an inlined op is broadcast, and its hand-written gradient needs the sum over those axes first. "
    "Call that op outside this one"
)


class Form(NamedTuple):
    """How a tensor's memory maps to values of the graph.

    A tensor with several `parts` has its last axis cut into that many values: blocks, or even and
    odd elements when `paired`. A `per_row` tensor lacks the last axis, unless a tensor with axes gives it one.
    """

    shape: Shape
    parts: int = 1
    paired: bool = False
    per_row: bool = False


class Input(NamedTuple):
    name: str
    kind: Kind
    form: Form
    mutable: bool = False


class Output(NamedTuple):
    values: tuple[Node, ...]  # one for each part
    form: Form
    dtype: DtypeRule

    @property
    def kind(self) -> Kind:
        return self.values[0].kind


class Program:
    """One trace of an op, for one choice of its compile-time arguments and for any dtypes.

    `updates` and `gradients` are keyed by position in `inputs`. `gradients` are the hand-written
    ones; they may load each result's cotangent, and then each result, at the positions after `inputs`.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Input],
        scalars: Sequence[Kind],
        results: Sequence[Output],
        updates: dict[int, tuple[Node, ...]],
        gradients: dict[int, tuple[Node, ...]] | None,
        returns_tuple: bool,
    ) -> None:
        self.graph = graph
        self.inputs = tuple(inputs)
        self.scalars = tuple(scalars)
        self.results = tuple(results)
        self.updates = updates
        self.gradients = gradients
        self.returns_tuple = returns_tuple

    @cached_property
    def domain(self) -> Shape:
        """The broadcast of all tensor arguments: what a kernel iterates over."""
        domain = Shape()
        for tensor in self.inputs:
            domain = domain.joined(tensor.form.shape)
        return domain

    @cached_property
    def roots(self) -> list[Node]:
        groups = [*(result.values for result in self.results), *self.updates.values()]
        return [value for values in groups for value in values]

    @cached_property
    def differentiable(self) -> bool:
        floats = any(tensor.kind == "float" for tensor in self.inputs)
        return floats and not self.updates and any(result.kind == "float" for result in self.results)

    @cached_property
    def saved(self) -> list[Node]:
        """The reductions that a forward pass hands to its backward pass, which saves it those loops."""
        if not self.differentiable or self.gradients is not None:
            return []
        return [node for node in ancestors(self.roots) if node.op in REDUCTIONS]

    @cached_property
    def summed_shapes(self) -> set[Shape]:
        """Where one of these is broadcast, the backward pass needs a sum midway that no kernel can take."""
        gradients = [value for values in (self.gradients or {}).values() for value in values]
        return {node.shape for node in ancestors(gradients) if node.op == "sum_to"}

    def cotangent_position(self, result: int) -> int:
        return len(self.inputs) + result

    @cached_property
    def forms(self) -> list[Form]:
        """The form at each position that a load can name."""
        return [tensor.form for tensor in self.inputs] + [result.form for result in self.results] * 2

    @cached_property
    def digest(self) -> str:
        """Identifies the maths. Stored libraries are found by it, so its recipe must not change."""
        gradients = self.gradients or {}
        nodes = ancestors(self.roots + [value for values in gradients.values() for value in values])
        numbers = {node: number for number, node in enumerate(nodes)}

        def numbered(values: Sequence[Node]) -> list[int]:
            return [numbers[value] for value in values]

        def plain(value: object) -> object:
            return [plain(item) for item in value] if isinstance(value, tuple) else value

        def keyed(form: Form) -> Form:  # no kernel depends on what only a call can tell
            return form._replace(per_row=form.per_row and not form.shape.columns)

        description = [
            [plain(tensor) for tensor in self.inputs],
            list(self.scalars),
            [[node.op, node.kind, plain(node.attribute), numbered(node.inputs)] for node in nodes],
            [[numbered(result.values), plain(keyed(result.form)), result.dtype] for result in self.results],
            {position: numbered(values) for position, values in self.updates.items()},
            self.gradients is not None and {position: numbered(gradients[position]) for position in gradients},
        ]
        return hashlib.sha256(ascii(description).encode()).hexdigest()


def resolve_dtype(rule: DtypeRule, dtypes: Sequence[str]) -> str:
    return rule if isinstance(rule, str) else dtypes[rule]
