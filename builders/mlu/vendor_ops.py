"""torch_mlu's fused Adam."""

from functools import cache
from typing import Any

import torch

from opkiln import Op
from opkiln.backend import VendorOp

from .. import _fused_adam as fused_adam


@cache
def _has_bfloat16(device: torch.device) -> bool:
    return bool(getattr(torch, device.type).get_device_properties(device.index).major >= 5)


def _takes(param: Any) -> bool:
    return param.numel() < 2**31 and (param.dtype != torch.bfloat16 or _has_bfloat16(param.device))


def _launch(lists: list[list[Any]], step: fused_adam.Step) -> None:
    never_read = torch.empty(1, dtype=torch.int32, device=lists[0][0].device)
    numbers = (step.lr, step.beta1, step.beta2, step.eps)
    corrects_bias = 1
    torch.ops.torch_mlu.fused_adam(
        never_read, *lists, *numbers, step.step, step.decoupled_weight_decay, corrects_bias, step.weight_decay
    )


def for_op(op: Op) -> VendorOp | None:
    return fused_adam.for_op(op, "torch_mlu::fused_adam", _takes, _launch)
