"""The op behind the optimizers' `max_grad_norm`. It is apart from them so that wheels can hold it without torch."""

from opkiln import lang as kl
from opkiln._op import op


@op(weights=[])
def sum_of_squares(grad: kl.Tensor) -> kl.Tensor:
    return kl.cast(kl.sum(grad * grad, axis=None), kl.float32)
