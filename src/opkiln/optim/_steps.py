"""Step counts, which torch keeps as one tensor for each parameter."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch


class StepCounts:
    """Makes some states' counts into views of one buffer, so that all of them advance in one operation."""

    def __init__(self, states: Sequence[dict[str, Any]]) -> None:
        buffer = torch.tensor([float(state["step"]) for state in states], dtype=torch.float32, device="cpu")
        self._counts = buffer.numpy()
        self._views = buffer.unbind()
        for state, view in zip(states, self._views, strict=True):
            state["step"] = view

    def are(self, counts: Sequence[Any]) -> bool:
        return len(counts) == len(self._views) and all(map(is_, counts, self._views))

    def upcoming(self) -> int | list[int]:
        counts = self._counts.astype(int) + 1
        return int(counts[0]) if (counts == counts[0]).all() else list(counts.tolist())

    def advance(self) -> None:
        self._counts += 1
