"""The optimizers. Those that torch has derive from torch's, whose arguments, defaults and checks they keep."""

import inspect
import math
from typing import Any, TypeVar

import torch

from opkiln._errors import ArgumentError
from opkiln.optim._base import FusedOptimizer

_Class = TypeVar("_Class", bound=type)


def _with_full_signature(cls: _Class) -> _Class:
    """Show torch's arguments and ours to help() and inspect, in place of *args and **kwargs."""
    theirs = inspect.signature(cls.__bases__[-1]).parameters.values()
    ours = [each for each in inspect.signature(FusedOptimizer).parameters.values() if each.kind == each.KEYWORD_ONLY]
    cls.__signature__ = inspect.Signature([*theirs, *ours])  # type: ignore[attr-defined]
    return cls


class _AdamFamily(FusedOptimizer):
    update = "adam_step"
    _decoupled: bool

    def update_arguments(self, group: dict[str, Any]) -> dict[str, Any]:
        return {"decoupled_weight_decay": self._decoupled, **super().update_arguments(group)}

    def state_names(self, group: dict[str, Any]) -> list[str]:
        return ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(group["amsgrad"])


@_with_full_signature
class Adam(_AdamFamily, torch.optim.Adam):
    """A drop-in for torch.optim.Adam."""

    _decoupled = False


@_with_full_signature
class AdamW(_AdamFamily, torch.optim.AdamW):
    """A drop-in for torch.optim.AdamW."""

    _decoupled = True


@_with_full_signature
class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """A drop-in for torch.optim.Adagrad, for dense gradients."""

    update = "adagrad_step"

    def initial_value(self, name: str, group: dict[str, Any]) -> float:
        return float(self.defaults["initial_accumulator_value"])


@_with_full_signature
class SGD(FusedOptimizer, torch.optim.SGD):
    """A drop-in for torch.optim.SGD, for dense gradients."""

    update = "sgd_step"

    def state_names(self, group: dict[str, Any]) -> list[str]:
        return ["momentum_buffer"] if group["momentum"] else []


def _checked(**defaults: Any) -> dict[str, Any]:
    if len(defaults["betas"]) != 2 or not all(0 <= beta < 1 for beta in defaults["betas"]):
        raise ArgumentError(f"'betas' must be two numbers from 0 to below 1, not {defaults['betas']}.")
    for name, value in defaults.items():
        if name != "betas" and not value >= 0:
            raise ArgumentError(f"{name!r} must be 0 or more, not {value}.")
    return defaults


class Lion(FusedOptimizer):
    """Lion (Chen et al., 2023), with decoupled weight decay. `options` are FusedOptimizer's."""

    update = "lion_step"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        defaults = _checked(lr=lr, betas=betas, weight_decay=weight_decay, maximize=maximize, capturable=capturable)
        super().__init__(params, defaults, **options)


class Lamb(FusedOptimizer):
    """LAMB (You et al., 2020), with the trust ratio held between two bounds. `options` are FusedOptimizer's."""

    update = "lamb_step"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        min_trust: float = 0.0,
        max_trust: float = math.inf,
        maximize: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        if min_trust > max_trust:
            raise ArgumentError(f"'min_trust' ({min_trust}) is above 'max_trust' ({max_trust}).")
        defaults = _checked(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            bias_correction=bias_correction,
            min_trust=min_trust,
            max_trust=max_trust,
            maximize=maximize,
            capturable=capturable,
        )
        super().__init__(params, defaults, **options)
