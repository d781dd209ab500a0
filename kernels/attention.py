"""The parts of attention that lie between its matrix products."""

import opkiln
from opkiln import lang as kl


@opkiln.op
def softmax(x: kl.Tensor) -> kl.Tensor:
    """Over the last axis. A row that is all -inf gives NaN, as in torch.softmax."""
    exponentials = kl.exp(x - kl.amax(x))
    return exponentials * (1 / kl.sum(exponentials))


@softmax.gradient
def _softmax_gradient(grad: kl.Tensor, y: kl.Tensor) -> kl.Tensor:
    # From the result, which the next layer keeps anyway, so that x can be freed.
    return y * (grad - kl.sum(grad * y))


@opkiln.op
def rope(x: kl.Tensor, cos: kl.Tensor, sin: kl.Tensor, *, interleaved: bool = False) -> kl.Tensor:
    """Rotary position embedding, with cos and sin as wide as x.

    Element i turns with element i + width / 2, or with its neighbour if `interleaved`.
    """
    if interleaved:
        even, odd = kl.unpair(x)
        return x * cos + kl.pair(-odd, even) * sin
    first, second = kl.split(x, 2)
    return x * cos + kl.concat(-second, first) * sin
