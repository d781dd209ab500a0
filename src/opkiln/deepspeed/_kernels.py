"""The ops for which DeepSpeed's arithmetic or storage format is not the catalogue's."""

from typing import Literal

from opkiln import lang as kl
from opkiln._op import op

Bits = Literal[8, 4]
_FLOAT32_MAX = 3.4028234663852886e38


@op(standard=[dict.fromkeys(("param", "grad", "exp_avg", "exp_avg_sq"), kl.float32)])
def deepspeed_adam_rollback(
    param: kl.InOut,
    grad: kl.Tensor,
    exp_avg: kl.InOut,
    exp_avg_sq: kl.InOut,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: kl.Flag,
) -> None:
    """The inverse of `adam_step`. As in DeepSpeed, a parameter that would not be finite becomes 0."""
    direction = exp_avg / (1 - beta1**step) / (kl.sqrt(exp_avg_sq / (1 - beta2**step)) + eps)
    before = (param + lr * direction) / kl.where(decoupled, 1 - lr * weight_decay, 1)
    param[...] = kl.where(kl.abs(before) <= _FLOAT32_MAX, before, 0)
    grad = grad + kl.where(decoupled, 0, weight_decay) * param
    exp_avg[...] = (exp_avg - (1 - beta1) * grad) / beta1
    exp_avg_sq[...] = kl.maximum((exp_avg_sq - (1 - beta2) * grad * grad) / beta2, 0)  # rounding may undershoot


@op(weights=["param", "exp_avg", "exp_avg_sq"])
def deepspeed_lamb(
    param: kl.InOut,
    grad: kl.Tensor,
    exp_avg: kl.InOut,
    exp_avg_sq: kl.InOut,
    step_size: float,
    beta1: float,
    beta2: float,
    eps_inside: float,
    eps_outside: float,
    weight_decay: float,
    grad_scale: float,
    min_trust: float,
    max_trust: float,
    copy: kl.InOut | None = None,
) -> kl.Tensor:
    """Returns the trust ratio. Unlike the paper's, it is that of the update before bias correction."""
    grad = grad * grad_scale
    exp_avg[...] = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq[...] = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    update = exp_avg / (kl.sqrt(exp_avg_sq + eps_inside) + eps_outside) + weight_decay * param
    param_norm, update_norm = (kl.sqrt(kl.sum(each * each, axis=None)) for each in (param, update))
    bounded = kl.maximum(kl.minimum(param_norm / update_norm, max_trust), min_trust)
    trust = kl.where((param_norm != 0) & (update_norm != 0), bounded, 1)
    param[...] = param - step_size * trust * update
    if copy is not None:
        copy[...] = param
    return kl.cast(trust, kl.float32)


@op
def deepspeed_quantize(x: kl.Tensor, bits: Bits = 8, symmetric: bool = True) -> tuple[kl.Tensor, kl.Tensor, kl.Tensor]:
    """Each row's levels, the size of a level, and the value of level 0. The even element is a byte's high half."""
    x = kl.stop_gradient(x)
    half = 2 ** (bits - 1)
    if symmetric:
        reach = kl.amax(kl.abs(x))
        middle = 0 * reach
    else:
        high, low = kl.amax(x) * 0.5, kl.amin(x) * 0.5
        reach, middle = high - low, high + low
    scale = kl.where(reach == 0, 1, half / reach)
    levels = kl.minimum(kl.maximum(kl.round((x if symmetric else x - middle) * scale), -half), half - 1)
    if bits == 4:
        even, odd = kl.unpair(levels)
        levels = 16 * even + kl.where(odd < 0, odd + 16, odd)
    return kl.cast(levels, kl.int8), kl.per_row(kl.cast(1 / scale, kl.float32)), kl.per_row(kl.cast(middle, kl.float32))


@op(standard=[{"q": kl.int8, "step": kl.float32, "middle": None, "dtype": each} for each in ("float16", "float32")])
def deepspeed_dequantize(
    q: kl.IntTensor,
    step: kl.PerRow,
    middle: kl.PerRow | None,
    bits: Bits = 8,
    dtype: Literal["float16", "float32"] = "float16",
) -> kl.Tensor:
    levels = q if bits == 8 else kl.pair(q >> 4, ((q & 15) ^ 8) - 8)
    values = levels * step if middle is None else levels * step + middle
    return kl.cast(kl.stop_gradient(values), dtype)


@op(standard=[{"q": kl.uint8, "scale": kl.float16, "low": kl.float16, "bits": each} for each in (8, 4)])
def deepspeed_dequantize_unsigned(q: kl.IntTensor, scale: kl.PerRow, low: kl.PerRow, bits: Bits = 8) -> kl.Tensor:
    """The format of DeepSpeed's inference weights, whose quotient is rounded to float16 before the sum."""
    levels = q if bits == 8 else kl.pair(q >> 4, q & 15)
    return kl.cast(kl.stop_gradient(kl.cast(levels / scale, kl.float16) + low), kl.float16)
