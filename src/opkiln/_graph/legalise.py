"""The one rule by which a target gets a primitive that it lacks: the table's expansion, applied until none is left."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

from opkiln._errors import OpNotImplementedError
from opkiln._graph.primitives import PRIMITIVES
from opkiln._graph.terms import Algebra


def is_native(op: str, natives: Collection[str]) -> bool:
    return op in natives or (op in PRIMITIVES and PRIMITIVES[op].c is not None)


class Target(Algebra):
    """`natives` are the functions that it has, besides the operators."""

    natives: Collection[str]

    @abstractmethod
    def native(self, op: str, *values: Any) -> Any: ...

    def apply(self, op: str, *values: Any) -> Any:
        if is_native(op, self.natives):
            return self.native(op, *values)
        expansion = PRIMITIVES[op].expand if op in PRIMITIVES else None
        if expansion is None:
            raise OpNotImplementedError(f"it needs {op}, which is not native here and has no expansion")
        return self.follow(expansion, *values)
