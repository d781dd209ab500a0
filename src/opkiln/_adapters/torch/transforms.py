"""Keeps a hand-written gradient where no kernel can run, as under torch.func, in forward mode and for DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from opkiln._runtime.recording import Taped


def running() -> set[str]:
    """Among torch.func's Grad, Jvp, Vmap and Functionalize."""
    return {each.key().name for each in _functorch.get_interpreter_stack() or ()}


def are_differentiating() -> bool:
    """Then torch can use no operator whose gradient is in Python."""
    return not running().isdisjoint(("Grad", "Jvp"))


are_differentiating._dynamo_marked_constant = True  # type: ignore[attr-defined]  # so it is run, and not traced


def _primal(tensor: Any) -> Any:
    if not _functorch.is_batchedtensor(tensor):  # which has no rule for unpack_dual
        return forward_ad.unpack_dual(tensor).primal
    axis, level = _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)
    return _functorch._add_batch_dim(_primal(_functorch.get_unwrapped(tensor)), axis, level)


class _Call:
    """No tuple, which torch.func would take apart."""

    def __init__(self, taped: Taped) -> None:
        self.tape, self.scalars, self.sizes = taped

    def gradients(self, kept: Sequence[Any], cotangents: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        tensors = self.tape.restore((*kept, *cotangents, None))
        return self.tape.passes.backward(tensors, self.scalars, tuple(wanted), self.sizes)


class HandWrittenGradient(torch.autograd.Function):
    """Both passes are plain ops, so torch can batch them and differentiate them again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Any, ...]:
        return tuple(call.tape.passes.forward(tensors, call.scalars, False))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.call, *tensors = inputs
        ctx.results = [(each.shape, each.dtype) for each in output]
        kept = ctx.call.tape.keep((*tensors, *output))
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(torch.__version__ < "2.13")  # an older vmap rule may refuse None

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[1:]
        wanted = [n for n in ctx.call.tape.wanted if needed[n]]
        found = dict(zip(wanted, ctx.call.gradients(ctx.saved_tensors, cotangents, wanted), strict=True))
        return None, *map(found.get, range(len(needed)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        """The backward pass is linear in its cotangents, and this is its transpose."""
        wanted = [n for n in ctx.call.tape.wanted if tangents[n] is not None]
        floats = [n for n, (_, dtype) in enumerate(ctx.results) if dtype.is_floating_point]
        # torch turns forward mode off here, which would make the derivative of a tangent zero.
        with forward_ad._set_fwd_grad_enabled(True):
            kept = [*map(_primal, ctx.saved_tensors)]

            def pull(cotangents: dict[int, Any]) -> Any:
                return ctx.call.gradients(kept, [*map(cotangents.get, range(len(ctx.results)))], wanted)

            device = ctx.call.tape.passes.arguments.device
            zeros = {n: torch.zeros(ctx.results[n][0], dtype=ctx.results[n][1], device=device) for n in floats}
            [found] = torch.func.vjp(pull, zeros)[1]([tangents[n] for n in wanted])
        return tuple(map(found.get, range(len(ctx.results))))


def record(taped: Taped, *tensors: Any) -> Any:
    return HandWrittenGradient.apply(_Call(taped), *tensors)  # type: ignore[no-untyped-call]
