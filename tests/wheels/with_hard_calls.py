"""Run in a new environment: far offsets, awkward layouts, a fork, torch.compile and an optimizer's odd steps."""

import copy
import mmap
import os
import signal

import torch
from torch.nn import functional

from opkiln import optim
from opkiln.ops import rms_norm

FAR = 2**31 + 24
torch.manual_seed(0)


def plain(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def check(op, x):
    x, weight = x.requires_grad_(), torch.randn(x.shape[-1], requires_grad=True)
    cotangent = torch.randn(x.shape)
    actual, expected = (
        (y, *torch.autograd.grad(y, (x, weight), cotangent)) for y in (op(x, weight), plain(x.contiguous(), weight))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


memory = mmap.mmap(-1, 4 * (FAR + 100), mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
for strides, offset in ((FAR, 1), 0), ((40, 1), FAR), ((1, 2), 1):
    check(rms_norm, torch.frombuffer(memory, dtype=torch.float32).as_strided((2, 37), strides, offset).normal_())

check(torch.compile(lambda x, weight: rms_norm(x, weight), fullgraph=True, backend="aot_eager"), torch.randn(3, 37))

torch.set_num_threads(3)
large = torch.randn(512, 1001)
before = rms_norm(large, large[0]).numpy().tobytes()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(rms_norm(large, large[0]).numpy().tobytes() != before)
assert os.waitpid(child, 0)[1] == 0

ours = [torch.randn(length, requires_grad=True) for length in (0, 1, 7, 8, 9, 1023, 1025, 0)]
theirs = copy.deepcopy(ours)
fused, reference = optim.AdamW(ours), torch.optim.AdamW(theirs)
for step in range(6):
    for number, (first, second) in enumerate(zip(ours, theirs, strict=True)):
        first.grad = second.grad = torch.randn_like(first) if (step + number) % 3 else None
    fused.step()
    reference.step()
    saved, fused = fused.state_dict(), optim.AdamW(ours)
    fused.load_state_dict(saved)
torch.testing.assert_close(ours, theirs)
