"""The norm of all gradients together, in one read of them and with no copy."""

import math
from collections.abc import Sequence

import torch

from opkiln._sum_of_squares import sum_of_squares


def total_norm(grads: Sequence[torch.Tensor]) -> float:
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for square in sum_of_squares(grads):
        by_device.setdefault(square.device, []).append(square)
    # One read from each device, as each read waits for it.
    return math.sqrt(sum(sum(torch.stack(squares).tolist()) for squares in by_device.values()))
