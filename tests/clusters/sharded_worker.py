"""One rank of test_sharded.py: ops on DTensors, against the same on whole tensors."""

import itertools
import os
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import opkiln
from opkiln import lang as kl
from opkiln import ops

dist.init_process_group("gloo")
MESH = init_device_mesh("cpu", (dist.get_world_size(),))
ROWS, COLUMNS, WHOLE = Shard(0), Shard(1), Replicate()
torch.manual_seed(0)


def spread(x, placement):
    if placement is None:
        return x
    if placement.is_partial():
        return DTensor.from_local(x / MESH.size(), MESH, [placement])
    return distribute_tensor(x, MESH, [placement])


def results(function, tensors):
    leaves = [each.requires_grad_() for each in tensors if each.is_floating_point()]
    made = function(*tensors)
    made = made if isinstance(made, tuple) else (made,)
    assert all(isinstance(each, DTensor) == isinstance(tensors[0], DTensor) for each in made)
    made = [each.full_tensor() if isinstance(each, DTensor) else each for each in made]
    if floats := [each.sin().sum() for each in made if each.requires_grad]:
        found = torch.autograd.grad(sum(floats), leaves, allow_unused=True, materialize_grads=True)
        made += [each.full_tensor() if isinstance(each, DTensor) else each for each in found]
    return made


def compare(op, reference, *placed):
    actual = results(op, [spread(x.clone(), placement) for x, placement in placed])
    expected = results(reference, [x.clone() for x, _ in placed])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=lambda text: f"{op}, {placed}: {text}")


def cross_entropy(logits, target, **options):
    return F.cross_entropy(logits.movedim(-1, 1), target, **options)


def linear_cross_entropy(hidden, weight, target, bias, **options):
    return cross_entropy(F.linear(hidden, weight, bias), target, **options)


x, target, head, bias = torch.randn(5, 8), torch.tensor([0, 7, -100, 3, 2]), torch.randn(9, 8), torch.randn(9)
LOSSES = [{"reduction": reduction, "label_smoothing": 0.1} for reduction in ("mean", "sum", "none")]

# Fallbacks are errors, so these run kernels.
for options in LOSSES:
    losses = partial(ops.cross_entropy, **options), partial(cross_entropy, **options)
    for labels in (ROWS, WHOLE, None):
        compare(*losses, (x, ROWS), (target, labels))
    compare(*losses, (torch.stack([x, -x]), Shard(1)), (torch.stack([target] * 2), Shard(1)))
    losses = partial(ops.linear_cross_entropy, chunk_size=2, **options), partial(linear_cross_entropy, **options)
    for rows, weights, labels in ((ROWS, WHOLE, ROWS), (ROWS, ROWS, None), (WHOLE, ROWS, WHOLE), (COLUMNS, ROWS, ROWS)):
        compare(*losses, (x, rows), (head, weights), (target, labels), (bias, weights))
    compare(*losses, (x[:1], ROWS), (head, WHOLE), (target[:1], ROWS), (bias, WHOLE))  # a rank has no rows
    compare(*losses, (torch.stack([x, -x]), Shard(1)), (head, WHOLE), (torch.stack([target] * 2), None), (bias, WHOLE))
loss = opkiln.nn.CrossEntropyLoss()(spread(x, ROWS), spread(target, ROWS))
assert loss.item() == pytest.approx(F.cross_entropy(x, target).item())
assert ops.cross_entropy(spread(x.bfloat16(), ROWS), target).dtype == torch.bfloat16
with pytest.raises(opkiln.ArgumentError, match="only one of 'weight' and 'hidden' is a DTensor"):
    ops.linear_cross_entropy(spread(x, ROWS), head, target)

compiled = torch.compile(lambda *tensors: ops.cross_entropy(*tensors), backend="aot_eager")
compare(compiled, cross_entropy, (x, ROWS), (target, ROWS))

del os.environ["OPKILN_FALLBACK"]
warnings.simplefilter("ignore", opkiln.FallbackWarning)
for options, placement in itertools.product(LOSSES, (COLUMNS, Partial())):
    losses = partial(ops.cross_entropy, **options), partial(cross_entropy, **options)
    compare(*losses, (x, placement), (target, WHOLE))
with pytest.raises(opkiln.DataError, match=r"^cross_entropy: "):
    ops.cross_entropy(spread(x, COLUMNS), target + 1)


@opkiln.op
def of_its_own(x: kl.Tensor, factor: float = 2.0):
    """What the fallback makes from nothing. The total rules out a kernel."""
    return kl.columns(x) + 1, x * kl.columns(x) / kl.amax(x, axis=None), kl.width(x) * factor, kl.prod(x)


def own_formula(x):
    columns = torch.arange(8).expand(5, 8)
    return columns + 1, x * columns / x.max(), torch.tensor(16.0), x.prod(-1, keepdim=True)


@opkiln.op
def snapped(x: kl.Tensor, unused: kl.Tensor):
    return kl.round(x) / kl.amax(x, axis=None)


snapped.gradient(lambda grad, y: (grad, None))

for placement in (ROWS, COLUMNS, Partial()):
    compare(of_its_own, own_formula, (x, placement))
    compare(snapped, lambda x, unused: x + (x.round() / x.max() - x).detach(), (x, placement), (x, placement))


@opkiln.op
def of_integers(x: kl.Tensor):
    whole = kl.cast(x * 50, kl.int32)
    return (whole << 2) + (whole >> 1), kl.sum(whole) + 1, kl.amax(x), kl.amin(x, axis=None), kl.prod(x, axis=None)


def integers_formula(x):
    whole = (x * 50).long()
    return (whole << 2) + (whole >> 1), whole.sum(-1, keepdim=True) + 1, x.amax(-1, keepdim=True), x.min(), x.prod()


for placement, part in itertools.product((ROWS, COLUMNS, Partial()), (x, x[:1], x[:, :1])):  # with empty shards
    compare(of_integers, integers_formula, (part, placement))
for column in (0, 7):
    assert of_integers(spread(x.index_fill(1, torch.tensor(column), torch.nan), COLUMNS))[2].full_tensor().isnan().all()

# The catalogue, where a rank has only part of each row. In float64, as whole tensors then need no kernel either.
wide, narrow = torch.randn(5, 12).double(), torch.randn(5, 3).double()
for op, *tensors in (
    (ops.softmax, wide),
    (ops.layer_norm, wide, wide + 1, wide - 1),
    (ops.add_rms_norm, wide, wide + 1, wide - 1),
    (ops.rope, wide, wide.cos(), wide.sin()),
    (partial(ops.rope, interleaved=True), wide, wide.cos(), wide.sin()),
    (ops.lstm_cell, wide, -wide / 2, narrow),
    (ops.gru_cell, wide, -wide / 2, wide[:, :4]),
    (partial(ops.quantize, symmetric=False), wide),
    (lambda x: ops.dequantize(*ops.quantize(x, bits=4, group_size=6), bits=4), wide),
):
    for placement in (COLUMNS, Partial()):
        compare(op, op, *((each, placement) for each in tensors))
dist.barrier()
print(f"rank {dist.get_rank()} is done", flush=True)
dist.destroy_process_group()
