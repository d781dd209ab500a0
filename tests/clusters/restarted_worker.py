"""A training job for DLRover, in which the first rank to compile is killed by its compiler."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import opkiln

os.environ["WORKER"] = str(os.getpid())
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = opkiln.optim.AdamW(model.parameters(), lr=0.1)
losses = []
for _ in range(30):
    loss = model(torch.eye(4) + dist.get_rank()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10
Path(sys.argv[1], f"trained{dist.get_rank()}").write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.barrier()
dist.destroy_process_group()
