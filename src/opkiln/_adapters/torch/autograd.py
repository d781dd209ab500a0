"""Records a call with torch's autograd."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from opkiln._adapters.torch.profiling import in_row, is_profiling, row_of
from opkiln._runtime.adapter import adapter_for
from opkiln._runtime.recording import Recording


class FusedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, scalars: list[float], *tensors: Any) -> tuple[Any, ...]:
        results, kept = recording.forward(tensors, scalars)
        ctx.recording, ctx.scalars = recording, scalars
        if len(results) > 1:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        create_graph, kept = torch.is_grad_enabled(), ctx.saved_tensors
        if create_graph:  # torch's own ops would read past a storage that has shrunk
            for tensor in kept:
                adapter_for(tensor).describe(tensor, "a tensor saved for the backward pass")
        if is_profiling():
            work = partial(ctx.recording.backward, kept, cotangents, ctx.scalars, plain=create_graph)
            return None, None, *in_row(ctx.recording.name, work)
        return None, None, *ctx.recording.backward(kept, cotangents, ctx.scalars, plain=create_graph)


@cache
def recorder(op: str) -> Callable[..., Any]:
    """FusedOp.apply under the op's name, which is how torch names a profiler's row and a `grad_fn`."""
    named: Any = type(row_of(op), (FusedOp,), {})
    # Function.apply's own Python serves torch.func, whose calls do not come here.
    return super(torch.autograd.Function, named).apply  # type: ignore[no-any-return]
