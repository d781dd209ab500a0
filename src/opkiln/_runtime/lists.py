"""Calls with lists, which zip into items."""

from collections.abc import Sequence
from typing import Any

from opkiln._errors import ArgumentError
from opkiln._graph.program import Program
from opkiln._language.signature import Signature


class Zipped:
    """A call's values, of which those at `listed` are lists of one length."""

    def __init__(self, signature: Signature, values: Sequence[Any], listed: tuple[int, ...]) -> None:
        self.values = values
        self.listed = listed
        self._names = names = signature.names
        self.count = len(values[listed[0]])
        for position in listed:
            if len(values[position]) != self.count:
                raise ArgumentError(
                    f"{names[position]!r} has {len(values[position])} entries, but {names[listed[0]]!r} has "
                    f"{self.count}. Lists in one call must have the same length."
                )

    def item(self, number: int) -> list[Any]:
        values = list(self.values)
        for position in self.listed:
            values[position] = values[position][number]
            if values[position] is None:
                raise ArgumentError(f"{self._names[position]!r} holds None.")
        return values


def gathered(program: Program, returned: Sequence[Any]) -> Any:
    """What a call with lists returns, from what each item's own call would."""
    if program.returns_tuple:
        return tuple([item[number] for item in returned] for number in range(len(program.results)))
    return list(returned) if program.results else None
