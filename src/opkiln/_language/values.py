"""The symbolic values that an op's function computes with while it is traced."""

from __future__ import annotations

import numbers
from contextvars import ContextVar
from types import EllipsisType
from typing import NoReturn, TypeAlias

from opkiln._dtypes import INTEGER_RANGES, Kind
from opkiln._errors import TraceError
from opkiln._graph import limits
from opkiln._graph.nodes import COMPARISONS, Graph, Node
from opkiln._graph.program import DtypeRule

active_graph: ContextVar[Graph] = ContextVar("opkiln_graph")

_KIND_ORDER: tuple[Kind, ...] = ("bool", "int", "float")
_LARGEST_UNROLLED_POWER = 8


class Tensor:
    """A floating-point tensor argument, and the type of every value computed inside an op."""

    __array_ufunc__ = None  # a NumPy scalar on the left then leaves the arithmetic to us

    def __init__(self, node: Node, storage: DtypeRule | None = None, is_cast: bool = False) -> None:
        self._graph = current_graph()
        limits.check_values(self._graph)  # here, so that a runaway loop is stopped as it runs
        self._node = node
        self._storage = storage  # the dtype that `like=` takes from this value
        self._is_cast = is_cast  # whether a result also takes it

    def __add__(self, other: Value) -> Tensor:
        return arithmetic("add", self, other)

    def __radd__(self, other: Value) -> Tensor:
        return arithmetic("add", other, self)

    def __sub__(self, other: Value) -> Tensor:
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Value) -> Tensor:
        return arithmetic("sub", other, self)

    def __mul__(self, other: Value) -> Tensor:
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Value) -> Tensor:
        return arithmetic("mul", other, self)

    def __truediv__(self, other: Value) -> Tensor:
        return arithmetic("div", self, other, at_least="float")

    def __rtruediv__(self, other: Value) -> Tensor:
        return arithmetic("div", other, self, at_least="float")

    def __pow__(self, other: Value) -> Tensor:
        return _power(self, other)

    def __rpow__(self, other: Value) -> Tensor:
        return _power(other, self)

    def __neg__(self) -> Tensor:
        return arithmetic("neg", self)

    def __pos__(self) -> Tensor:
        return Tensor(self._node)

    def __abs__(self) -> Tensor:
        return arithmetic("abs", self)

    def __lt__(self, other: Value) -> Tensor:
        return arithmetic("lt", self, other)

    def __le__(self, other: Value) -> Tensor:
        return arithmetic("le", self, other)

    def __gt__(self, other: Value) -> Tensor:
        return arithmetic("lt", other, self)

    def __ge__(self, other: Value) -> Tensor:
        return arithmetic("le", other, self)

    def __eq__(self, other: Value) -> Tensor:  # type: ignore[override]
        return arithmetic("eq", self, other)

    def __ne__(self, other: Value) -> Tensor:  # type: ignore[override]
        return arithmetic("ne", self, other)

    def __and__(self, other: Value) -> Tensor:
        return _bitwise("and", self, other)

    def __or__(self, other: Value) -> Tensor:
        return _bitwise("or", self, other)

    def __xor__(self, other: Value) -> Tensor:
        return _bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Tensor:
        return _bitwise("not", self)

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

    def _assigned(self, value: Tensor) -> InOut:
        self[...] = value
        return self

    def __iadd__(self, other: Value) -> InOut:
        return self._assigned(self + other)

    def __isub__(self, other: Value) -> InOut:
        return self._assigned(self - other)

    def __imul__(self, other: Value) -> InOut:
        return self._assigned(self * other)

    def __itruediv__(self, other: Value) -> InOut:
        return self._assigned(self / other)

    def __ipow__(self, other: Value) -> InOut:
        return self._assigned(self**other)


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


def arithmetic(op: str, *values: Value, at_least: Kind = "int") -> Tensor:
    kind: Kind | None = "bool" if op in COMPARISONS else None
    return Tensor(current_graph().add(op, *promoted(*values, at_least=at_least), kind=kind))


def _bitwise(op: str, *values: Value) -> Tensor:
    result = arithmetic(op, *values, at_least="bool")
    if result._node.kind == "float":
        raise TraceError("& | ^ ~ need comparisons or integers. Write brackets, as in (x > 0) & (y > 0)")
    return result


def _shift(op: str, value: Tensor, bits: int) -> Tensor:
    if value._node.kind == "float" or not isinstance(bits, int) or not 0 <= bits < 64:
        raise TraceError("<< and >> shift an integer value by a constant from 0 to 63")
    return arithmetic(op, value, bits)


def _power(base: Value, exponent: Value) -> Tensor:
    """Common constant exponents become multiplications and roots, which every chip does quickly."""
    power = node_of(exponent)
    if power.op == "const" and isinstance(base, Tensor):
        constant = power.constant
        if abs(constant) == 0.5:
            return arithmetic("sqrt" if constant > 0 else "rsqrt", base, at_least="float")
        if abs(constant) <= _LARGEST_UNROLLED_POWER and constant == int(constant):
            graph = current_graph()
            factor = Tensor(promoted(base, exponent, at_least="int")[0]) if constant >= 0 else 1 / base
            if constant == 0:
                return Tensor(graph.expand(graph.const(1, factor._node.kind), factor._node.shape))
            product = factor
            for _ in range(abs(int(constant)) - 1):
                product = product * factor
            return product
    return arithmetic("pow", base, exponent, at_least="float")
