"""Cross-entropy over the last axis."""

from typing import Any, Literal

import opkiln
from opkiln import lang as kl

from . import superseded
from .tensors import is_autocast, is_sharded, is_torch

Reduction = Literal["mean", "sum", "none"]


@opkiln.op(weights=[])
def cross_entropy_rows(
    logits: kl.Tensor,
    target: kl.IntPerRow,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction = "mean",
    float32_loss: bool = False,
) -> kl.Tensor:
    counted = target != ignore_index
    peak = kl.stop_gradient(kl.amax(logits))
    log_total = kl.log(kl.sum(kl.exp(logits - peak)))
    loss = peak - kl.take(logits, target)
    # The where keeps a masked class, at -inf, from turning a loss without smoothing into NaN.
    smoothed = (1 - label_smoothing) * loss + label_smoothing * kl.mean(peak - logits)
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


cross_entropy_rows._supersedes(superseded.cross_entropy_rows, 1, "label smoothing loses digits when logits are large")


def check_smoothing(name: str, label_smoothing: Any) -> None:
    if isinstance(label_smoothing, (int, float)) and not 0 <= label_smoothing <= 1:
        raise opkiln.ArgumentError(f"{name}: 'label_smoothing' must be from 0 to 1, not {label_smoothing}.")


def reduced(losses: Any, target: Any, ignore_index: int, reduction: str) -> Any:
    """From torch tensors of the rows' losses, or of sums of them."""
    if reduction == "none":
        return losses

    def total(x: Any) -> Any:
        if not is_sharded(x):
            return x.sum()
        from .sharded_rows import whole

        return whole(x.sum())

    if reduction == "sum":
        return total(losses)
    # With every row ignored, torch gives a NaN loss and zero gradients.
    count = total(target.long() != ignore_index)
    return (total(losses) / count.clamp(min=1)).masked_fill(count == 0, float("nan"))


@opkiln.composite(cross_entropy_rows)
def cross_entropy(
    logits: Any,
    target: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Any:
    """torch's cross_entropy, with the classes on the last axis and one integer `target` per row.

    As in torch, the loss has the dtype of the logits, or float32 under autocast.
    """
    check_smoothing("cross_entropy", label_smoothing)
    widen = is_autocast(logits) and logits.dtype.itemsize < 4
    if is_sharded(logits) and is_torch(target) and target.shape == logits.shape[:-1]:
        from .sharded_rows import beside_rows

        target = beside_rows(target, logits)
        if reduction in ("mean", "sum"):  # the kernel could sum only one rank's rows
            losses = cross_entropy_rows(logits, target, ignore_index, label_smoothing, "none", logits.itemsize < 4)
            loss = reduced(losses, target, ignore_index, reduction)
            return loss if widen else loss.to(logits.dtype)
    return cross_entropy_rows(logits, target, ignore_index, label_smoothing, reduction, widen)
