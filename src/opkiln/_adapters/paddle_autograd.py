"""Records a call with Paddle's autograd, and makes up for what its PyLayer gets wrong."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import paddle

from opkiln import OpkilnError
from opkiln.adapter import Recording

_FLOATS = (paddle.float32, paddle.bfloat16, paddle.float16, paddle.float64)
_NO_SECOND_DERIVATIVE = "has no second derivative under Paddle. Use Paddle's own function for that."
with paddle.base.dygraph.guard(paddle.CPUPlace()):
    _TOKEN = paddle.zeros([], "float64")  # only orders the nodes of a backward pass. auto_cast leaves float64 alone


class Recomputing(NamedTuple):
    """Like a Recording, for a function of Paddle's own ops. Paddle's `recompute` can be neither nested nor guarded."""

    function: Callable[..., Any]
    wanted: list[int]
    name: str = "a recomputed op"

    def forward(self, tensors: Sequence[Any], scalars: object) -> tuple[list[Any], list[Any]]:
        with paddle.amp.auto_cast(enable=False):
            return [self.function(*tensors)], list(tensors)

    def backward(self, kept: Sequence[Any], cotangents: Sequence[Any], scalars: object, *, plain: bool) -> list[Any]:
        if plain:
            raise OpkilnError(f"{self.name}, such as linear_cross_entropy, {_NO_SECOND_DERIVATIVE}")
        leaves = [tensor.detach() for tensor in kept]
        for position in self.wanted:
            leaves[position].stop_gradient = False
        with paddle.enable_grad():
            paddle.autograd.backward(self.forward(leaves, scalars)[0], list(cotangents))
        return [leaf.grad for leaf in leaves]


class _Inlet(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Hands one input its gradient. A PyLayer with several inputs fails when paddle.grad asks for only some."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, collect: Callable[[], Any]) -> Any:
        ctx.collect = collect
        return _TOKEN.detach()

    @staticmethod
    def backward(ctx: Any, token: Any) -> Any:
        return ctx.collect()


class _Passed:
    """Hides a call's tensors from PyLayer."""

    def __init__(self, recording: Recording | Recomputing, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
        self.recording, self.tensors, self.scalars = recording, tensors, scalars
        self.gradients: dict[int, Any] = {}
        self.context: Callable[[], object]


class FusedOp(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, token: Any, call: _Passed) -> tuple[Any, ...]:
        results, kept = call.recording.forward(call.tensors, call.scalars)
        ctx.recording, ctx.scalars, ctx.gradients = call.recording, call.scalars, call.gradients
        call.context = weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[result for result in results if result.dtype not in _FLOATS])
        ctx.tracked, ctx.views = [], {}
        for number, tensor in enumerate(kept):
            is_result = id(tensor) in map(id, results)
            if not tensor.stop_gradient or (is_result and tensor.dtype in _FLOATS):
                ctx.tracked.append(number)
            if is_result:  # or it and its own node would keep each other alive for ever
                kept[number] = tensor.detach()
            elif not tensor.is_contiguous():  # `recompute` forgets the strides of what is saved
                ctx.views[number] = tensor
        ctx.versions = [(weakref.ref(tensor), tensor.inplace_version) for tensor in kept]  # PyLayer checks none
        ctx.save_for_backward(*[tensor for number, tensor in enumerate(kept) if number not in ctx.views])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        name, kept, create_graph = ctx.recording.name, list(ctx.saved_tensor()), paddle.is_grad_enabled()
        for number, view in ctx.views.items():
            kept.insert(number, view)
        for tensor, (original, version) in zip(kept, ctx.versions, strict=True):
            if tensor is original() and tensor.inplace_version != version:
                raise OpkilnError(f"{name}: a tensor that its gradient needs was modified in place. Modify a copy.")
        if create_graph and any(kept[number].stop_gradient for number in ctx.tracked):
            raise OpkilnError(f"{name} is recomputed, or its gradient reads its result, so it {_NO_SECOND_DERIVATIVE}")
        ctx.gradients.update(enumerate(ctx.recording.backward(kept, cotangents, ctx.scalars, plain=create_graph)))
        return _TOKEN.detach()


def _refuse_if_spent(name: str, context: Callable[[], object], cotangent: Any) -> None:
    """After one backward(), Paddle drops a PyLayer's context, whatever `retain_graph` says, and crashes at the next."""
    if context() is None:
        raise OpkilnError(
            f"{name}: Paddle can run backward() through a custom op only once, even with retain_graph=True. "
            "Add the losses first, or use paddle.grad(..., retain_graph=True) for all passes but the last."
        )


def record(recording: Recording | Recomputing, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
    call = _Passed(recording, tensors, scalars)
    tokens = [_Inlet.apply(tensors[n], partial(call.gradients.pop, n)) for n in recording.wanted]
    results = FusedOp.apply(paddle._C_ops.add_n(tokens) if len(tokens) > 1 else tokens[0], call)
    tracked = next(result for result in results if not result.stop_gradient)
    tracked.register_hook(partial(_refuse_if_spent, recording.name, call.context))
    return results
