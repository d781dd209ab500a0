"""linear_cross_entropy for torch. One loop over the chunks makes the losses and the gradients, for every caller.

torch.compile and torch.export see that loop as an operator, so their graphs do not depend on the number of rows.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.functional import linear

from opkiln import _unfused
from opkiln._errors import ArgumentError, DataError, named

from .losses import cross_entropy_rows, reduced
from .tensors import chunks_of, is_autocast, is_sharded

_NAME = "linear_cross_entropy"
_NO_GRADIENTS = (False, False, False)
_transforms_active = torch._C._are_functorch_transforms_active
_allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Settings:
    ignore_index: Any  # a number, or a tensor of one
    label_smoothing: Any
    chunk_size: int | None
    is_traced: bool = False

    def losses(self, logits: Tensor, target: Tensor) -> Any:
        widen = logits.dtype.itemsize < 4
        return cross_entropy_rows(logits, target, self.ignore_index, self.label_smoothing, "none", widen)

    def losses_and_slopes(self, logits: Tensor, target: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        """With the gradient of sum(row_weights * losses) by the logits."""
        if not logits.numel():
            return self.losses(logits, target), logits.clone()
        if _transforms_active():
            losses, pull = torch.func.vjp(lambda logits: self.losses(logits, target), logits)[:2]
            return losses, pull(row_weights.to(losses.dtype))[0]
        creates_graph = torch.is_grad_enabled()
        logits = logits if creates_graph and logits.requires_grad else logits.detach().requires_grad_()
        # Activation checkpointing must not see this short-lived graph, or it would run the model again for each chunk.
        is_hidden = not creates_graph and _allows_hooks()
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach) if is_hidden else nullcontext():
            with torch.enable_grad():
                losses = self.losses(logits, target)
            [slopes] = torch.autograd.grad(losses, logits, row_weights.to(losses.dtype), create_graph=creates_graph)
        return losses.detach(), slopes


def _is_watched(*tensors: Tensor | None) -> bool:
    """Whether torch differentiates or batches what is done to these, which rules out writing in place."""
    if torch.is_grad_enabled() or _transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    return any(
        _functorch.is_legacy_batchedtensor(each) or _functorch.is_functorch_wrapped_tensor(each)
        for each in tensors
        if each is not None
    )


def _loop(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    row_weights: Tensor | None,
    needed: tuple[bool, ...],
    settings: _Settings,
) -> list[Tensor]:
    """The rows' losses, and then the `needed` gradients of sum(row_weights * losses), by hidden, weight and bias.

    Sums over chunks are kept in float32.
    """
    tensors = hidden, weight, bias, row_weights
    are_plain = all(each is None or type(each) in (Tensor, torch.nn.Parameter) for each in tensors)
    in_place = are_plain and not _is_watched(*tensors)
    wide, chunks = (
        torch.promote_types(weight.dtype, torch.float32),
        chunks_of(len(hidden), len(weight), settings.chunk_size),
    )
    # One buffer for every chunk: faulting in a new one takes as long as the product that fills it.
    buffer = hidden.new_empty(len(hidden[chunks[0]]), len(weight)) if in_place else None
    d_hidden = [hidden.new_empty(hidden.shape)] if in_place and needed[0] else []
    d_weight: Any = None
    d_bias: Any = 0
    losses = []
    for chunk in chunks:
        rows = hidden[chunk]
        if buffer is None:
            logits = linear(rows, weight, bias)
        elif bias is None:
            logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
        else:
            logits = torch.addmm(bias, rows, weight.T, out=buffer[: len(rows)])
        if row_weights is None:
            losses.append(settings.losses(logits, target[chunk]))
            continue
        loss, slopes = settings.losses_and_slopes(logits, target[chunk], row_weights[chunk])
        losses.append(loss)
        if needed[0] and in_place:
            torch.mm(slopes, weight, out=d_hidden[0][chunk])
        elif needed[0]:
            d_hidden.append(slopes @ weight)
        if needed[1]:
            if d_weight is None:
                d_weight = (slopes.T @ rows).to(wide)
            elif not in_place:
                d_weight = d_weight + slopes.T @ rows
            elif weight.dtype == wide:
                d_weight.addmm_(slopes.T, rows)
            else:
                d_weight += slopes.T @ rows
        if needed[2]:
            d_bias = d_bias + slopes.sum(0, dtype=wide)
        del logits, slopes  # before the next are made
    gradients = [torch.cat(d_hidden)] if len(d_hidden) > 1 else d_hidden
    return [torch.cat(losses), *gradients, *[d_weight] * needed[1], *[d_bias] * needed[2]]


def _over_chunks(*tensors: Any, needed: tuple[bool, ...], settings: _Settings) -> list[Tensor]:
    with torch.autocast(tensors[0].device.type, enabled=False) if is_autocast(tensors[0]) else nullcontext():
        if settings.is_traced and not _is_watched(*tensors):
            options = settings.ignore_index, settings.label_smoothing, settings.chunk_size
            return [*torch.ops.opkiln.linear_cross_entropy_loop(*tensors, [*needed], *options)]
        return _loop(*tensors, needed, settings)  # type: ignore[call-arg]


@dataclass(frozen=True)
class _Call:
    settings: _Settings
    total: bool
    early: tuple[bool, ...]  # the gradients that the forward pass makes


class _ChunkedLoss(torch.autograd.Function):
    """The losses of the rows or their sum, and then the early gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, call: _Call) -> Any:
        ones = hidden.new_ones(hidden.shape[0]) if any(call.early) else None
        losses, *gradients = _over_chunks(hidden, weight, bias, target, ones, needed=call.early, settings=call.settings)
        return losses.sum() if call.total else losses, *gradients

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.call = inputs
        ctx.save_for_backward(*tensors)
        ctx.early = output[1:]
        ctx.mark_non_differentiable(*ctx.early)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # as under compiled autograd
            return torch.compiler.disable(_ChunkedLoss.backward)(ctx, cotangent)  # type: ignore[no-any-return]
        if cotangent is None:
            return (None,) * 5
        tensors, needed, early, ctx.early = ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.early, ()
        if early and not torch.is_grad_enabled():  # a second derivative needs to see how they are made
            found = [each * cotangent if _is_watched(cotangent) else each.mul_(cotangent) for each in early]
        else:
            row_weights = cotangent.expand(tensors[0].shape[0])
            found = _over_chunks(*tensors, row_weights, needed=needed, settings=ctx.call.settings)[1:]
        return *[found.pop(0) if need else None for need in needed], None, None


def _recorded(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, total: bool, settings: _Settings
) -> Tensor:
    """The losses of the rows, or their sum."""
    transforms = {each.key().name for each in _functorch.get_interpreter_stack() or ()}
    if torch.autograd.forward_ad._current_level >= 0 or "Functionalize" in transforms:  # torch follows the loop itself
        [losses] = _over_chunks(hidden, weight, bias, target, None, needed=_NO_GRADIENTS, settings=settings)
        return losses.sum() if total else losses
    # A sum's gradients differ from call to call only by a factor, so they are made along with it, which saves
    # computing the logits again. Not in float16, where only the loss scale keeps them from underflowing.
    is_early = total and torch.is_grad_enabled() and weight.dtype != torch.float16 and not transforms
    early = tuple(is_early and each is not None and each.requires_grad for each in (hidden, weight, bias))
    loss: Tensor = _ChunkedLoss.apply(hidden, weight, bias, target, _Call(settings, total, early))[0]  # type: ignore[no-untyped-call]
    return loss


def _at_once(hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, total: bool, *options: Any) -> Tensor:
    """For a graph with no opkiln operator. A loop would tie it to one number of rows."""
    losses: Tensor = _Settings(*options).losses(linear(hidden, weight, bias), target)
    return losses.sum() if total else losses


def _loss_operator(*arguments: Any) -> Tensor:
    if _unfused.is_decomposing():
        return _at_once(*arguments)
    return _recorded(*arguments[:5], _Settings(*arguments[5:], is_traced=True))  # type: ignore[call-arg, misc]


def _loop_operator(*arguments: Any) -> list[Tensor]:
    try:
        with torch.no_grad():
            return _loop(*arguments[:6], _Settings(*arguments[6:]))  # type: ignore[call-arg]
    except (ArgumentError, DataError) as error:
        raise named(cross_entropy_rows.__name__, error, _NAME) from None


def _recorded_loop(*arguments: Any) -> list[Tensor]:
    """A program that has been decomposed calls the loop itself, and may be differentiated too."""
    if _unfused.is_decomposing():
        return _loop_operator(*arguments) if any(arguments[5]) else [_at_once(*arguments[:4], False, *arguments[6:])]
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in arguments[:3]):
        losses = _loss_operator(*arguments[:4], False, *arguments[6:])
        with torch.no_grad():
            return [losses, *(_recorded_loop(*arguments)[1:] if any(arguments[5]) else ())]
    with torch._C._AutoDispatchBelowAutograd():
        return [*torch.ops.opkiln.linear_cross_entropy_loop(*arguments)]


def _fake_loop(
    hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, row_weights: Any, needed: list[bool], *options: Any
) -> list[Tensor]:
    wide = torch.promote_types(weight.dtype, torch.float32)
    made = (hidden.shape, hidden.dtype), (weight.shape, wide), (weight.shape[:1], wide)
    gradients = [
        hidden.new_empty(shape, dtype=dtype) for (shape, dtype), need in zip(made, needed, strict=True) if need
    ]
    return [hidden.new_empty(target.shape, dtype=wide), *gradients]


# Saved programs hold these names and schemas.
_TENSORS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor target"
_OPTIONS = "Tensor ignore_index, Tensor label_smoothing, SymInt? chunk_size"
_library = torch.library.Library("opkiln", "FRAGMENT")
_library.define(f"{_NAME}({_TENSORS}, bool total, {_OPTIONS}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl(_NAME, _loss_operator, "CompositeImplicitAutograd")
_library.define(f"{_NAME}_loop({_TENSORS}, Tensor? row_weights, bool[] needed, {_OPTIONS}) -> Tensor[]")
_library.impl(f"{_NAME}_loop", _loop_operator, "CompositeExplicitAutograd")
_library.impl(f"{_NAME}_loop", _recorded_loop, "Autograd")
torch.library.register_fake(f"opkiln::{_NAME}_loop", _fake_loop, lib=_library)


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    options: tuple[int, float],
    reduction: str,
    chunk_size: int | None,
) -> Tensor:
    if is_autocast(hidden) and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != hidden.dtype:
            raise ArgumentError(f"{_NAME}: {name!r} has dtype {tensor.dtype}, but 'hidden' has {hidden.dtype}.")
        if tensor is not None and is_sharded(tensor) != is_sharded(hidden):
            raise ArgumentError(
                f"{_NAME}: only one of {name!r} and 'hidden' is a DTensor. Distribute both, or neither."
            )

    def losses(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, total: bool) -> Any:
        labels = target.flatten()
        tensors = hidden.reshape(labels.shape[0], hidden.shape[-1]), weight, bias, labels
        if not (torch.compiler.is_compiling() or torch._C._is_tracing()):
            loss = _recorded(*tensors, total, _Settings(*options, chunk_size))
        elif _unfused.is_wanted():
            loss = _at_once(*tensors, total, *options, chunk_size)
        elif _transforms_active():  # which can use no operator whose gradient is in Python
            loss = torch.compiler.disable(_recorded)(*tensors, total, _Settings(*options, chunk_size))
        else:
            # As tensors, so that a graph serves any value of them.
            ignore_index = torch.ones((), dtype=torch.int64, device="cpu") * options[0]
            smoothing = torch.ones((), dtype=torch.float64, device="cpu") * options[1]
            loss = torch.ops.opkiln.linear_cross_entropy(*tensors, total, ignore_index, smoothing, chunk_size)
        return loss if total else loss.reshape(target.shape)

    if is_sharded(hidden):
        from . import sharded_rows

        target = sharded_rows.beside_rows(target, hidden)
        loss = sharded_rows.on_own_rows(losses, hidden, weight, target, bias, reduction != "none")
    else:
        loss = losses(hidden, weight, target, bias, reduction != "none")
    return reduced(loss, target, options[0], reduction)  # type: ignore[no-any-return]
