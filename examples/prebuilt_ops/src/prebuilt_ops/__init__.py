"""Two fused ops. Nothing here knows of prebuilding: a call finds the wheel's kernel, compiles one, or falls back."""

import opkiln
from opkiln import lang as kl


@opkiln.op
def squared_relu(x: kl.Tensor, bias: kl.Tensor | None = None) -> kl.Tensor:
    positive = kl.maximum(x if bias is None else x + bias, 0)
    return positive * positive


@opkiln.op
def ema(average: kl.InOut, x: kl.Tensor, decay: float) -> None:
    average[...] = decay * average + (1 - decay) * x
