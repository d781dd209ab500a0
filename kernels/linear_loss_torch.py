"""linear_cross_entropy for torch, with a backward pass that also works a chunk at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import opkiln

from .losses import cross_entropy_rows
from .tensors import is_autocast

Gradients = list[Tensor | None]  # of hidden, weight and bias


class _Problem(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    options: tuple[int, float]
    rows: int

    def chunks(self) -> Iterator[slice]:
        return (slice(first, first + self.rows) for first in range(0, max(len(self.hidden), 1), self.rows))

    def logits(self, chunk: slice) -> Tensor:
        return linear(self.hidden[chunk], self.weight, self.bias)

    def losses_of(self, logits: Tensor, chunk: slice) -> Any:
        return cross_entropy_rows(logits, self.target[chunk], *self.options, "none", logits.dtype.itemsize < 4)

    def losses(self) -> Tensor:
        return torch.cat([self.losses_of(self.logits(chunk), chunk) for chunk in self.chunks()])

    def losses_and_gradients(self, row_weights: Tensor, needed: tuple[bool, ...]) -> tuple[Tensor, Gradients]:
        """The gradients are those of sum(row_weights * losses). Sums over chunks are kept in float32."""
        hidden, weight = self.hidden, self.weight
        wide = torch.promote_types(weight.dtype, torch.float32)
        d_hidden = hidden.new_empty(hidden.shape) if needed[0] else None
        d_weight = d_bias = None
        losses = []
        # One buffer for every chunk: faulting in a new one takes as long as the product that fills it.
        buffer = hidden.new_empty(min(self.rows, len(hidden)), len(weight))
        for chunk in self.chunks():
            logits = buffer[: len(hidden[chunk])]
            if self.bias is None:
                torch.mm(hidden[chunk], weight.T, out=logits)
            else:
                torch.addmm(self.bias, hidden[chunk], weight.T, out=logits)
            logits = logits.detach().requires_grad_()
            with torch.enable_grad():
                loss = self.losses_of(logits, chunk)
            [d_logits] = torch.autograd.grad(loss, logits, row_weights[chunk].to(loss.dtype))
            losses.append(loss.detach())
            if d_hidden is not None:
                torch.mm(d_logits, weight, out=d_hidden[chunk])
            if needed[1]:
                if d_weight is None:
                    d_weight = (d_logits.T @ hidden[chunk]).to(wide)
                elif weight.dtype == wide:
                    d_weight.addmm_(d_logits.T, hidden[chunk])
                else:
                    d_weight += d_logits.T @ hidden[chunk]
            if needed[2]:
                d_bias = d_logits.sum(0, dtype=wide) + (0 if d_bias is None else d_bias)
            del d_logits  # before the next is made
        return torch.cat(losses), [d_hidden, d_weight, d_bias]


class _ChunkedLoss(torch.autograd.Function):
    """The losses of the rows, or their sum.

    A sum's gradients differ from call to call only by a factor, so they are made along with it, which
    saves computing the logits again. Not in float16, where only the loss scale keeps them from underflowing.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, problem: _Problem, total: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, problem.target)
        ctx.settings, ctx.gradients = problem[4:], None
        if total and weight.dtype != torch.float16:
            losses, ctx.gradients = problem.losses_and_gradients(hidden.new_ones(len(hidden)), ctx.needs_input_grad)
        else:
            losses = problem.losses()
        return losses.sum() if total else losses

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        problem = _Problem(*ctx.saved_tensors, *ctx.settings)
        row_weights, needed = cotangent.expand(len(problem.hidden)), ctx.needs_input_grad
        gradients, ctx.gradients = ctx.gradients, None
        if torch.is_grad_enabled():  # create_graph: this way holds all the logits, but can be differentiated
            # Through aliases, or with tied weights the path from hidden back to weight would count twice.
            aliases: list[Any] = [each if each is None else each.view_as(each) for each in problem[:3]]
            problem = problem._replace(hidden=aliases[0], weight=aliases[1], bias=aliases[2])
            inputs = [tensor for tensor, need in zip(aliases, needed, strict=False) if need]
            found = list(torch.autograd.grad(problem.losses(), inputs, row_weights, create_graph=True))
            gradients = [found.pop(0) if need else None for need in needed[:3]]
        elif gradients is None:
            with torch.autocast(cotangent.device.type, enabled=False):
                gradients = problem.losses_and_gradients(row_weights, needed)[1]
        else:
            gradients = [each if each is None else each.mul_(cotangent) for each in gradients]
        return *gradients, None, None


def _is_transformed() -> bool:
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    options: tuple[int, float],
    reduction: str,
    rows: int,
) -> Tensor:
    if is_autocast(hidden) and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != hidden.dtype:
            raise opkiln.ArgumentError(
                f"linear_cross_entropy: {name!r} has dtype {tensor.dtype}, but 'hidden' has {hidden.dtype}."
            )
    problem = _Problem(hidden, weight, bias, target, options, rows)
    training = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in problem[:3])
    if torch.compiler.is_compiling():
        # The compiler cannot trace a nested autograd call, but it can recompute each chunk.
        def losses(chunk: slice) -> Any:
            return problem.losses_of(problem.logits(chunk), chunk)

        loss = torch.cat(
            [checkpoint(lambda chunk=chunk: losses(chunk), use_reentrant=False) for chunk in problem.chunks()]
        )
    elif training and not _is_transformed():
        loss = _ChunkedLoss.apply(hidden, weight, bias, problem, reduction != "none")  # type: ignore[no-untyped-call]
    else:
        loss = problem.losses()
    if reduction == "none":
        return loss
    if reduction == "sum":
        return loss.sum()
    # With every row ignored, torch gives a NaN loss and zero gradients.
    count = (target.long() != options[0]).sum()
    return torch.where(count > 0, loss.sum() / count.clamp(min=1), torch.nan)
