"""The symbolic values that an op's function computes with while it is traced."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from contextvars import ContextVar
from types import EllipsisType
from typing import Annotated, NoReturn, TypeAlias

from opkiln._dtypes import INTEGER_RANGES, Kind
from opkiln._errors import TraceError
from opkiln._graph import limits
from opkiln._graph.nodes import Graph, Node
from opkiln._graph.primitives import PRIMITIVES
from opkiln._graph.program import DtypeRule

active_graph: ContextVar[Graph] = ContextVar("opkiln_graph")

_KIND_ORDER: tuple[Kind, ...] = ("bool", "int", "float")
_LARGEST_UNROLLED_POWER = 8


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

    def __init__(self, node: Node, storage: DtypeRule | None = None, is_cast: bool = False) -> None:
        self._graph = current_graph()
        limits.check_values(self._graph)  # here, so that a runaway loop is stopped as it runs
        self._node = node
        self._storage = storage  # the dtype that `like=` takes from this value
        self._is_cast = is_cast  # whether a result also takes it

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
        return Tensor(self._node)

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

    __int__ = __index__ = __float__

    def __getitem__(self, index: EllipsisType) -> Tensor:
        if index is not ...:
            raise TraceError("values cannot be indexed. Use kl.split, kl.unpair or kl.take")
        return Tensor(self._node, self._storage)

    def __setitem__(self, index: EllipsisType, value: Value) -> None:
        raise TraceError("only an argument annotated as kl.InOut can be assigned to")


class InOut(Tensor):
    """A floating-point tensor that the op updates in place, with `name[...] = value`."""

    def __setitem__(self, index: EllipsisType, value: Value) -> None:
        if index is not ...:
            raise TraceError("an InOut is assigned whole, as name[...] = value. Use kl.where to keep a part")
        graph = current_graph()
        self._node = graph.expand(graph.convert(node_of(value), "float"), self._node.shape)

    __iadd__, __isub__ = _in_place(Tensor.__add__), _in_place(Tensor.__sub__)
    __imul__, __itruediv__ = _in_place(Tensor.__mul__), _in_place(Tensor.__truediv__)
    __ipow__ = _in_place(Tensor.__pow__)


class IntTensor(Tensor):
    """An integer tensor argument. Its arithmetic is exact, in 64 bits."""


class BoolTensor(Tensor):
    """A boolean tensor argument, such as a mask."""


class PerRow(Tensor):
    """A floating-point argument with one value per row: its shape lacks the last axis."""


class IntPerRow(Tensor):
    """An integer argument with one value per row, such as a label."""


class RowResult(Tensor):
    """What `kl.per_row` returns: a result whose last axis is dropped."""


Value: TypeAlias = Tensor | float
Flag: TypeAlias = Annotated[bool, "opkiln.Flag"]
"""A bool that is a run-time value: changing it never rebuilds. Use it in `where`."""


def current_graph() -> Graph:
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


def promoted(*values: Value, at_least: Kind) -> list[Node]:
    nodes = [node_of(value) for value in values]
    kind = max(at_least, *(node.kind for node in nodes), key=_KIND_ORDER.index)
    graph = current_graph()
    return [graph.convert(node, kind) for node in nodes]


def apply(op: str, *values: Value) -> Tensor:
    """A primitive of the table, on values that are first widened to one kind."""
    primitive = PRIMITIVES[op]
    if primitive.rounds and node_of(values[0]).kind != "float":
        return Tensor(node_of(values[0]))
    nodes = promoted(*values, at_least=primitive.kinds[0])
    if nodes[0].kind not in primitive.kinds:
        raise TraceError("& | ^ ~ need comparisons or integers. Write brackets, as in (x > 0) & (y > 0)")
    return Tensor(current_graph().apply(op, *nodes))


def _shift(op: str, value: Tensor, bits: int) -> Tensor:
    if value._node.kind == "float" or not isinstance(bits, int) or not 0 <= bits < 64:
        raise TraceError("<< and >> shift an integer value by a constant from 0 to 63")
    return apply(op, value, bits)


def _power(base: Value, exponent: Value) -> Tensor:
    """Common constant exponents become multiplications and roots, which every chip does quickly."""
    power = node_of(exponent)
    if power.op == "const" and isinstance(base, Tensor):
        constant = power.constant
        if abs(constant) == 0.5:
            return apply("sqrt" if constant > 0 else "rsqrt", base)
        if abs(constant) <= _LARGEST_UNROLLED_POWER and constant == int(constant):
            graph = current_graph()
            factor = Tensor(promoted(base, exponent, at_least="int")[0]) if constant >= 0 else 1 / base
            if constant == 0:
                return Tensor(graph.expand(graph.const(1, factor._node.kind), factor._node.shape))
            product = factor
            for _ in range(abs(int(constant)) - 1):
                product = product * factor
            return product
    return apply("pow", base, exponent)
