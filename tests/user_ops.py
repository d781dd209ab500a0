"""Ops such as a user might write. Between them they use the whole language."""

from typing import Literal

import opkiln
from opkiln import lang as kl


def float32_op(function):
    """With one standard variant, which keeps the builds short."""
    floats = (kl.Tensor, kl.InOut, kl.PerRow)
    names = [name for name, annotation in function.__annotations__.items() if annotation in floats]
    return opkiln.op(standard=[dict.fromkeys(names, kl.float32)])(function)


@float32_op
def smooth(x: kl.Tensor, y: kl.Tensor):
    return kl.exp(x) * kl.sin(y) + kl.expm1(y) * kl.cos(x), kl.tanh(x) - kl.erf(y) * kl.sigmoid(x)


@float32_op
def partial_domains(x: kl.Tensor, y: kl.Tensor, p: kl.Tensor, power: float):
    return kl.log(x) + kl.sqrt(-y) + kl.log1p(-p) + kl.rsqrt(x) + x**power + p**y


@float32_op
def steps(x: kl.Tensor, y: kl.Tensor, size: float):
    level = kl.floor(x / size) + kl.round(1000 * y / size) + kl.sign(x * size - y)
    return level + kl.clamp(x * y, -0.5, size) + kl.minimum(x, y) * kl.abs(y), kl.cast(100 * x * y, kl.int8), x / 3 < y


@float32_op
def extremes(x: kl.Tensor, scale: kl.PerRow):
    z = kl.tanh(x) * scale
    return kl.per_row(kl.amax(z) - kl.amin(z)), kl.amax(z, axis=None) + kl.mean(x * kl.stop_gradient(x), axis=None)


@float32_op
def cancelling(x: kl.Tensor, y: kl.Tensor):
    shifted = x + 300
    return kl.mean(shifted * shifted) - kl.mean(shifted) ** 2, (y + 1e4) - 1e4, 1 / (x * 3 - y), x / kl.sum(y)


@float32_op
def rounded_inside(x: kl.Tensor, y: kl.Tensor):
    return kl.cast(x * y, kl.bfloat16) - x * y, kl.cast(kl.exp(x), kl.float16)


@float32_op
def integers(x: kl.Tensor, bits: kl.IntTensor, index: kl.IntPerRow, mask: kl.BoolTensor, shift: int, flip: kl.Flag):
    mixed = ((bits << 40) ^ (kl.columns(x) * shift)) | (bits >> 2) & ~bits
    picked = kl.require(kl.take(x, index), (index >= 0) & (index < kl.width(x)), "out of range")
    return kl.where(mask ^ flip, x, picked), mixed, kl.sum(bits * mask)


@float32_op
def parts(x: kl.Tensor, y: kl.Tensor, gain: kl.Tensor):
    a, b, c = kl.split(x, 3)
    even, odd = kl.unpair(y)
    return kl.concat(c * gain, a + b - kl.mean(x)), kl.pair(odd * a, even - gain)


@float32_op
def clipped_update(state: kl.InOut, x: kl.Tensor, limit: float):
    norm = kl.sqrt(kl.sum(x * x, axis=None))
    state[...] = kl.sqrt(state) + x * kl.minimum(limit / norm, 1)
    return norm


@float32_op
def with_options(x: kl.Tensor, bias: kl.Tensor | None = None, mode: Literal["a", "b"] = "a", degree: float = 2.0):
    x = kl.require(x, degree > 1.99, "the degree is too low")
    return (x if bias is None else x + bias) * (degree if mode == "a" else -1)


USER_OPS = [smooth, partial_domains, steps, extremes, cancelling, rounded_inside, integers, parts, clipped_update]
