"""fused_adam, fused_lion and fused_lamb, on whichever device the tensors are.

As in DeepSpeed's CUDA and CPU kernels, `noop_flag` is not read: that would wait for the device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln._errors import ArgumentError
from opkiln.deepspeed._kernels import deepspeed_lamb
from opkiln.deepspeed._module import Module
from opkiln.deepspeed._updates import UNCORRECTED, Update, alike

Lists = Sequence[Sequence[Tensor]]


def _parameters_first(title: str, lists: Lists, count: int) -> Lists:
    if len(lists) != count or len(set(map(len, lists))) != 1:
        raise ArgumentError(
            f"{title} needs {count} lists of one length (gradients, parameters, state), "
            f"but got lists of {[len(each) for each in lists]} tensors."
        )
    grads, params, *states = lists
    return params, grads, *states


class FusedAdam(Module):
    _title = "fused_adam"
    _update = Update("adam_step")
    _ops = (_update.op,)

    def multi_tensor_adam(
        self,
        chunk_size: int,
        noop_flag: Tensor,
        tensor_lists: Lists,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        step: int,
        mode: int,
        bias_correction: int,
        weight_decay: float,
    ) -> None:
        count = step if bias_correction else UNCORRECTED
        scalars = (count, lr, beta1, beta2, eps, weight_decay, mode == 1, False, 1.0)
        self._update.many(_parameters_first(self._title, tensor_lists, 4), scalars)


class FusedLion(Module):
    _title = "fused_lion"
    _update = Update("lion_step")
    _ops = (_update.op,)

    def multi_tensor_lion(
        self,
        chunk_size: int,
        noop_flag: Tensor,
        tensor_lists: Lists,
        lr: float,
        beta1: float,
        beta2: float,
        step: int,
        weight_decay: float,
    ) -> None:
        self._update.many(_parameters_first(self._title, tensor_lists, 3), (lr, beta1, beta2, weight_decay, False, 1.0))


class FusedLamb(Module):
    _title = "fused_lamb"
    _ops = (deepspeed_lamb,)

    def lamb(
        self,
        param: Tensor,
        copy: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad: Tensor,
        lr: float,
        beta1: float,
        beta2: float,
        max_coeff: float,
        min_coeff: float,
        eps: float,
        grad_scale: float,
        step: int,
        eps_mode: int,
        bias_correction: int,
        weight_decay: float,
    ) -> Tensor:
        """Divides the gradient by `grad_scale`, fills `copy` unless that is empty, and returns the trust ratio."""
        tensors = alike(self._title, (param, grad, exp_avg, exp_avg_sq, *([copy] if copy.numel() else [])))
        step_size = lr * math.sqrt(1 - beta2**step) / (1 - beta1**step) if bias_correction else lr
        epsilons = (0, eps) if eps_mode else (eps, 0)
        scalars = (step_size, beta1, beta2, *epsilons, weight_decay, 1 / grad_scale, min_coeff, max_coeff)
        with torch.no_grad():
            trust: Tensor = deepspeed_lamb(*tensors[:4], *map(float, scalars), *tensors[4:])
        return trust.view(1)
