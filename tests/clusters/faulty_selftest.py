"""`opkiln selftest`, with rank 1 computing wrongly, rank 2 sending wrongly and rank 3 receiving wrongly."""

import os
import sys

import torch.distributed as dist

from opkiln._cli import main
from opkiln._runtime.kernel_call import KernelCall

RANK = int(os.environ["RANK"])
forward, all_reduce = KernelCall.forward, dist.all_reduce


def slightly_wrong(*args):
    outputs = forward(*args)
    outputs[0] *= 1.001
    return outputs


def flipping(tensor, group):
    if RANK == 2:
        tensor[2, -1] += 1
    all_reduce(tensor, group=group)
    if RANK == 3:
        tensor[0, 0] += 1


if RANK == 1:
    KernelCall.forward = slightly_wrong
dist.all_reduce = flipping
sys.exit(main(["selftest", *sys.argv[1:]]))
