"""The norm of all gradients together, in one read of them and with no copy."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from opkiln._adapters.torch import is_sharded
from opkiln._errors import ArgumentError
from opkiln._sum_of_squares import sum_of_squares
from opkiln.optim._items import as_real, is_dense


def _across_shards(total: float, grad: Any) -> float:
    """The sum of what each rank has found in its shards of gradients that are placed like this one."""
    mesh = grad.device_mesh
    if any(placement.is_partial() for placement in grad.placements):
        raise ArgumentError("max_grad_norm needs gradients that are summed already, but one is a Partial DTensor.")
    dtype = torch.float64 if mesh.device_type == "cpu" else torch.float32
    summed = torch.tensor(total, dtype=dtype).to(mesh.device_type)  # offloaded gradients are not where the mesh is
    for axis, placement in enumerate(grad.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(summed, group=mesh.get_group(axis))
    return float(summed)


def _real_values(grad: Any) -> Any:
    values = grad if is_dense(grad) else (grad.coalesce() if grad.is_sparse else grad).values()
    return as_real(values.resolve_conj())


def total_norm(grads: Sequence[Any]) -> float:
    local = [grad._local_tensor if is_sharded(grad) else grad for grad in grads]
    try:
        squares = sum_of_squares(local)
    except ArgumentError:  # the usual step has no time to look at each gradient first
        squares = sum_of_squares(list(map(_real_values, local)))
    # One read for each device and placement, as each read waits for the device.
    groups: dict[Hashable, tuple[Any, list[torch.Tensor]]] = {}
    for grad, square in zip(grads, squares, strict=True):
        place = (grad.device_mesh, grad.placements) if is_sharded(grad) else square.device
        groups.setdefault(place, (grad, []))[1].append(square)
    totals = [(grad, sum(torch.stack(group).tolist())) for grad, group in groups.values()]
    return math.sqrt(sum(_across_shards(total, grad) if is_sharded(grad) else total for grad, total in totals))
