"""What the table's rules compute with. One rule serves graph nodes, instructions and a framework's tensors alike."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any


class Algebra(ABC):
    """One kind of value, and how primitives are applied to it."""

    is_double = False  # whether its floats are float64

    @abstractmethod
    def apply(self, op: str, *values: Any) -> Any: ...

    @abstractmethod
    def constant(self, number: float) -> Any: ...

    def follow(self, rule: Callable[..., Term], *values: Any) -> Any:
        return rule(*(Term(self, value) for value in values)).value


def _operator(op: str, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda term, other: term.apply(op, other, term) if swapped else term.apply(op, term, other)


class Term:
    def __init__(self, algebra: Algebra, value: Any) -> None:
        self.algebra, self.value = algebra, value

    def _term(self, operand: Term | float) -> Term:
        return operand if isinstance(operand, Term) else Term(self.algebra, self.algebra.constant(operand))

    def apply(self, op: str, *operands: Term | float) -> Term:
        return Term(self.algebra, self.algebra.apply(op, *(self._term(operand).value for operand in operands)))

    def times(self, *factors: Term | float) -> Term:
        """For a derivative. Slowly changing factors go first, so that they are multiplied outside the inner loop."""
        return reduce(Term.__mul__, sorted(map(self._term, (self, *factors)), key=lambda term: term.value.level))

    def __neg__(self) -> Term:
        return self.apply("neg", self)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__ = _operator("and")
