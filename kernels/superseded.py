"""Catalogue ops as earlier releases defined them. Kernels that users stored are found by these, so none may change."""

from typing import Literal

from opkiln import lang as kl


def layer_norm(x: kl.Tensor, weight: kl.Tensor | None, bias: kl.Tensor | None, eps: float = 1e-5) -> kl.Tensor:
    centred = x - kl.mean(x)
    y = centred * kl.rsqrt(kl.mean(centred * centred) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def cross_entropy_rows(
    logits: kl.Tensor,
    target: kl.IntPerRow,
    ignore_index: int,
    label_smoothing: float,
    reduction: Literal["mean", "sum", "none"] = "mean",
    float32_loss: bool = False,
) -> kl.Tensor:
    counted = target != ignore_index
    peak = kl.stop_gradient(kl.amax(logits))
    log_total = kl.log(kl.sum(kl.exp(logits - peak)))
    loss = peak - kl.take(logits, target)
    smoothed = (1 - label_smoothing) * loss + label_smoothing * (peak - kl.mean(logits))
    loss = kl.where(counted, log_total + kl.where(label_smoothing > 0, smoothed, loss), 0)
    known = (target >= 0) & (target < kl.width(logits))
    loss = kl.require(loss, known | ~counted, "'target' holds a class that is out of range and is not ignore_index")
    if reduction != "none":
        loss = kl.sum(loss, axis=None)
    if reduction == "mean":
        loss = loss / kl.sum(counted, axis=None)
    if float32_loss:
        loss = kl.cast(loss, kl.float32)
    return kl.per_row(loss) if reduction == "none" else loss
