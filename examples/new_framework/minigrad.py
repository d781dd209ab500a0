"""An invented framework: arrays on a named device, with a tape for gradients. It knows nothing of opkiln."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

tape: list[tuple[Sequence["Tensor"], Sequence["Tensor"], Callable[[list[Any]], Sequence[Any]]]] = []
streams = {"toy:0": 0}  # the current one of each device


class Tensor(np.ndarray[Any, Any]):
    place = "cpu"
    tracked = False
    grad: Any = None

    def __array_finalize__(self, source: Any) -> None:
        self.place = getattr(source, "place", "cpu")


def tensor(values: Any, place: str = "cpu", tracked: bool = False) -> Tensor:
    made = np.asarray(values).view(Tensor)
    made.place, made.tracked = place, tracked
    return made


def backward(output: Tensor, cotangent: Tensor) -> None:
    output.grad = cotangent
    while tape:
        inputs, outputs, differentiate = tape.pop()
        for each, gradient in zip(inputs, differentiate([each.grad for each in outputs]), strict=True):
            if gradient is not None:
                each.grad = gradient if each.grad is None else each.grad + gradient
