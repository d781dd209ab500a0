"""Lets ZeRO run `opkiln.optim`'s optimizers."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

from opkiln import optim
from opkiln._errors import ArgumentError
from opkiln.deepspeed._changes import Changes


def accept_optimizers(changes: Changes) -> None:
    for kind in (optim.Adam, optim.AdamW, optim.Adagrad, optim.SGD, optim.Lion, optim.Lamb):
        if kind not in ZERO_SUPPORTED_OPTIMIZERS:
            ZERO_SUPPORTED_OPTIMIZERS.append(kind)
            changes.on_undo(ZERO_SUPPORTED_OPTIMIZERS.remove, kind)
    changes.wrap(DeepSpeedEngine, "_configure_optimizer", _configure_optimizer)
    for stage in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3):
        changes.wrap(stage, "initialize_optimizer_states", _keep_adagrad)


def _admitted(engine: Any, optimizer: Any) -> Any:
    """ZeRO steps a flat slice of each group's parameters, so nothing that needs a whole tensor sees one."""
    if not isinstance(optimizer, optim.FusedOptimizer) or not engine.zero_optimization():
        return optimizer
    if optimizer.max_grad_norm is not None:
        raise ArgumentError(
            "under ZeRO, 'max_grad_norm' would clip each rank's slice of the gradients by itself. "
            'Leave it out, and set "gradient_clipping" in DeepSpeed\'s configuration.'
        )
    if isinstance(optimizer, optim.Lamb):
        warnings.warn(
            "under ZeRO, Lamb has one trust ratio for each rank's slice of a parameter group, not one for each tensor.",
            stacklevel=2,
        )
    engine._config.zero_force_ds_cpu_optimizer = False  # which refuses other optimizers under offload, as too slow
    return optimizer


def _configure_optimizer(original: Callable[..., Any], engine: Any, client_optimizer: Any, *args: Any) -> Any:
    if callable(client_optimizer) and not isinstance(client_optimizer, torch.optim.Optimizer):
        return original(engine, lambda params: _admitted(engine, client_optimizer(params)), *args)
    return original(engine, _admitted(engine, client_optimizer), *args)


def _keep_adagrad(original: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
    """ZeRO swaps any subclass of torch's Adagrad for a plain one, to get state for its slices. Take just the state."""
    given = zero.optimizer
    result = original(zero, *args, **kwargs)
    if isinstance(given, optim.FusedOptimizer) and zero.optimizer is not given:
        given.state, given.param_groups = zero.optimizer.state, zero.optimizer.param_groups
        zero.optimizer = given
    return result
