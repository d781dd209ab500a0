"""Machine-typed instructions, made from graph nodes once the dtypes are known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, Literal

from opkiln._dtypes import INTEGER_RANGES, KINDS
from opkiln._graph.buffers import Buffer
from opkiln._graph.limits import MOST_COLUMNS
from opkiln._graph.nodes import ELEMENT, HOST, REDUCTIONS, ROW, UNIFORM, Node, Shape, ancestors
from opkiln._graph.primitives import PRIMITIVES, REDUCERS
from opkiln._graph.program import BROADCAST_RESULT, Program, resolve_dtype

# On the host, values are f64, i64 or bool. Elsewhere they are f32, i32, i64 or bool.
Type = Literal["f64", "f32", "i64", "i32", "bool"]
_HOST_TYPES: dict[str, Type] = {"float": "f64", "int": "i64", "bool": "bool"}

# Integer arithmetic is 64-bit, but runs in 32 bits where its bounds prove that equal.
Range = tuple[int, int]
INT32, INT64 = INTEGER_RANGES["int32"], INTEGER_RANGES["int64"]


def fits(bounds: Range, within: Range = INT32) -> bool:
    return within[0] <= bounds[0] and bounds[1] <= within[1]


def value_range(op: str, inputs: Sequence[Range]) -> Range:
    rule = PRIMITIVES[op].ends
    ends = list(rule(*inputs) if rule else INT64)
    bounds = min(ends), max(ends)
    return bounds if fits(bounds, INT64) else INT64


class Instruction:
    """One value of a kernel.

    `depth` counts the row reductions that must finish before it, each of which is a loop over the row.
    `stage` counts the whole-tensor reductions, each of which is a launch.
    """

    __slots__ = ("attribute", "depth", "index", "inputs", "level", "op", "stage", "type")

    def __init__(
        self, index: int, op: str, inputs: tuple[Instruction, ...], attribute: Any, type: Type, level: int
    ) -> None:
        self.index = index
        self.op = op
        self.inputs = inputs
        self.attribute = attribute
        self.type = type
        self.level = level
        self.depth: int = max((source.depth for source in inputs), default=0)
        self.stage: int = max((source.stage for source in inputs), default=0)
        if self.is_total:
            self.depth, self.stage = 0, self.stage + 1
        elif op in REDUCTIONS:
            self.depth += 1

    @property
    def name(self) -> str:
        return f"v{self.index}"

    @property
    def cost(self) -> int:
        return PRIMITIVES[self.op].cost if self.op in PRIMITIVES else 1

    @property
    def is_total(self) -> bool:
        return self.op in REDUCTIONS and self.level == UNIFORM


class Maker:
    """Makes instructions, inputs first. Equal ones are the same object."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Instruction] = {}

    def make(
        self, op: str, type: Type, *inputs: Instruction, attribute: Any = None, level: int | None = None
    ) -> Instruction:
        if level is None:
            level = max((source.level for source in inputs), default=HOST)
        key = (op, type, inputs, attribute, level)
        if key not in self._made:
            self._made[key] = Instruction(len(self._made), op, inputs, attribute, type, level)
        return self._made[key]


class Translator(Maker):
    """Translates the nodes of one program, for one list of buffers.

    Attributes change meaning on the way: a load has (operand, lane), a reduction the level of the
    loop that it runs in, an extent its number in `extents`, and a require its number in `messages`.
    A copy_number has some operands, and numbers from 0 the rows in which all of them read the same memory.
    """

    def __init__(self, program: Program, buffers: Sequence[Buffer], use_saved: bool, fused: dict[Node, int]) -> None:
        super().__init__()
        self._fused = fused
        self._program = program
        self._buffers = buffers
        self._dtypes = [buffer.dtype for buffer in buffers]
        self._first_operands = list(accumulate((buffer.operands for buffer in buffers), initial=0))
        self._translated: dict[Node, Instruction] = {}
        self._ranges: dict[Instruction, Range] = {}
        self.extents: dict[tuple[str, Shape], int] = {}
        self.messages: dict[str, int] = {}
        self._saved: dict[Node, int] = {}
        if use_saved:
            positions = [position for position, buffer in enumerate(buffers) if buffer.role == "saved"]
            self._saved = dict(zip(program.saved, positions, strict=True))

    def operand(self, position: int, part: int) -> tuple[int, int]:
        """The operand that holds a part of a buffer, and the lane of that part if they interleave."""
        first = self._first_operands[position]
        return (first, part) if self._buffers[position].form.paired else (first + part, 0)

    def stored(self, node: Node, position: int) -> Instruction:
        """`node`, in the type from which the buffer at `position` is written."""
        dtype = self._dtypes[position]
        value = self._value(node)
        if self._buffers[position].role == "gradient":
            value = self._per_visit(value, "count", node.shape, "mul")
        if value.op == "narrow" and value.attribute == dtype:  # the store rounds anyway
            value = value.inputs[0]
        return self._as(value, storage_type(dtype))

    def _value(self, root: Node) -> Instruction:
        for node in ancestors([root], lambda node: node in self._translated or node in self._saved):
            if node not in self._translated:
                self._translated[node] = self._translate(node)
        return self._translated[root]

    def _range(self, value: Instruction) -> Range:
        return self._ranges.get(value, INT32 if value.type == "i32" else INT64)

    def _ranged(self, value: Instruction, bounds: Range) -> Instruction:
        self._ranges[value] = bounds
        return value

    def _as(self, value: Instruction, type: Type) -> Instruction:
        """`value` on the device, in `type`."""
        if value.level == HOST:
            return self.make("splat", type, value, level=UNIFORM)
        return value if value.type == type else self.make("convert", type, value)

    def _load(self, position: int, part: int, level: int) -> Instruction:
        dtype = self._dtypes[position]
        load = self.make("load", storage_type(dtype), attribute=self.operand(position, part), level=level)
        return self._ranged(load, INTEGER_RANGES[dtype]) if dtype in INTEGER_RANGES else load

    def _translate(self, node: Node) -> Instruction:
        if node in self._saved:
            return self._load(self._saved[node], 0, node.level)
        inputs = [self._translated[source] for source in node.inputs]
        if node.op in REDUCTIONS:
            return self._reduction(node, inputs[0])
        if node in self._fused and (product := inputs[self._fused[node]]).level > HOST:
            return self._multiply_add(node, product, self._as(inputs[1 - self._fused[node]], "f32"))
        match node.op:
            case "load":
                return self._load(node.attribute[0], node.attribute[1], node.level)
            case "const":
                const = self.make("const", _HOST_TYPES[node.kind], attribute=node.attribute)
                return self._ranged(const, (node.constant,) * 2) if node.kind == "int" else const
            case "scalar":
                return self.make("scalar", _HOST_TYPES[node.kind], attribute=node.attribute)
            case "width" | "count" | "given":
                number = self.extents.setdefault((node.op, node.attribute), len(self.extents))
                return self.make("extent", "i64", attribute=number)
            case "column":
                return self._column(node)
            case "expand" | "stop_gradient":
                return inputs[0]
            case "cast":
                return self._cast(inputs[0], resolve_dtype(node.attribute, self._dtypes))
            case "require":
                return self._required(inputs[0], inputs[1], node.attribute)
            case "beside":
                return reduce(lambda a, b: self._elementwise(node.attribute, node.kind, [a, b]), inputs)
            case "sum_to":  # such calls are routed elsewhere, but exported C has nowhere else
                graph = self._program.graph
                counts = [graph.extent("count", each.shape) for each in (node, node.inputs[0])]
                return self._required(inputs[0], self._value(graph.apply("eq", *counts)), BROADCAST_RESULT)
        return self._elementwise(node.op, node.kind, inputs)

    def _required(self, value: Instruction, condition: Instruction, message: str) -> Instruction:
        number = self.messages.setdefault(message, len(self.messages))
        return self.make("require", "f32", self._as(value, "f32"), self._as(condition, "bool"), attribute=number)

    def _elementwise(self, op: str, kind: str, inputs: list[Instruction]) -> Instruction:
        bounds = None
        data = inputs[1:] if op == "where" else inputs
        if kind == "int":
            bounds = value_range(op, [self._range(value) for value in data])
        if all(value.level == HOST for value in inputs):
            result = self.make(op, _HOST_TYPES[kind], *inputs)
            return self._ranged(result, bounds) if bounds else result
        work: Type = "bool" if data[0].type == "bool" else "f32"
        if data[0].type in ("i32", "i64"):
            if kind == "bool":
                data = [self._comparable(data[0], data[1]), self._comparable(data[1], data[0])]
            every = [self._range(value) for value in data] + ([bounds] if bounds else [])
            shifts_far = op.startswith("shift") and self._range(data[1])[1] > 31
            work = "i32" if all(map(fits, every)) and not shifts_far else "i64"
        operands = [self._as(value, work) for value in data]
        if op == "where":
            operands.insert(0, self._as(inputs[0], "bool"))
        result = self.make(op, "bool" if kind == "bool" else "f32" if kind == "float" else work, *operands)
        return self._ranged(result, bounds) if bounds else result

    def _multiply_add(self, node: Node, product: Instruction, addend: Instruction) -> Instruction:
        slow, fast = sorted(product.inputs, key=lambda factor: factor.level)
        if node.op == "sub" and self._fused[node] == 0:
            addend = self.make("neg", "f32", addend)
        elif node.op == "sub":
            slow = self.make("neg", "f32", slow)
        return self.make("fma", "f32", slow, fast, addend)

    def _comparable(self, value: Instruction, other: Instruction) -> Instruction:
        """A row's 64-bit label, saturated so that a whole row can be compared with it in 32 bits."""
        low, high = self._range(other)
        if fits(self._range(value)) or value.level >= other.level or not INT32[0] < low <= high < INT32[1]:
            return value
        for op, bound in (("maximum", INT32[0]), ("minimum", INT32[1])):
            const = self._ranged(self.make("const", "i64", attribute=bound), (bound, bound))
            value = self._elementwise(op, "int", [value, const])
        return value

    def _column(self, node: Node) -> Instruction:
        column = self._ranged(self.make("column", "i32", level=node.level), (0, MOST_COLUMNS - 1))
        if node.shape.columns == self._program.domain.columns:
            return column
        # Its tensor may have a last axis of length 1, where every index is 0.
        graph = self._program.graph
        last = self._value(graph.add("sub", graph.extent("width", node.shape), graph.const(1, "int")))
        return self._elementwise("minimum", "int", [column, self._ranged(last, (0, MOST_COLUMNS - 1))])

    def _cast(self, value: Instruction, dtype: str) -> Instruction:
        from_float = value.type in ("f32", "f64")
        if KINDS[dtype] == "float":
            value = self._as(value, "f32")
            return value if dtype == "float32" else self.make("narrow", "f32", value, attribute=dtype)
        if value.type == "f64":
            result = self._as(self.make("saturate", "i64", value, attribute=dtype), storage_type(dtype))
        elif from_float:
            result = self.make("saturate", storage_type(dtype), self._as(value, "f32"), attribute=dtype)
        elif dtype in ("int32", "int64"):
            return self._as(value, storage_type(dtype))
        else:
            result = self.make("narrow", "i32", self._as(value, "i32"), attribute=dtype)
        return self._ranged(result, INTEGER_RANGES[dtype])

    def _reduction(self, node: Node, value: Instruction) -> Instruction:
        source = node.inputs[0]
        type: Type = "f32" if node.kind == "float" else "i64"
        extent = "width" if node.level == ROW else "count"
        reducer, value = REDUCERS[node.op], self._as(value, type)
        adds = reducer.combine.name == "add"  # so repeats can be divided out afterwards, which costs less
        if not adds and not reducer.selects:
            identity = self._as(self._value(self._program.graph.const(reducer.start(type == "f32"), node.kind)), type)
            for is_first in self._first_visits(source.shape, extent):
                value = self.make("where", type, self._as(is_first, "bool"), value, identity)
        reduced = self.make(node.op, type, value, attribute=source.level, level=node.level)
        if not adds:
            return reduced
        return self._per_visit(reduced, extent, source.shape, "div" if node.kind == "float" else "quotient")

    def _first_visits(self, shape: Shape, extent: str) -> Iterator[Instruction]:
        """Conditions that hold together just once for each value of `shape`, in a loop over the domain."""
        graph, domain = self._program.graph, self._program.domain
        if shape.level == ELEMENT and shape.columns != domain.columns:
            column = graph.add("column", attribute=domain, kind="int", shape=domain)
            yield self._value(graph.apply("lt", column, graph.extent("width", shape)))
        if extent == "count" and (repeats := graph.repeats("count", shape.at(ROW), domain)):
            # A tensor's own stride may be 0 too. Its copies are all equal, so the right share of them will do.
            operands = tuple(self._first_operands[n] for n in range(len(self._program.inputs)) if shape.rows >> n & 1)
            copy, visits = self.make("copy_number", "i64", attribute=operands, level=ROW), self._value(repeats)
            rounded = self._elementwise("mul", "int", [self._elementwise("quotient", "int", [copy, visits]), visits])
            yield self._elementwise("eq", "bool", [rounded, copy])

    def _per_visit(self, value: Instruction, extent: str, shape: Shape, op: str) -> Instruction:
        """Undo the repetition that comes from looping over a domain larger than `shape`."""
        graph = self._program.graph
        visits = graph.repeats(extent, shape, self._program.domain)
        if visits is None:
            return value
        if op == "quotient":
            return self._elementwise(op, "int", [value, self._value(visits)])
        visits = graph.convert(visits, "float")
        factor = graph.add("div", graph.const(1), visits) if op == "mul" else visits
        return self._elementwise(op, "float", [value, self._value(factor)])


def storage_type(dtype: str) -> Type:
    """The type that a dtype is loaded into and stored from."""
    if KINDS[dtype] == "int":
        return "i64" if dtype == "int64" else "i32"
    return "f32" if KINDS[dtype] == "float" else "bool"
