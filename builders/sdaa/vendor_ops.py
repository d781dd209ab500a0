"""torch_sdaa's fused Adam."""

from typing import Any

import torch

from opkiln import Op
from opkiln.backend import VendorOp

from .. import _fused_adam as fused_adam


def _takes(param: Any) -> bool:
    return bool(param.dtype == torch.float32)  # what it does with other dtypes is not published


def _launch(lists: list[list[Any]], step: fused_adam.Step) -> None:
    numbers = (step.beta1, step.beta2, step.eps, step.lr, step.weight_decay)
    corrects_bias = 1
    torch.ops.sdaa.fused_adam(*lists, [], *numbers, step.decoupled_weight_decay, step.step, corrects_bias)


def for_op(op: Op) -> VendorOp | None:
    return fused_adam.for_op(op, "sdaa::fused_adam", _takes, _launch)
