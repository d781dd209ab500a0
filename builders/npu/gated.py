"""torch_npu's gated activations, which take one tensor and halve it.

Joining two tensors first would move more memory than not fusing at all, so they must already be its halves.
The gradient still goes to the halves, as hooks on them expect, and not straight to the tensor that they came from.
"""

from collections.abc import Mapping
from typing import Any

import torch


def _joined_layout(half: Any) -> tuple[list[int], list[int]]:
    sizes = [*half.shape[:-1], 2 * half.shape[-1]]
    strides = [1]
    for size in sizes[:0:-1]:
        strides.insert(0, strides[0] * size)
    return sizes, strides


def are_halves(left: Any, right: Any) -> bool:
    """Whether they lie side by side along the last axis of one contiguous tensor."""
    if left.shape != right.shape or right.storage_offset() != left.storage_offset() + left.shape[-1]:
        return False
    strides = _joined_layout(left)[1]
    axes = [axis for axis, size in enumerate(left.shape) if size > 1]
    is_dense = all(left.stride(axis) == right.stride(axis) == strides[axis] for axis in axes)
    return is_dense and left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()


def _joined(left: Any, right: Any) -> Any:
    # Hooks on saved tensors, as in offloading, can bring the halves back apart.
    return left.as_strided(*_joined_layout(left)) if are_halves(left, right) else torch.cat((left, right), -1)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Any, up: Any) -> Any:
        ctx.save_for_backward(gate, up)
        return torch.ops.npu.npu_swiglu(_joined(gate, up), -1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), _joined(*ctx.saved_tensors), -1).chunk(2, -1)


class _GeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Any, right: Any, approximate: int, gate_is_left: bool) -> Any:
        ctx.options = (-1, approximate, gate_is_left)
        y, activated = torch.ops.npu.npu_geglu(_joined(left, right), *ctx.options)
        ctx.save_for_backward(left, right, activated)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        *halves, activated = ctx.saved_tensors
        return *torch.ops.npu.npu_geglu_grad(grad, _joined(*halves), activated, *ctx.options).chunk(2, -1), None, None


def swiglu(call: Mapping[str, Any]) -> Any:
    return _SwiGLU.apply(call["gate"], call["up"])  # type: ignore[no-untyped-call]


def geglu(call: Mapping[str, Any]) -> Any:
    gate, up = call["gate"], call["up"]
    gate_is_left = gate.storage_offset() < up.storage_offset()
    halves = (gate, up) if gate_is_left else (up, gate)
    return _GeGLU.apply(*halves, int(call["approximate"] == "tanh"), gate_is_left)  # type: ignore[no-untyped-call]
