"""Makes a step of DeepSpeed's CPU optimizers one launch for each group.

Their own loops call the module for each parameter, and for a small one the call would outlast the kernel.
"""

import functools
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.lion import DeepSpeedCPULion

from opkiln._interrupts import run_uninterrupted
from opkiln.deepspeed._changes import Changes
from opkiln.deepspeed._host_optimizers import HostOptimizer

_MODULES = {DeepSpeedCPUAdam: "ds_opt_adam", DeepSpeedCPUAdagrad: "ds_opt_adagrad", DeepSpeedCPULion: "ds_opt_lion"}


def gather_steps(changes: Changes) -> None:
    for kind, attribute in _MODULES.items():
        # torch puts step hooks around `step` when a class is first used. The launch must come inside them.
        if not getattr(kind.step, "hooked", False):
            kind.step = _with_hooks(kind, kind.step)
        changes.set_attribute(kind, "step", _with_hooks(kind, _gathering(kind.step.__wrapped__, attribute)))


def _with_hooks(kind: Any, step: Callable[..., Any]) -> Any:
    hooked = kind.profile_hook_step(step)
    hooked.hooked = True
    return hooked


def _gathering(original: Callable[..., Any], attribute: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(optimizer: Any, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        module = getattr(optimizer, attribute, None)
        if args or kwargs or not isinstance(module, HostOptimizer):
            return original(optimizer, closure, *args, **kwargs)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not _stepped(optimizer, module):
            original(optimizer)
        return loss

    return step


def _stepped(optimizer: Any, module: HostOptimizer) -> bool:
    """It leaves to DeepSpeed's loop any step that makes state, has a sparse gradient or meets a parameter twice."""
    groups = []
    for group in optimizer.param_groups:
        params = [param for param in group["params"] if param.grad is not None]
        grads, states = list(map(attrgetter("grad"), params)), list(map(optimizer.state.get, params))
        if not all(states) or any(map(attrgetter("is_sparse"), grads)) or len(set(map(id, params))) < len(params):
            return False
        groups.append((group, params, grads, states))
    actions = []
    for group, params, grads, states in groups:
        steps = [float(state["step"]) + 1 for state in states]
        columns = [list(map(itemgetter(name), states)) for name in module._state_names]
        scalars = module._scalars(optimizer.opt_id, group, steps[0] if len(set(steps)) == 1 else steps)
        actions += [functools.partial(module._update.many, [params, grads, *columns], scalars)]
        actions += [functools.partial(_count, states)]
    run_uninterrupted(actions)
    return True


def _count(states: list[Any]) -> None:
    for state in states:
        state["step"] += 1
