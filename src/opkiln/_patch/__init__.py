"""`opkiln.patch`: fused ops for the layers of one Hugging Face model."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from opkiln._errors import ArgumentError
from opkiln._patch.report import PatchReport

if TYPE_CHECKING:
    from torch.nn import Module

__all__ = ["patch"]


def patch(model: Module, *, keep_logits: bool = False) -> PatchReport:
    """Run this model's norms, MLP activations, RoPE and loss on fused ops. No other model is affected.

    It knows Llama, Mistral, Qwen2, Qwen3, Gemma and GPT-2. In training mode, a call with labels computes
    the loss without holding all the logits, and returns None for them unless `keep_logits` is set.
    The report says what was replaced and what was left alone, and its `undo()` restores the model.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise ArgumentError(
            f"patch: 'model' is a {type(model).__name__}, but must be a torch.nn.Module. "
            "For a pipeline or a Trainer, pass its .model."
        )
    if not isinstance(keep_logits, bool):
        raise ArgumentError(f"patch: 'keep_logits' must be True or False, not {keep_logits!r}.")

    from opkiln._patch import families, swap

    replaced, left_alone, modules = {}, {}, []
    for name, module, replacement, obstacle in families.survey(model):
        if replacement is None or obstacle:
            left_alone[name] = obstacle or "not a layer that opkiln knows"
        else:
            swap.switch_on(module, replacement, swap.Options(keep_logits))
            replaced[name] = replacement.label(module)
            modules.append(module)
    return PatchReport(type(model).__name__, replaced, left_alone, modules)
