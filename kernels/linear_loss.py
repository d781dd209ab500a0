"""A linear layer and its cross-entropy, a few rows at a time, so that all the logits never exist at once."""

import math
from typing import Any

import opkiln

from .losses import Reduction, check_smoothing, cross_entropy_rows
from .tensors import chunks_of, dtype_name, is_torch


def _check(hidden: Any, weight: Any, target: Any, bias: Any, reduction: str, chunk_size: int | None) -> None:
    def refuse(problem: str) -> None:
        raise opkiln.ArgumentError(f"linear_cross_entropy: {problem}.")

    tensors = {"hidden": hidden, "weight": weight, "target": target} | ({} if bias is None else {"bias": bias})
    for name, tensor in tensors.items():
        if not hasattr(tensor, "shape") or is_torch(tensor) != is_torch(hidden):
            refuse(f"{name!r} must be a tensor of the same framework as the others")
        if is_torch(tensor) and tensor.device != hidden.device:
            refuse(f"{name!r} is on {tensor.device}, but 'hidden' is on {hidden.device}")
        if ("float" in dtype_name(tensor.dtype)) == (name == "target"):
            refuse(
                f"{name!r} has dtype {tensor.dtype}, but needs {'an integer' if name == 'target' else 'a floating'} one"
            )
    if hidden.ndim < 1 or weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        refuse(f"'weight' has shape {tuple(weight.shape)}, not (classes, features) for 'hidden' {tuple(hidden.shape)}")
    if tuple(target.shape) != tuple(hidden.shape[:-1]):
        refuse(f"'target' has shape {tuple(target.shape)}, but needs one class per row: {tuple(hidden.shape[:-1])}")
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        refuse(f"'bias' has shape {tuple(bias.shape)}, but needs one value per class: ({weight.shape[0]},)")
    if reduction not in ("mean", "sum", "none"):
        refuse(f"'reduction' is {reduction!r}, but must be one of 'mean', 'sum', 'none'")
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        refuse(f"'chunk_size' must be a positive number of rows, not {chunk_size!r}")


def _with_any_framework(
    hidden: Any, weight: Any, target: Any, bias: Any, options: tuple[int, float], reduction: str, size: int | None
) -> Any:
    """The backward pass computes each chunk's logits again."""
    adapter = opkiln.adapter.adapter_for(hidden, "linear_cross_entropy: 'hidden'")
    for name, tensor in (("weight", weight), ("target", target), ("bias", bias)):
        if tensor is not None and not adapter.owns(tensor):
            raise opkiln.ArgumentError(
                f"linear_cross_entropy: {name!r} must be a {adapter.tensor_name}, like 'hidden'."
            )

    ops, chunks = adapter.plain_ops(adapter.device(hidden)), chunks_of(hidden.shape[0], weight.shape[0], size)
    shared = [weight] if bias is None else [weight, bias]
    # The framework sums the chunks' gradients in the dtype that they share, so 16-bit weights are shared as float32.
    narrow = {}
    if len(chunks) > 1 and type(adapter).recomputed is not opkiln.adapter.Adapter.recomputed:  # or copies would stay
        for n, info in enumerate(adapter.describe(each, "a weight") for each in shared):
            if info.dtype.endswith("16") and (info.needs_gradient or info.staged):
                narrow[n], shared[n] = info.dtype, ops.astype(shared[n], "float32")

    def losses(hidden: Any, target: Any, *shared: Any) -> Any:
        weight, *bias = (ops.astype(each, narrow[n]) if n in narrow else each for n, each in enumerate(shared))
        logits = ops.linear(hidden, weight, bias[0] if bias else None)
        return cross_entropy_rows(logits, target, *options, "none", dtype_name(logits.dtype).endswith("16"))

    parts = [adapter.recomputed(losses, ops.rows(hidden, each), target[each], *shared) for each in chunks]
    loss = ops.concatenate(parts)
    if reduction == "none":
        return loss
    dtype = dtype_name(loss.dtype)
    total = ops.reduce("sum", loss, (0,), 0)
    if reduction == "mean":
        count = ops.reduce("sum", ops.astype(ops.astype(target, "int64") != options[0], dtype), (0,), 0)
        # With every row ignored, the loss is NaN and the gradients are zero.
        one, nan = ops.scalar(1, dtype), ops.scalar(float("nan"), dtype)
        total = ops.apply("where", count > 0, total / ops.apply("maximum", count, one), nan)
    return total.reshape(())


@opkiln.composite(cross_entropy_rows)
def linear_cross_entropy(
    hidden: Any,
    weight: Any,
    target: Any,
    bias: Any = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    chunk_size: int | None = None,
) -> Any:
    """cross_entropy(hidden @ weight.T + bias, target), holding `chunk_size` rows of logits at a time.

    The loss is float32 for 16-bit inputs. By default a chunk has about 16 million logits.
    """
    _check(hidden, weight, target, bias, reduction, chunk_size)
    check_smoothing("linear_cross_entropy", label_smoothing)
    options = (ignore_index, label_smoothing)
    if is_torch(hidden):
        from .linear_loss_torch import chunked_loss

        return chunked_loss(hidden, weight, target, bias, options, reduction, chunk_size)
    labels = target.reshape((math.prod(target.shape),))
    flat = hidden.reshape((labels.shape[0], hidden.shape[-1]))
    loss = _with_any_framework(flat, weight, labels, bias, options, reduction, chunk_size)
    return loss.reshape(tuple(target.shape)) if reduction == "none" else loss
