"""The causal language-model loss. The model's own forward runs, with a stand-in for `self`."""

import dis
import inspect
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from opkiln import ops
from opkiln._errors import ArgumentError
from opkiln._patch.replacement import UNFAMILIAR, Forward, Replacement, code_of, why_not_bypassed

_LOSS_MODULE = "transformers.loss.loss_utils"


def _parameter_names(function: Forward) -> list[str]:
    return list(inspect.signature(function).parameters)


def _has_stock_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    # Not through the loss_function property, which logs a warning for GPT-2.
    chosen = LOSS_MAPPING.get(getattr(model, "loss_type", None) or "ForCausalLM")
    return model.__dict__.get("_loss_function", chosen) is ForCausalLMLoss


def _why_head_is_called(model: Any) -> str | None:
    return why_not_bypassed("lm_head", model.lm_head, "torch.nn.modules.linear.Linear")


class _WithFusedLoss:
    """The model, but for its loss_function."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def loss_function(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = torch.full_like(labels, ignore_index)
            shift_labels[..., :-1] = labels[..., 1:]
        source = self._source(logits)
        if shift_labels.numel() != source.shape[:-1].numel():
            raise ArgumentError(
                f"The labels have shape {tuple(shift_labels.shape)}, but the model predicts "
                f"{tuple(source.shape[:-1])} tokens. Give one label for each; {ignore_index} skips one."
            )
        target = shift_labels.reshape(source.shape[:-1]).to(source.device)
        reduction = "mean" if num_items_in_batch is None else "sum"
        loss = self._loss(source, target, ignore_index=ignore_index, reduction=reduction).float()
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    def _source(self, logits: Tensor) -> Tensor:
        return logits

    def _loss(self, source: Tensor, target: Tensor, **options: Any) -> Tensor:
        # Under autocast the op gives a float32 loss, with no float32 copy of the logits.
        is_narrow = source.dtype.itemsize < 4 and not source.is_meta
        with torch.autocast(source.device.type) if is_narrow else nullcontext():
            loss: Tensor = ops.cross_entropy(source, target, **options)
        return loss


class _WithoutLogits(_WithFusedLoss):
    """Here lm_head only notes its input, and the loss applies it a chunk at a time."""

    _hidden: Tensor

    def lm_head(self, hidden: Tensor) -> None:
        self._hidden = hidden

    def _source(self, logits: Tensor) -> Tensor:
        return self._hidden

    def _loss(self, source: Tensor, target: Tensor, **options: Any) -> Tensor:
        head = self._model.lm_head
        loss: Tensor = ops.linear_cross_entropy(source, head.weight, target, head.bias, **options)
        return loss


def _passes_logits_straight_on(stock: Forward) -> bool:
    """Whether it gives lm_head's result to loss_function without scaling, capping or casting it."""
    code = code_of(stock)
    if code is None or code.co_freevars or "labels" not in code.co_varnames[: code.co_argcount]:
        return False
    stores = [each.argrepr for each in dis.get_instructions(code) if each.opname.startswith("STORE_FAST")]
    stored = [names.partition(",")[0] for names in stores]  # Python 3.13 pairs a store with the next step
    names = set(code.co_names)
    return stored.count("logits") == 1 and {"lm_head", "loss_function"} <= names and "float" not in names


class CausalLoss(Replacement):
    methods = ("forward", "loss_function")
    is_scriptable = False  # nor is the stock model, and accelerate would unwrap its forward down to the stock one

    def label(self, module: Any) -> str:
        return "cross_entropy" if module._opkiln_options.keep_logits else "linear_cross_entropy"

    def obstacle(self, module: Any, stock: Forward) -> str | None:
        loss = getattr(sys.modules.get(_LOSS_MODULE), "ForCausalLMLoss", None)
        expected = _parameter_names(_WithFusedLoss.loss_function)[1:]
        if loss is None or _parameter_names(loss) != expected or not _passes_logits_straight_on(stock):
            return UNFAMILIAR
        return _why_head_is_called(module) if _has_stock_loss(module) else "it has its own loss_function"

    def fused(self, stock: Forward) -> Forward:
        position = _parameter_names(stock).index("labels") - 1

        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            labels = args[position] if len(args) > position else kwargs.get("labels")
            if labels is None or not _has_stock_loss(self):
                return stock(self, *args, **kwargs)
            # In a tuple, missing logits would move everything after them.
            return_dict = kwargs.get("return_dict")
            is_tuple = not (self.config.return_dict if return_dict is None else return_dict)
            if not self.training or self._opkiln_options.keep_logits or is_tuple or _why_head_is_called(self):
                return stock(_WithFusedLoss(self), *args, **kwargs)
            return stock(_WithoutLogits(self), *args, **kwargs)

        return forward
