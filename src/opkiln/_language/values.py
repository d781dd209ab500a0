"""The symbolic values that an op's function computes with while it is traced."""

from __future__ import annotations

import copy
import numbers
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, reduce
from types import EllipsisType
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, TypeAlias

from opkiln._dtypes import INTEGER_RANGES, Kind
from opkiln._errors import TraceError
from opkiln._graph import limits
from opkiln._graph.nodes import HOST, Graph, Node
from opkiln._graph.parts import WHOLE, Cut
from opkiln._graph.powers import integer_power
from opkiln._graph.primitives import PRIMITIVES
from opkiln._graph.program import DtypeRule
from opkiln._graph.requirements import required


class TracedGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []  # each InlinedCall
        self.requirements: list[Node] = []  # each kl.require, used or not

    def like(self, value: Node, model: Node) -> Node:
        """`value`, broadcast to the shape of `model` and cut into the same parts."""
        return self.add("like", value, model)


active_graph: ContextVar[TracedGraph] = ContextVar("opkiln_graph")

_KIND_ORDER: tuple[Kind, ...] = ("bool", "int", "float")
_LARGEST_UNROLLED_POWER = 8
_LARGEST_FLOAT16 = 65504
_SELECTING = ("where", "maximum", "minimum", "stop_gradient")
_OTHER_NAMES = {
    "max": "amax", "min": "amin", "clip": "clamp", "to": "cast", "astype": "cast", "float": "cast", "half": "cast",
    "detach": "stop_gradient", "chunk": "split", "cat": "concat", "concatenate": "concat", "gather": "take",
    "shape": "width", "size": "width",
}  # fmt: skip


def _advice(name: str) -> str:
    """For a framework's function or method of that name."""
    name = _OTHER_NAMES.get(name, name)
    if name in sys.modules["opkiln.lang"].__all__:
        return f"Use kl.{name}"
    return "Write it with Python's arithmetic and the functions of opkiln.lang"


def _operator(op: str, swapped: bool = False) -> Callable[[Tensor, Value], Tensor]:
    return lambda tensor, other: apply(op, other, tensor) if swapped else apply(op, tensor, other)


def _in_place(operator: Callable[[Tensor, Value], Tensor]) -> Callable[[InOut, Value], InOut]:
    def assign(tensor: InOut, other: Value) -> InOut:
        tensor[...] = operator(tensor, other)
        return tensor

    return assign


class Tensor:
    """A floating-point tensor argument, and the type of every value computed inside an op."""

    __array_ufunc__ = None  # a NumPy scalar on the left then leaves the arithmetic to us
    # Of a value that comes from ones per row: whether they all lack the last axis, or one has it with length 1.
    _last_axis: Literal["dropped", "kept"] | None = None
    _among_floats: Node | None = None  # what stands for an integer where it meets a float

    def __init__(self, node: Node, storage: DtypeRule | None = None) -> None:
        self._graph = current_graph()
        limits.check_values(self._graph)  # here, so that a runaway loop is stopped as it runs
        self._node = node
        self._storage = storage  # the dtype that `like=` takes from this value
        self._is_cast = False  # whether a result also takes it

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")

    def __pow__(self, other: Value) -> Tensor:
        return _power(self, other)

    def __rpow__(self, other: Value) -> Tensor:
        return _power(other, self)

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __pos__(self) -> Tensor:
        return derived(self._node, self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __lshift__(self, bits: int) -> Tensor:
        return _shift("shift_left", self, bits)

    def __rshift__(self, bits: int) -> Tensor:
        return _shift("shift_right", self, bits)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "Python's if, and, or, not, min and max need a value that is only known at run time. "
            "Use kl.where, & | ~, kl.minimum or kl.maximum, or annotate the argument as bool or Literal"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a run-time value cannot become a Python number. Use the functions of opkiln.lang, "
            "such as kl.exp in place of math.exp"
        )

    __int__ = __float__

    def __index__(self) -> NoReturn:
        raise TraceError(
            "a run-time value cannot be a count or an index in Python. "
            "Annotate the argument as Literal[...] with the values that it may have, such as Literal[1, 2, 3]"
        )

    def __repr__(self) -> str:
        origin = "an argument" if self._among_floats is None and self._node.op in ("load", "scalar") else "computed"
        often = ("scalar", "scalar", "value for each row", "value for each element")[
            (self._among_floats or self._node).level
        ]
        return f"<opkiln traced {self._kind} {often}, {origin}: it has no data until the op is called>"

    @property
    def _kind(self) -> Kind:
        return self._node.kind

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(f"a value of an op has no .{name}. {_advice(name)}.")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> NoReturn:
        for each in args:
            if hasattr(each, "shape"):
                node_of(each)  # refuses a captured tensor
        name = getattr(function, "__name__", str(function))
        raise TraceError(f"torch's {name} cannot take a value of an op. {_advice(name)}")

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise TraceError(f"NumPy's {function.__name__} cannot take a value of an op. {_advice(function.__name__)}")

    def __getitem__(self, index: EllipsisType) -> Tensor:
        if index is not ...:
            raise TraceError("values cannot be indexed. Use kl.split, kl.unpair or kl.take")
        return self._parts([self._node], WHOLE)[0]

    def _parts(self, nodes: Sequence[Node], cut: Cut) -> tuple[Tensor, ...]:
        return tuple(selected(node, self) for node in nodes)

    def __setitem__(self, index: EllipsisType, value: Value) -> None:
        raise TraceError("only an argument annotated as kl.InOut can be assigned to")


class InOut(Tensor):
    """A floating-point tensor that the op updates in place, with `name[...] = value`."""

    _views: _Views | None = None  # those that it was last written through, unless it has been read since
    _writes = 0

    def __init__(self, node: Node, storage: DtypeRule | None = None) -> None:
        super().__init__(node, storage)
        self._first = node

    @property
    def _node(self) -> Node:
        if views := self._views:
            nodes = [part._node for part in views.parts]
            self._node = nodes[0] if views.cut == WHOLE else self._graph.add("join", *nodes, attribute=views.cut)
        return self._value

    @_node.setter
    def _node(self, node: Node) -> None:
        self._value, self._views = node, None

    def _parts(self, nodes: Sequence[Node], cut: Cut) -> tuple[Tensor, ...]:
        return _Views(self, nodes, cut).parts

    def _written(self) -> None:
        self._writes += 1

    def __setitem__(self, index: EllipsisType, value: Value) -> None:
        if index is not ...:
            raise TraceError("an InOut is assigned whole, as name[...] = value. Use kl.where to keep a part")
        [node] = promoted(value, at_least="float")
        is_restored = node is self._first and node.shape == self._value.shape
        self._node = node if is_restored else current_graph().like(node, self._value)
        self._written()

    __iadd__, __isub__ = _in_place(Tensor.__add__), _in_place(Tensor.__sub__)
    __imul__, __itruediv__ = _in_place(Tensor.__mul__), _in_place(Tensor.__truediv__)
    __ipow__ = _in_place(Tensor.__pow__)


class _Part(InOut):
    """A part of an InOut, or `name[...]`. It keeps the value that it was taken with, and writes to its owner."""

    def __init__(self, node: Node, views: _Views) -> None:
        super().__init__(node, views.owner._storage)
        self._among = views

    def _written(self) -> None:
        super()._written()
        views, owner = self._among, self._among.owner
        if views.writes != owner._writes:
            raise TraceError(
                "this is part of an InOut that has been assigned since it was cut. Cut it again to write to it, "
                "or compute a new value, as in part = part + x"
            )
        owner._views = views
        owner._written()
        views.writes = owner._writes


class _Views:
    def __init__(self, owner: InOut, nodes: Sequence[Node], cut: Cut) -> None:
        self.owner, self.cut, self.writes = owner, cut, owner._writes
        self.parts = tuple(_Part(node, self) for node in nodes)


class IntTensor(Tensor):
    """An integer tensor argument. Its arithmetic is exact, in 64 bits."""


class BoolTensor(Tensor):
    """A boolean tensor argument, such as a mask."""


class PerRow(Tensor):
    """A floating-point argument with one value per row: its shape lacks the last axis."""

    _last_axis = "dropped"


class IntPerRow(Tensor):
    """An integer argument with one value per row, such as a label."""

    _last_axis = "dropped"


Value: TypeAlias = Tensor | float
Flag: TypeAlias = Annotated[bool, "opkiln.Flag"]
"""A bool that is a run-time value: changing it never rebuilds. Use it in `where`."""


def current_graph() -> TracedGraph:
    graph = active_graph.get(None)
    if graph is None:
        raise TraceError("opkiln.lang works only inside a function decorated with @opkiln.op")
    return graph


def node_of(value: object) -> Node:
    graph = current_graph()
    if isinstance(value, Tensor):
        if value._graph is not graph:
            raise TraceError("a value from another trace was kept and used here. Pass it as an argument")
        return value._node
    if isinstance(value, bool):
        return graph.const(value, "bool")
    if isinstance(value, int | numbers.Integral):
        low, high = INTEGER_RANGES["int64"]
        return graph.const(int(value), "int" if low <= int(value) <= high else "float")
    if isinstance(value, float | numbers.Real):
        return graph.const(float(value))
    if hasattr(value, "shape"):
        raise TraceError(f"the op uses a captured {type(value).__name__}. Pass it as an argument instead")
    raise TraceError(f"{value!r} is not a number or a value of the op")


def kind_of(value: Value) -> Kind:
    return value._kind if isinstance(value, _Power) else node_of(value).kind


def _widest(values: Sequence[Value], at_least: Kind) -> Kind:
    return max(at_least, *map(kind_of, values), key=_KIND_ORDER.index)


def promoted(*values: Value, at_least: Kind) -> list[Node]:
    kind, graph = _widest(values, at_least), current_graph()
    stand_ins = [value._among_floats if isinstance(value, Tensor) and kind == "float" else None for value in values]
    return [node or graph.convert(node_of(value), kind) for node, value in zip(stand_ins, values, strict=True)]


def snapshot(value: Any) -> Any:
    """The same value, which no later write changes."""
    return selected(node_of(value), value) if isinstance(value, InOut) else copy.copy(value)


def _with_axis_of(result: Tensor, sources: Sequence[Value]) -> Tensor:
    axes = {source._last_axis for source in sources if isinstance(source, Tensor)}
    result._last_axis = "kept" if "kept" in axes else "dropped" if "dropped" in axes else None
    return result


def derived(node: Node, *sources: Value) -> Tensor:
    """The result of arithmetic on `sources`."""
    return _with_axis_of(Tensor(node), sources)


def _fits(node: Node, storage: DtypeRule, kind: Kind) -> bool:
    """Whether it is a number that takes on a tensor's dtype, as Python's do in torch."""
    if kind == "float":
        is_large = node.op == "const" and _LARGEST_FLOAT16 < abs(node.constant) < float("inf")
        return node.level == HOST and not (storage == "float16" and is_large)
    low, high = INTEGER_RANGES.get(str(storage), (0, 127))  # every integer dtype holds these
    return node.op == "const" and low <= node.constant <= high


def selected(node: Node, *choices: Value, by: Sequence[Value] = ()) -> Tensor:
    """A value that is always one of `choices`, and so has their dtype if they agree on one."""
    result = derived(node, *choices, *by)
    typed = [each for each in choices if isinstance(each, Tensor) and each._storage is not None]
    if len({each._storage for each in typed}) == 1 and typed[0]._kind == node.kind:
        storage = typed[0]._storage
        others = [each for each in choices if not any(each is known for known in typed)]
        if storage is not None and all(_fits(node_of(each), storage, node.kind) for each in others):
            result._storage, result._is_cast = storage, any(each._is_cast for each in typed)
    return result


def apply(op: str, *values: Value) -> Tensor:
    """A primitive of the table, on values that are first widened to one kind, but for the condition of a `where`."""
    primitive = PRIMITIVES[op]
    if primitive.rounds and kind_of(values[0]) != "float":
        return derived(node_of(values[0]), *values)
    conditions, data = values[: op == "where"], values[op == "where" :]
    chosen_by, kind = [*map(node_of, conditions)], _widest(data, primitive.kinds[0])
    if kind not in primitive.kinds:
        raise TraceError("& | ^ ~ need comparisons or integers. Write brackets, as in (x > 0) & (y > 0)")
    if kind == "int" and "float" in primitive.kinds and any(isinstance(value, _Power) for value in data):
        return _with_axis_of(_among_powers(op, chosen_by, data), values)
    node = current_graph().apply(op, *chosen_by, *promoted(*data, at_least=kind))
    return selected(node, *data, by=conditions) if op in _SELECTING else derived(node, *data)


def _shift(op: str, value: Tensor, bits: int) -> Tensor:
    if value._kind == "float" or not isinstance(bits, int) or not 0 <= bits < 64:
        raise TraceError("<< and >> shift an integer value by a constant from 0 to 63")
    return apply(op, value, bits)


class _Exact(NamedTuple):
    value: Node
    is_integer: Node  # no exponent on the way was negative
    is_right: Node  # nor did anything overflow


class _Power(Tensor):
    """An integer power, or arithmetic on one. Among floats it may be a fraction, as in x * 2 ** exponent.

    Its integer form is made only when needed, since every node that is made may change the op's key.
    """

    _kind: Kind = "int"
    _among_floats: Node

    def __init__(self, among_floats: Node, make_exact: Callable[[], _Exact]) -> None:
        self._graph, self._storage, self._is_cast = current_graph(), None, False
        self._among_floats, self._make_exact = among_floats, make_exact
        limits.check_values(self._graph)

    @cached_property
    def _node(self) -> Node:  # type: ignore[override]
        value, is_integer, _ = self._make_exact()
        if is_integer.op == "const":
            return value
        problem = "an integer's exponent is negative or above 63. For a floating power, write 2.0 ** n or x * 1.0"
        return required(self._graph, value, is_integer, problem)


def _all(*conditions: Node) -> Node:
    graph, unknown = current_graph(), [each for each in conditions if each.op != "const"]
    return reduce(lambda a, b: graph.apply("and", a, b), unknown) if unknown else graph.const(True, "bool")


def _is_in_range(rough: Node) -> Node:
    graph = current_graph()
    return graph.apply("lt", graph.apply("abs", rough), graph.const(9.2e18))


def _among_powers(op: str, chosen_by: Sequence[Node], data: Sequence[Value]) -> Tensor:
    graph, true = current_graph(), _all()
    rough = graph.apply(op, *chosen_by, *promoted(*data, at_least="float"))
    operands = [
        each._make_exact() if isinstance(each, _Power) else _Exact(promoted(each, at_least="int")[0], true, true)
        for each in data
    ]
    values, *conditions = zip(*operands, strict=True)
    value = graph.apply(op, *chosen_by, *values)
    is_integer, is_right = (graph.apply(op, *chosen_by, *each) if chosen_by else _all(*each) for each in conditions)
    if PRIMITIVES[op].compares:
        return Tensor(graph.apply("where", is_integer, value, rough))
    exact = _Exact(value, is_integer, _all(is_right, _is_in_range(rough)))
    return _Power(graph.apply("where", exact.is_right, graph.convert(value, "float"), rough), lambda: exact)


def _power(base: Value, exponent: Value) -> Tensor:
    """Common constant exponents become multiplications and roots, which every chip does quickly."""
    graph, power = current_graph(), node_of(exponent)
    if power.op == "const" and isinstance(base, Tensor):
        constant = power.constant
        if abs(constant) == 0.5:
            return apply("sqrt" if constant > 0 else "rsqrt", base)
        if abs(constant) <= _LARGEST_UNROLLED_POWER and constant == int(constant):
            if constant > 0 and isinstance(base, _Power) and power.kind != "float":
                factor: Tensor = base
            else:
                factor = derived(promoted(base, exponent, at_least="int")[0], base) if constant >= 0 else 1 / base
            if constant == 0:
                return derived(graph.like(graph.const(1, factor._kind), factor._node), base)
            product = factor
            for _ in range(abs(int(constant)) - 1):
                product = product * factor
            return product
    rough = apply("pow", base, exponent)
    if _widest((base, exponent), "int") == "float" or (power.op == "const" and power.constant < 0):
        return rough

    def exact() -> _Exact:
        value, is_integer = integer_power(graph, *promoted(base, exponent, at_least="int"))
        return _Exact(value, is_integer, _all(is_integer, _is_in_range(rough._node)))

    return _with_axis_of(_Power(rough._node, exact), (base, exponent))
