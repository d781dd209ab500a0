"""What one `opkiln.check` has found so far."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln._errors import CheckError
from opkiln._graph.nodes import ancestors
from opkiln._graph.program import resolve_dtype
from opkiln._runtime.arguments import Arguments
from opkiln._verify.tolerance import float_error


def roundings(arguments: Arguments) -> list[str]:
    """The dtypes of the casts inside a call."""
    casts = [node.attribute for node in ancestors(arguments.program.roots) if node.op == "cast"]
    return [resolve_dtype(rule, arguments.variant.dtypes) for rule in casts]


def difference(actual: Any, expected: Any, error: Any) -> str | None:
    """In words, if any element's error is beyond its tolerance."""
    if not (error > 1).any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(np.where(error > 1, error, 0)), error.shape)))
    return (
        f"in {(error > 1).sum()} of {error.size} elements. "
        f"The worst, at {index}, is {actual[index]} instead of {expected[index]}."
    )


class Findings:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._has_numbers: dict[tuple[str, str], bool] = {}
        self.routes: list[str] = []
        self.worst = 0.0
        self.gradients: list[str] = []
        self.notes: dict[str, str] = {}
        self.warnings: list[str] = []

    @property
    def route(self) -> str:
        return "\n".join(dict.fromkeys(self.routes))

    def note(self, statement: str, details: str = "", *, warns: bool = False) -> None:
        """Each statement is made once, however many items or calls give cause for it."""
        if statement not in self.notes:
            self.notes[statement] = statement + details
            if warns:
                self.warnings.append(statement + details)

    def error(self, actual: Any, expected: Any, dtype: str, roundings: Sequence[str] = (), slack: Any = 0.0) -> Any:
        """Each element's, as a fraction of its tolerance. It is NaN where infinite slack lets nothing be said."""
        error = float_error(actual, expected, dtype, roundings, slack, self._tolerance)
        return np.where(np.isinf(slack), np.nan, error)

    def compare(self, what: str, actual: Any, expected: Any, error: Any, to: str = "the float64 reference") -> bool:
        """Raises CheckError if they differ. False if no number was compared."""
        if words := difference(actual, expected, error):
            raise CheckError(f"{what} differs from {to} {words}\n{self.route}")
        self.worst = max(self.worst, float(np.nan_to_num(error).max(initial=0)))
        if error.size and (np.isnan(error) | np.isnan(actual)).all():
            self.note(f"{what} was not compared, as every element is NaN or lost to rounding.", warns=True)
            return False
        return True

    def saw(self, op: str, role: str, values: Any) -> None:
        """A floating-point tensor among an op's arguments or outputs."""
        if values.size:
            self._has_numbers[op, role] = self._has_numbers.get((op, role), False) or not np.isnan(values).all()

    def refuse_only_nan(self) -> None:
        for (op, role), has_numbers in self._has_numbers.items():
            if not has_numbers:
                raise CheckError(
                    f"{op}: its floating-point {role} are all NaN, so agreement would show nothing. "
                    f"Check it on data that gives numbers.\n{self.route}"
                )
