"""cpu_adam, cpu_adagrad and cpu_lion, which update one tensor at a call."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from opkiln._errors import ArgumentError
from opkiln.deepspeed._kernels import deepspeed_adam_rollback
from opkiln.deepspeed._module import Module
from opkiln.deepspeed._updates import UNCORRECTED, Update, alike


class HostOptimizer(Module):
    _on_host = True
    _update: ClassVar[Update]
    _state_names: ClassVar[tuple[str, ...]]

    def _scalars(self, optimizer_id: int, group: dict[str, Any], step: Any) -> tuple[Any, ...]:
        """What the op takes for one of the parameter groups of DeepSpeed's class."""
        raise NotImplementedError


class CPUAdam(HostOptimizer):
    _title = "cpu_adam"
    _state_names = ("exp_avg", "exp_avg_sq")
    _update = Update("adam_step")
    _ops = (_update.op,)

    def __init__(self, load_original: Callable[[], Any]) -> None:
        super().__init__(load_original)
        self._created: dict[int, tuple[float, float, float, float, float, bool]] = {}
        self._original: Any = None

    def __getattr__(self, name: str) -> Any:
        """ZenFlow's worker is a C++ loop around DeepSpeed's own kernel, so it needs that module and its optimizers."""
        if not name.startswith("zenflow_"):
            return super().__getattr__(name)
        if self._original is None:
            original = self._load_original()
            for optimizer_id, settings in self._created.items():
                original.create_adam(optimizer_id, *settings, False)
            self._original = original
        return getattr(self._original, name)

    def create_adam(
        self,
        optimizer_id: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        adamw_mode: bool,
        should_log: bool,
    ) -> int:
        self._created[optimizer_id] = (lr, beta1, beta2, eps, weight_decay, bool(adamw_mode))
        if self._original is not None:
            self._original.create_adam(optimizer_id, *self._created[optimizer_id], False)
        return 0

    def destroy_adam(self, optimizer_id: int) -> int:
        if self._created.pop(optimizer_id, None) and self._original is not None:
            self._original.destroy_adam(optimizer_id)
        return 0

    def _is_decoupled(self, optimizer_id: int) -> bool:
        try:
            return self._created[optimizer_id][5]
        except KeyError:
            raise ArgumentError(f"cpu_adam has no optimizer {optimizer_id!r}. Call create_adam first.") from None

    def _scalars(self, optimizer_id: int, group: dict[str, Any], step: Any) -> tuple[Any, ...]:
        numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        return step if group["bias_correction"] else UNCORRECTED, *numbers, self._is_decoupled(optimizer_id), False, 1.0

    def adam_update(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
    ) -> int:
        settings = (optimizer_id, step, lr, beta1, beta2, eps, weight_decay, bias_correction)
        return self.adam_update_scaled(*settings, param, grad, exp_avg, exp_avg_sq, 1.0)

    def adam_update_scaled(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad_scale: float,
    ) -> int:
        count = step if bias_correction else UNCORRECTED
        scalars = (count, lr, beta1, beta2, eps, weight_decay, self._is_decoupled(optimizer_id), False, grad_scale)
        self._update.one((param, grad, exp_avg, exp_avg_sq), scalars)
        return 0

    def adam_update_scaled_copy(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad_scale: float,
        copy: Tensor,
    ) -> int:
        count = step if bias_correction else UNCORRECTED
        param, grad, exp_avg, exp_avg_sq, copy = alike(self._title, (param, grad, exp_avg, exp_avg_sq, copy))
        with torch.no_grad():
            self._update.op(
                *(copy, grad, exp_avg, exp_avg_sq),
                *map(float, (count, lr, beta1, beta2, eps, weight_decay)),
                decoupled_weight_decay=self._is_decoupled(optimizer_id),
                grad_scale=float(grad_scale),
                master=param,
            )
        return 0

    def adam_rollback(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
    ) -> int:
        scalars = map(float, (step if bias_correction else UNCORRECTED, lr, beta1, beta2, eps, weight_decay))
        with torch.no_grad():
            tensors = alike(self._title, (param, grad, exp_avg, exp_avg_sq))
            deepspeed_adam_rollback(*tensors, *scalars, self._is_decoupled(optimizer_id))
        return 0

    def adam_copy_supported(self) -> bool:
        return True

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        """A tail runs the same arithmetic as the body, so pieces of any size give the same bits."""
        return 1


class CPUAdagrad(HostOptimizer):
    _title = "cpu_adagrad"
    _state_names = ("exp_avg_sq",)
    _update = Update("adagrad_step")
    _ops = (_update.op,)

    def create_adagrad(self, optimizer_id: int, lr: float, eps: float, weight_decay: float, should_log: bool) -> int:
        return 0  # each update brings all of its settings

    def destroy_adagrad(self, optimizer_id: int) -> int:
        return 0

    def _scalars(self, optimizer_id: int, group: dict[str, Any], step: Any) -> tuple[Any, ...]:
        return step, group["lr"], 0.0, group["eps"], group["weight_decay"], False, 1.0

    def adagrad_update(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        eps: float,
        weight_decay: float,
        param: Tensor,
        grad: Tensor,
        exp_avg_sq: Tensor,
    ) -> int:
        self._update.one((param, grad, exp_avg_sq), (step, lr, 0.0, eps, weight_decay, False, 1.0))
        return 0


class CPULion(HostOptimizer):
    _title = "cpu_lion"
    _state_names = ("exp_avg",)
    _update = Update("lion_step")
    _ops = (_update.op,)

    def create_lion(
        self, optimizer_id: int, lr: float, beta1: float, beta2: float, weight_decay: float, should_log: bool
    ) -> int:
        return 0  # each update brings all of its settings

    def destroy_lion(self, optimizer_id: int) -> int:
        return 0

    def _scalars(self, optimizer_id: int, group: dict[str, Any], step: Any) -> tuple[Any, ...]:
        return group["lr"], *group["betas"], group["weight_decay"], False, 1.0

    def lion_update(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        weight_decay: float,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
    ) -> int:
        self._update.one((param, grad, exp_avg), (lr, beta1, beta2, weight_decay, False, 1.0))
        return 0
