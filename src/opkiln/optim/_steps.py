"""Step counts, which torch keeps as one tensor for each parameter."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np
import torch


class StepCounts:
    """Makes some states' counts into views of one buffer, so that any of them advance in one operation."""

    def __init__(self, states: Sequence[dict[str, Any]]) -> None:
        self._counts = np.array([float(state["step"]) for state in states], np.float32)
        whole = torch.from_numpy(self._counts)
        self._start = whole.data_ptr()
        for state, view in zip(states, whole.unbind(), strict=True):
            state["step"] = view

    def choose(self, counts: Sequence[Any]) -> bool:
        """Makes these the counts of the coming step, unless any lies outside the buffer, or two are one."""
        try:
            addresses = np.fromiter(map(torch.Tensor.data_ptr, counts), np.int64, len(counts))
        except (TypeError, RuntimeError):  # a number, as in a new state, or a tensor with no memory of its own
            return False
        self._chosen = (addresses - self._start) // self._counts.itemsize
        is_inside = self._chosen.min() >= 0 and self._chosen.max() < len(self._counts)
        return bool(is_inside and np.bincount(self._chosen).max() == 1)

    def upcoming(self) -> int | list[int]:
        counts = self._counts[self._chosen].astype(int) + 1
        return int(counts[0]) if (counts == counts[0]).all() else list(counts.tolist())

    def advance(self) -> None:
        self._counts[self._chosen] += 1


class DeviceStepCounts:
    """Counts in device memory, where a captured graph advances them. Once there, a count never moves."""

    def __init__(self, states: Sequence[dict[str, Any]], device: torch.device) -> None:
        for state in states:
            count = state["step"]
            if not isinstance(count, torch.Tensor) or (count.device, count.dtype) != (device, torch.float32):
                state["step"] = torch.tensor(float(count), dtype=torch.float32, device="cpu").to(device)
        self._counts = [state["step"] for state in states]

    def choose(self, counts: Sequence[Any]) -> bool:
        return len(counts) == len(self._counts) and all(map(is_, counts, self._counts))

    def upcoming(self) -> list[torch.Tensor]:
        return list(torch._foreach_add(self._counts, 1))

    def advance(self) -> None:
        torch._foreach_add_(self._counts, 1)
