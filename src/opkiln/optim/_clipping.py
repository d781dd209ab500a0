"""The norm of all gradients together, in one read of them and with no copy."""

import math
from collections.abc import Sequence

import torch

from opkiln import lang as kl
from opkiln._op import op


@op(weights=[])
def sum_of_squares(grad: kl.Tensor) -> kl.Tensor:
    return kl.cast(kl.sum(grad * grad, axis=None), kl.float32)


def total_norm(grads: Sequence[torch.Tensor]) -> float:
    return math.sqrt(sum(map(float, sum_of_squares(grads))))
