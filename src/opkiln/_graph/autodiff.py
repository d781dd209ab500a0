"""Reverse-mode differentiation of a program, into the same graph.

An adjoint is held as contributions spread over the whole domain, which add up to the true adjoint
along the axes where its node is broadcast. That sum is taken once, when a gradient is stored, because
only the call knows which axes those are.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple
from weakref import WeakKeyDictionary

from opkiln._graph.nodes import ROW, Node, Shape, ancestors
from opkiln._graph.program import Program


class Backward(NamedTuple):
    """For each floating input, by position, values that sum to its gradient over broadcast axes."""

    gradients: dict[int, tuple[Node, ...]]
    reads: dict[int, frozenset[int]]  # the positions that each gradient loads


class _Adjoint(NamedTuple):
    """`value` where `live`, and exactly zero elsewhere, even if `value` is NaN there."""

    value: Node
    live: Node | None


_DEEPEST_FACTOR = 3
_derived: WeakKeyDictionary[Program, Backward] = WeakKeyDictionary()


def backward(program: Program) -> Backward:
    """The hand-written gradients if the op has them, and otherwise the derived ones."""
    if program not in _derived:
        graph = program.graph
        given = _Differentiator(program).run() if program.gradients is None else program.gradients
        gradients = {}
        for position, tensor in enumerate(program.inputs):
            if tensor.kind == "float":
                values = given.get(position, (graph.const(0),) * tensor.form.parts)
                level = tensor.form.shape.level
                gradients[position] = tuple(
                    graph.expand(graph.reduce("sum", value, level), tensor.form.shape) for value in values
                )
        _derived[program] = Backward(gradients, _reads(gradients))
    return _derived[program]


def _reads(gradients: dict[int, tuple[Node, ...]]) -> dict[int, frozenset[int]]:
    loads: dict[Node, frozenset[int]] = {}
    for node in ancestors(value for values in gradients.values() for value in values):
        own = frozenset(node.attribute[:1] if node.op == "load" else ())
        loads[node] = own.union(*(loads[source] for source in node.inputs))
    return {position: frozenset().union(*map(loads.__getitem__, values)) for position, values in gradients.items()}


def _is_square(node: Node) -> bool:
    return node.op == "mul" and node.inputs[0] is node.inputs[1]


def _has_factor(value: Node, level: int, depth: int) -> bool:
    """Whether some term of `value` has a factor that changes only at `level`."""
    if value.op == "mul":
        return any(each.level <= level for each in value.inputs)
    is_linear = value.op in ("add", "neg") and depth > 0
    return is_linear and any(_has_factor(each, level, depth - 1) for each in value.inputs)


class _Differentiator:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._graph = program.graph
        self._adjoints: dict[Node, list[_Adjoint]] = {}
        self._nodes = ancestors(program.roots)
        self._varying: set[Node] = set()
        for node in self._nodes:
            carries = node.kind == "float" and node.op not in ("stop_gradient", "floor", "round", "sign")
            if carries and (node.op == "load" or not self._varying.isdisjoint(node.inputs)):
                self._varying.add(node)

    def run(self) -> dict[int, tuple[Node, ...]]:
        program, graph = self._program, self._graph
        for number, result in enumerate(program.results):
            for part, value in enumerate(result.values):
                if value in self._varying:
                    cotangent = graph.load(program.cotangent_position(number), part, "float", value.shape)
                    # One of several results may go unused, and then adds nothing, not even a NaN.
                    given = graph.extent("given", Shape(1 << program.cotangent_position(number)))
                    used = graph.compare("ne", given, graph.const(0, "int")) if len(program.results) > 1 else None
                    self._send(value, _Adjoint(self._spread(cotangent, value, "count"), used))
        found: dict[tuple[int, int], Node] = {}
        for node in reversed(self._nodes):
            if node not in self._adjoints:
                continue
            adjoint = self._merged(self._adjoints.pop(node))
            if node.op == "load":
                found[node.attribute] = graph.expand(self._masked(adjoint), program.domain.at(node.level))
            else:
                for source, contribution in self._contributions(node, adjoint):
                    self._send(source, contribution)
        return {
            position: tuple(found.get((position, part), graph.const(0)) for part in range(tensor.form.parts))
            for position, tensor in enumerate(program.inputs)
        }

    def _spread(self, value: Node, over: Node, extent: str) -> Node:
        """Share `value` among the copies that the domain makes of `over`."""
        copies = self._graph.repeats(extent, over.shape, self._program.domain)
        if copies is None:
            return value
        graph = self._graph
        return graph.add("mul", value, graph.add("div", graph.const(1), graph.convert(copies, "float")))

    def _masked(self, adjoint: _Adjoint) -> Node:
        if adjoint.live is None:
            return adjoint.value
        return self._graph.where(adjoint.live, adjoint.value, self._graph.const(0))

    def _merged(self, adjoints: list[_Adjoint]) -> _Adjoint:
        graph = self._graph
        masks = list(dict.fromkeys(adjoint.live for adjoint in adjoints))
        values = [adjoint.value if len(masks) == 1 else self._masked(adjoint) for adjoint in adjoints]
        total = reduce(lambda a, b: graph.add("add", a, b), values)
        if None in masks:
            return _Adjoint(total, None)
        return _Adjoint(total, reduce(lambda a, b: graph.add("or", a, b), filter(None, masks)))

    def _send(self, node: Node, adjoint: _Adjoint) -> None:
        if node in self._varying:
            self._adjoints.setdefault(node, []).append(adjoint)

    def _gathered(self, adjoint: _Adjoint, level: int, target: int) -> _Adjoint:
        """Sum contributions made at `level` for a node that changes only at `target`."""
        graph = self._graph
        live = adjoint.live
        if live is not None and live.level > target:
            anywhere = graph.reduce("amax", graph.convert(live, "float"), target)
            live = graph.compare("lt", graph.const(0), anywhere)
        return _Adjoint(self._summed(self._masked(adjoint), level, target, _DEEPEST_FACTOR), live)

    def _summed(self, value: Node, level: int, target: int, depth: int) -> Node:
        """The sum over the domain, with factors that do not change along it taken outside.

        Such a factor often comes from another sum, which then need not finish first: a loop is saved.
        """
        graph = self._graph
        if value.level > target and depth >= 0 and _has_factor(value, target, depth):
            inputs = [
                each if value.op == "mul" and each.level <= target else self._summed(each, level, target, depth - 1)
                for each in value.inputs
            ]
            return graph.add(value.op, *inputs)
        return graph.reduce("sum", graph.expand(value, self._program.domain.at(level)), target)

    def _contributions(self, node: Node, adjoint: _Adjoint) -> Iterator[tuple[Node, _Adjoint]]:
        graph = self._graph
        for position, source in enumerate(node.inputs):
            if source not in self._varying or (position and _is_square(node)):
                continue
            live = adjoint.live
            if node.op == "where":
                taken = node.inputs[0] if position == 1 else graph.add("not", node.inputs[0])
                live = taken if live is None else graph.add("and", live, taken)
            contribution = _Adjoint(self._chain(node, position, adjoint.value), live)
            if source.level < node.level:
                contribution = self._gathered(contribution, node.level, source.level)
            yield source, contribution

    def _chain(self, node: Node, position: int, adjoint: Node) -> Node:
        """`adjoint` times the derivative of `node` by its input at `position`."""
        graph = self._graph
        add, const, where = graph.add, graph.const, graph.where
        x = node.inputs[position]
        other = node.inputs[-1 - position]
        zero, one = const(0), const(1)

        def times(*factors: Node) -> Node:
            # Slowly changing factors go first, so that they are multiplied outside the inner loop.
            ordered = sorted((adjoint, *factors), key=lambda factor: factor.level)
            return reduce(lambda a, b: add("mul", a, b), ordered)

        match node.op, position:
            case ("add" | "where" | "cast" | "expand" | "require", _) | ("sub", 0):
                return adjoint
            case "sub" | "neg", _:
                return add("neg", adjoint)
            case "mul", _:
                return times(const(2), x) if _is_square(node) else times(other)
            case "div", 0:
                return add("div", adjoint, other)
            case "div", 1:
                return add("neg", times(add("div", node, x)))
            case "pow", 0:
                slope = add("mul", other, add("pow", x, add("sub", other, one)))
                return times(where(graph.compare("eq", other, zero), zero, slope))
            case "pow", 1:
                flat = add("and", graph.compare("eq", other, zero), graph.compare("le", zero, x))
                return times(where(flat, zero, add("mul", node, add("log", other))))
            case "abs", _:
                return times(add("sign", x))
            case "exp", _:
                return times(node)
            case "expm1", _:
                return times(add("exp", x))
            case "log", _:
                return add("div", adjoint, x)
            case "log1p", _:
                return add("div", adjoint, add("add", x, one))
            case "tanh", _:
                return times(add("sub", one, add("mul", node, node)))
            case "sigmoid", _:
                return times(node, add("sub", one, node))
            case "erf", _:
                return times(const(2 / math.sqrt(math.pi)), add("exp", add("neg", add("mul", x, x))))
            case "sin", _:
                return times(add("cos", x))
            case "cos", _:
                return add("neg", times(add("sin", x)))
            case "sqrt", _:
                return add("div", times(const(0.5)), node)
            case "rsqrt", _:
                return times(const(-0.5), node, node, node)
            case "maximum" | "minimum", _:
                loses = graph.compare("lt", *((x, other) if node.op == "maximum" else (other, x)))
                return where(loses, zero, where(graph.compare("eq", x, other), times(const(0.5)), adjoint))
            case "sum", _:
                return self._spread(adjoint, x, "width" if node.level == ROW else "count")
            case "amax" | "amin", _:
                wins = graph.convert(graph.compare("eq", x, node), "float")
                # Counting ties over the domain also shares the adjoint among broadcast copies.
                ties = graph.reduce("sum", graph.expand(wins, self._program.domain.at(x.level)), node.level)
                return add("mul", add("div", adjoint, ties), wins)
        raise NotImplementedError(f"no derivative for {node.op}")
