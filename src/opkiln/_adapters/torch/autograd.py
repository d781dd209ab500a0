"""Records a call with torch's autograd."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from opkiln._adapters.torch.profiling import in_row, is_profiling, row_of
from opkiln._runtime.adapter import adapter_for
from opkiln._runtime.recording import Taped

_creates_graph, _is_compiling = torch.is_grad_enabled, torch.compiler.is_dynamo_compiling


class FusedOp(torch.autograd.Function):
    """It does what a `Recording` would, without that object and its calls, as they show in a small op's time."""

    @staticmethod
    def forward(ctx: Any, call: Taped, *tensors: Any) -> tuple[Any, ...]:
        tape, scalars, _ = ctx.call = call
        outputs = tape.passes.forward(tensors, scalars, True)
        ctx.save_for_backward(*tape.keep((*tensors, *outputs)))
        if tape.results > 1:
            ctx.set_materialize_grads(False)
        return tuple(outputs[: tape.results])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        tape, scalars, sizes = ctx.call
        passes, is_compiling = tape.passes, _is_compiling()  # as under compiled autograd
        if is_compiling and not passes.is_traceable:
            return torch.compiler.disable(FusedOp.backward)(ctx, *cotangents)  # type: ignore[no-any-return]
        kept = ctx.saved_tensors
        if _creates_graph():
            passes = passes.plain
            for tensor in kept:  # torch's own ops would read past a storage that has shrunk
                adapter_for(tensor).describe(tensor, "a tensor saved for the backward pass")
        backward = passes.backward
        if not is_compiling and is_profiling():
            backward = partial(in_row, passes.name, backward)
        found = backward(tape.restore((*kept, *cotangents, None)), scalars, tape.wanted, sizes)
        return None, *tape.spread((*found, None))


@cache
def recorder(op: str) -> Callable[..., Any]:
    """FusedOp.apply under the op's name, which is how torch names a profiler's row and a `grad_fn`."""
    named: Any = type(row_of(op), (FusedOp,), {})
    # Function.apply's own Python serves torch.func, whose calls do not come here.
    return super(torch.autograd.Function, named).apply  # type: ignore[no-any-return]
