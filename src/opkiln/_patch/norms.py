"""The norms."""

from typing import Any

import torch
from torch import Tensor

from opkiln import ops
from opkiln._patch.replacement import UNFAMILIAR, Forward, Replacement, uses_exactly


class RMSNorm(Replacement):
    def label(self, module: Any) -> str:
        return "rms_norm"

    def obstacle(self, module: Any, stock: Forward) -> str | None:
        names = "dtype to torch float32 pow mean rsqrt variance_epsilon weight"
        return None if uses_exactly(stock, names) else UNFAMILIAR

    def fused(self, stock: Forward) -> Forward:
        def forward(self: Any, hidden_states: Tensor) -> Any:
            dtype = torch.promote_types(hidden_states.dtype, self.weight.dtype)  # of the stock result
            return ops.rms_norm(hidden_states.to(dtype), self.weight, self.variance_epsilon)

        return forward


class OffsetRMSNorm(Replacement):
    """Gemma's, which scales by 1 + weight."""

    methods = ("forward", "_norm")

    def label(self, module: Any) -> str:
        return "rms_norm"

    def obstacle(self, module: Any, stock: Forward) -> str | None:
        is_familiar = uses_exactly(stock, "_norm float weight type_as") and uses_exactly(
            module._norm, "torch rsqrt pow mean eps"
        )
        return None if is_familiar else UNFAMILIAR

    def fused(self, stock: Forward) -> Forward:
        def forward(self: Any, x: Tensor) -> Any:
            # Added in float32, as 16 bits would round a small weight away.
            return ops.rms_norm(x, 1 + self.weight.float(), self.eps)

        return forward


class LayerNorm(Replacement):
    def label(self, module: Any) -> str:
        return "layer_norm"

    def obstacle(self, module: Any, stock: Forward) -> str | None:
        return None if len(module.normalized_shape) == 1 else "it normalises more than one axis"

    def fused(self, stock: Forward) -> Forward:
        def forward(self: Any, input: Tensor) -> Any:
            if input.shape[-1:] != self.normalized_shape:
                return stock(self, input)  # which raises, where the op might broadcast
            return ops.layer_norm(input, self.weight, self.bias, self.eps)

        return forward
