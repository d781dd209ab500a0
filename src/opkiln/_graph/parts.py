"""Rewrites split, concat, unpair and pair away, so that every value has the same last axis.

A value that is cut into n parts anywhere becomes n values everywhere: its tensor arguments are read
as n views, its arithmetic is done n times, and its reductions combine n partial results.
"""

from collections.abc import Collection, Iterable

from opkiln._errors import TraceError
from opkiln._graph import limits
from opkiln._graph.nodes import ELEMENT, Graph, Node, ancestors
from opkiln._graph.primitives import REDUCERS

Cut = tuple[int, bool]  # the number of parts, and whether they interleave
WHOLE: Cut = (1, False)


class Parts:
    """The parts of each node below `roots`, in a new graph. Nodes in a pair of `alike` share a width.

    `flowing` are the nodes that a derived gradient passes through.
    """

    def __init__(self, roots: Iterable[Node], alike: Iterable[tuple[Node, Node]], flowing: Collection[Node]) -> None:
        self.graph = Graph()
        self._flowing = flowing
        self._leaders: dict[Node, Node] = {}
        self._cuts: dict[Node, Cut] = {}
        self._parts: dict[Node, tuple[Node, ...]] = {}
        pairs = [pair for pair in alike if pair[0].level == pair[1].level == ELEMENT]
        nodes = ancestors([*roots, *(node for pair in pairs for node in pair)])
        self._find_cuts(nodes, pairs)
        for node in nodes:
            self._parts[node] = self._rewrite(node)
            limits.check_values(self.graph)

    def cut(self, node: Node) -> Cut:
        return self._cuts.get(self._leader(node), WHOLE)

    def of(self, node: Node, count: int | None = None) -> tuple[Node, ...]:
        """The node's parts. A value without a last axis is repeated `count` times."""
        parts = self._parts[node]
        return parts if count in (None, len(parts)) else parts * (count or 1)

    def terms(self, argument: Node, gradient: Node) -> list[tuple[Node, Node]]:
        """Each part of an argument, with what is added to its gradient. One value for each row gets every part."""
        arguments, gradients = self._parts[argument], self._parts[gradient]
        count = max(len(arguments), len(gradients))
        return list(zip(self.of(argument, count), self.of(gradient, count), strict=True))

    def _leader(self, node: Node) -> Node:
        while (leader := self._leaders.get(node, node)) is not node:
            self._leaders[node] = node = self._leaders.get(leader, leader)
        return node

    def _find_cuts(self, nodes: list[Node], pairs: list[tuple[Node, Node]]) -> None:
        for node in nodes:
            if node.level == ELEMENT and node.op not in ("part", "join", "call"):
                pairs += [(node, source) for source in node.inputs if source.level == ELEMENT and source.op != "call"]
        for first, second in pairs:
            self._leaders[self._leader(first)] = self._leader(second)
        cuts: list[tuple[Node, Cut]] = []
        for node in nodes:
            if node.op == "part":
                cuts += [(node.inputs[0], node.attribute[1]), (node, WHOLE)]
            elif node.op == "join":
                cuts += [(node, node.attribute), *((s, WHOLE) for s in node.inputs if s.level == ELEMENT)]
        for node, cut in cuts:
            if self._cuts.setdefault(self._leader(node), cut) != cut:
                raise TraceError(
                    "a value is cut in two different ways, cut twice, or combined with one of its own "
                    "parts. Cut each tensor once, and join parts before they meet a whole tensor"
                )

    def _rewrite(self, node: Node) -> tuple[Node, ...]:
        graph = self.graph
        count, paired = self.cut(node)
        if node.op == "load":
            position = node.attribute[0]
            return tuple(graph.load(position, part, node.kind, node.shape) for part in range(count))
        if node.op == "part":
            return (self._parts[node.inputs[0]][node.attribute[0]],)
        if node.op == "join":
            return tuple(graph.expand(self._parts[source][0], node.shape) for source in node.inputs)
        if node.op == "like":
            return tuple(graph.expand(part, node.shape) for part in self.of(node.inputs[0], count))
        if node.op == "call":
            arguments = [part for source in node.inputs for part in self._parts[source]]
            return (graph.add("call", *arguments, attribute=node.attribute, kind="float"),)
        if node.op == "inlined":
            values, [call] = self.of(node.inputs[0], count), self._parts[node.inputs[1]]
            if node.inputs[1] not in self._flowing:
                return values
            return tuple(
                graph.add("inlined", value, call, attribute=(node.attribute, part), shape=node.shape)
                for part, value in enumerate(values)
            )
        if node.op in REDUCERS:
            reducer, (merged, *others) = REDUCERS[node.op], self._parts[node.inputs[0]]
            if others and reducer.selects and node in self._flowing:  # ties are counted over all the parts
                merged, others = graph.add("beside", merged, *others, attribute=reducer.combine.name), []
            for other in others:
                merged = graph.add(reducer.combine.name, merged, other)
            return (graph.reduce(node.op, merged, node.attribute),)
        if node.op in ("width_of", "count_of"):
            extent = graph.extent(node.op.removesuffix("_of"), node.inputs[0].shape)
            return (self._scaled(extent, self.cut(node.inputs[0])[0]),)
        if node.op == "column_of":
            return self._columns(node, count, paired)
        inputs = [self.of(source, count) for source in node.inputs]
        return tuple(graph.copy(node, [parts[part] for parts in inputs]) for part in range(count))

    def _scaled(self, value: Node, factor: int) -> Node:
        return value if factor == 1 else self.graph.add("mul", value, self.graph.const(factor, "int"))

    def _columns(self, node: Node, count: int, paired: bool) -> tuple[Node, ...]:
        graph = self.graph
        first = graph.add("column", attribute=node.shape, kind="int", shape=node.shape)
        if paired:
            even = self._scaled(first, 2)
            return even, graph.add("add", even, graph.const(1, "int"))
        width = graph.extent("width", node.shape)
        return first, *(graph.add("add", first, self._scaled(width, part)) for part in range(1, count))
