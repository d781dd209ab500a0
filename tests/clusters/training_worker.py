"""One rank of test_training.py. Fallbacks are errors unless it says otherwise, so what passes ran as kernels."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional

import opkiln
from opkiln import ops

dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh("cpu", (RANKS,))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(wrap, ours, theirs, clip=None):
    """Against one process that has the whole batch, and torch's layers."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 7), torch.nn.Linear(7, 1)]  # a rank's shard of the last is empty
    stock = torch.nn.Sequential(layers[0], torch.nn.RMSNorm(7, 1e-6), layers[1])
    model = copy.deepcopy(stock)
    model[1] = opkiln.nn.RMSNorm(7, 1e-6)
    model = wrap(model)
    optimizer, reference = ours(model.parameters(), lr=0.05, max_grad_norm=clip), theirs(stock.parameters(), lr=0.05)
    for number in range(4):
        batch = torch.randn(RANKS, 5, 6)
        model(batch[RANK]).square().mean().backward()
        stock(batch).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), clip or 1e9)
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        assert clip is None or optimizer.grad_norm == pytest.approx(float(norm), rel=1e-4)
        if number == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close([*map(whole, model.parameters())], list(stock.parameters()), rtol=1e-4, atol=1e-5)
    return model


def fsdp(model):
    return fully_shard(model, mesh=MESH)


def compare(op, reference, *placed):
    torch.manual_seed(0)
    plain = [torch.randn(shape).requires_grad_() for shape, _ in placed]
    sharded = [
        distribute_tensor(x.detach(), MESH, [at]).requires_grad_() for x, (_, at) in zip(plain, placed, strict=True)
    ]
    actual, expected = op(*sharded), reference(*plain)
    torch.testing.assert_close(whole(actual), expected)
    whole(actual).square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close([whole(x.grad) for x in sharded], [x.grad for x in plain], rtol=1e-4, atol=1e-4)


def rms_norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


train(torch.nn.parallel.DistributedDataParallel, opkiln.optim.AdamW, torch.optim.AdamW, clip=0.1)
sharded_model = train(fsdp, opkiln.optim.AdamW, torch.optim.AdamW)
assert sharded_model[2].weight.to_local().numel() == (7 if RANK == 0 else 0)
train(fsdp, opkiln.optim.SGD, torch.optim.SGD, clip=0.1)
compare(ops.rms_norm, rms_norm, ((2, 5, 8), Shard(1)), ((8,), Replicate()))
compare(ops.rms_norm, rms_norm, ((2, 8), Replicate()), ((8,), Replicate()))
compare(ops.swiglu, lambda gate, up: functional.silu(gate) * up, ((1, 9), Shard(0)), ((1, 9), Shard(0)))
compare(ops.bias_gelu, lambda x, bias: functional.gelu(x + bias), ((3, 9), Shard(1)), ((9,), Shard(0)))

weight = distribute_tensor(torch.ones(4), MESH, [Shard(0)]).requires_grad_()
loss, weight.grad = (weight * weight).sum(), torch.ones_like(weight)
opkiln.optim.SGD([weight]).step()
with pytest.raises(RuntimeError, match="modified by an inplace operation"):
    loss.backward()

weight = distribute_tensor(torch.ones(4).bfloat16(), MESH, [Shard(0)])
weight.grad = torch.ones_like(weight)
mastered = opkiln.optim.SGD([weight], lr=0.5, master_weights=True)
mastered.step()
weight.fill_(3)
mastered.step()
assert weight.full_tensor().tolist() == [2.5] * 4

# These need other ranks' data.
del os.environ["OPKILN_FALLBACK"]
with pytest.warns(opkiln.FallbackWarning, match="own shards"):
    compare(ops.rms_norm, rms_norm, ((3, 8), Shard(1)), ((8,), Shard(0)))
with pytest.warns(opkiln.FallbackWarning, match="own shards"):
    train(fsdp, opkiln.optim.Lamb, opkiln.optim.Lamb)
dist.barrier()
print(f"rank {RANK} is done", flush=True)
dist.destroy_process_group()
