"""The MLPs. Each call looks at its layers again, as adapters and hooks are often added after patching."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opkiln import ops
from opkiln._patch.replacement import (
    UNFAMILIAR,
    Forward,
    Replacement,
    is_observed,
    qualified_name,
    uses_exactly,
    why_not_bypassed,
)

# "silu", or GELU's `approximate`.
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "none",
    "transformers.activations.AccurateGELUActivation": "tanh",
    "transformers.activations.FastGELUActivation": "tanh",
    "transformers.activations.GELUTanh": "tanh",
    "transformers.activations.NewGELUActivation": "tanh",
    "transformers.activations.PytorchGELUTanh": "tanh",
}


def _form(activation: Any) -> str | None:
    if type(activation) is torch.nn.GELU:
        return activation.approximate
    return _ACTIVATIONS.get(qualified_name(type(activation)))


def _why_not_fused(activation: Any, forms: tuple[str, ...]) -> str | None:
    if _form(activation) not in forms:
        return f"no fused op has its activation, {type(activation).__name__}"
    return "its activation has hooks that would be skipped" if is_observed(activation) else None


def _keeps_only_its_input(layer: Any) -> bool:
    """Whether it is a plain Linear that is being trained, in eager mode; a compiler makes its own choices."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return False
    return not why_not_bypassed("down_proj", layer, "torch.nn.modules.linear.Linear") and layer.weight.requires_grad


class GatedMLP(Replacement):
    """Its projections are still called, so they may be anything: LoRA layers, say."""

    def label(self, module: Any) -> str:
        return "swiglu" if _form(module.act_fn) == "silu" else "geglu"

    def obstacle(self, module: Any, stock: Forward) -> str | None:
        if not uses_exactly(stock, "gate_proj up_proj down_proj act_fn"):
            return UNFAMILIAR
        return _why_not_fused(module.act_fn, ("silu", "none", "tanh"))

    def fused(self, stock: Forward) -> Forward:
        def forward(self: Any, x: Tensor) -> Any:
            form = _form(self.act_fn)
            if form is None or is_observed(self.act_fn):
                return stock(self, x)
            gate, up = self.gate_proj(x), self.up_proj(x)

            def finish(gate: Tensor, up: Tensor) -> Any:
                return self.down_proj(ops.swiglu(gate, up) if form == "silu" else ops.geglu(gate, up, approximate=form))

            if _keeps_only_its_input(self.down_proj):
                # The activation is cheaper to compute again than to keep. The backward pass stops doing so
                # as soon as it has that, which is before the matrix product.
                return checkpoint(finish, gate, up, use_reentrant=False, preserve_rng_state=False)
            return finish(gate, up)

        return forward


def _why_no_bias_gelu(mlp: Any) -> str | None:
    return _why_not_fused(mlp.act, ("none", "tanh")) or why_not_bypassed(
        "c_fc", mlp.c_fc, "transformers.pytorch_utils.Conv1D"
    )


class BiasGeluMLP(Replacement):
    """GPT-2's. The first projection's bias moves into the activation."""

    def label(self, module: Any) -> str:
        return "bias_gelu"

    def obstacle(self, module: Any, stock: Forward) -> str | None:
        return _why_no_bias_gelu(module) if uses_exactly(stock, "c_fc act c_proj dropout") else UNFAMILIAR

    def fused(self, stock: Forward) -> Forward:
        def forward(self: Any, hidden_states: Tensor) -> Any:
            if _why_no_bias_gelu(self):
                return stock(self, hidden_states)
            wide = ops.bias_gelu(hidden_states @ self.c_fc.weight, self.c_fc.bias, approximate=_form(self.act))
            return self.dropout(self.c_proj(wide))

        return forward
