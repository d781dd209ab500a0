"""A vendor's fused Adam in the manner of Apex's, as Tecorigin's and Cambricon's both are."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch

from opkiln import Op
from opkiln.backend import VendorOp

Named = Mapping[str, Any]

_TENSORS = ("grad", "param", "exp_avg", "exp_avg_sq")
_LARGEST_BETA = 0.9999  # 1 - beta is taken in float32


class Step(NamedTuple):
    """What the tensors of one launch share."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    step: int
    decoupled_weight_decay: int


def _means_the_same(call: Named) -> bool:
    # A scalar in a tensor would have to be read back from the device.
    if not all(isinstance(call[name], numbers.Real) for name in (*Step._fields, "grad_scale", "maximize")):
        return False
    param = call["param"]
    return (
        call["master"] is None
        and call["max_exp_avg_sq"] is None
        and call["grad_scale"] == 1
        and not call["maximize"]
        and 1 <= call["step"] < 2**31
        and call["step"] % 1 == 0
        and all(0 <= call[name] <= _LARGEST_BETA for name in ("beta1", "beta2"))
        and all(call[name].shape == param.shape and call[name].is_contiguous() for name in _TENSORS)
        and call["grad"].dtype == param.dtype
        and call["exp_avg"].dtype == call["exp_avg_sq"].dtype == torch.float32
    )


def for_op(
    op: Op, name: str, takes: Callable[[Any], bool], launch: Callable[[list[list[Any]], Step], None]
) -> VendorOp | None:
    """`takes` is asked about a parameter. `launch` gets lists of gradients, parameters and the two moments."""
    namespace, operator = name.split("::")
    # A user's op may have the same name, and another meaning.
    if op.__name__ != "adam_step" or op is not import_module("opkiln.kernels.updates").adam_step:
        return None
    if not hasattr(getattr(torch.ops, namespace), operator):
        return None

    def run_many(calls: Sequence[Named]) -> None:
        groups: dict[tuple[torch.device, torch.dtype, Step], list[Named]] = {}
        for call in calls:
            lr, beta1, beta2, eps, decay = (float(call[field]) for field in Step._fields[:5])
            step = Step(lr, beta1, beta2, eps, decay, int(call["step"]), int(bool(call["decoupled_weight_decay"])))
            groups.setdefault((call["param"].device, call["param"].dtype, step), []).append(call)
        for (device, _, step), group in groups.items():
            lists = [[call[tensor] for call in group] for tensor in _TENSORS]
            with torch.no_grad(), getattr(torch, device.type).device(device.index):
                launch(lists, step)

    return VendorOp(
        name, lambda call: _means_the_same(call) and takes(call["param"]), lambda call: run_many([call]), run_many
    )
