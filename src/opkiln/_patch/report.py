"""What `opkiln.patch` returns."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.nn import Module


class PatchReport:
    """`replaced` maps a module's name to the op that it now runs; `left_alone` maps one to the reason.

    Names are those of `model.named_modules()`, so the model itself, which computes the loss, is "".
    """

    def __init__(
        self, model_name: str, replaced: dict[str, str], left_alone: dict[str, str], modules: list[Module]
    ) -> None:
        self.replaced = replaced
        self.left_alone = left_alone
        self._model_name = model_name
        self._modules = modules
        self._undone = False

    def undo(self) -> None:
        """Give the replaced layers their own code back. A second call does nothing."""
        from opkiln._patch.swap import switch_off

        while self._modules:
            switch_off(self._modules.pop())
        self._undone = True

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} x {op}" for op, count in Counter(self.replaced.values()).items())
        lines = [f"{self._model_name}: {counts or 'nothing replaced'}{' (undone)' if self._undone else ''}"]
        for reason, count in Counter(self.left_alone.values()).items():
            first = next(name for name, why in self.left_alone.items() if why == reason) or "the model itself"
            lines.append(f"  left alone: {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
        return "\n".join(lines)
