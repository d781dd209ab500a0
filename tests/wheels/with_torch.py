"""Run in a new environment: trains with every optimizer and option, and beside torch's own ops."""

import itertools

import torch
from torch.nn import functional

import opkiln
from opkiln import optim
from opkiln.ops import cross_entropy, linear_cross_entropy, rms_norm, swiglu


def fused(x, norm, weight, target):
    hidden = swiglu(rms_norm(x, norm), x)
    return linear_cross_entropy(hidden, weight, target) + cross_entropy(hidden @ weight.T, target)


def plain(x, norm, weight, target):
    hidden = functional.silu(functional.rms_norm(x, norm.shape, norm, 1e-6)) * x
    return 2 * functional.cross_entropy(hidden @ weight.T, target)


def losses(model, optimizer, dtype=torch.float32, **options):
    torch.manual_seed(0)
    x, target = torch.randn(16, 32).to(dtype), torch.randint(8, (16,))
    params = [each.to(dtype).requires_grad_() for each in (torch.ones(32), torch.randn(8, 32) / 8)]
    optimizer, history = optimizer(params, lr=0.05, **options), []
    for _ in range(8):
        loss = model(x, *params, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    assert not getattr(getattr(optimizer, "_master_steps", None), "_lacks_kernel", False)  # which is only slower
    return history


torch.testing.assert_close(losses(fused, optim.AdamW), losses(plain, torch.optim.AdamW), rtol=1e-4, atol=1e-5)
with torch.autocast("cpu"):
    assert losses(fused, optim.AdamW)[-1] < 2

OPTIMIZERS = [(each, {}) for each in (optim.Adam, optim.Adagrad, optim.SGD, optim.Lion, optim.Lamb)]
OPTIMIZERS += [(optim.AdamW, {"amsgrad": True, "eps": 1e-3}), (optim.SGD, {"momentum": 0.9})]
OPTIONS = ({"fp32_state": True}, {"master_weights": True}, {"fp32_state": True, "max_grad_norm": 1.0})
runs = itertools.product(OPTIMIZERS, OPTIONS, (torch.float32, torch.float16, torch.bfloat16))
for (optimizer, own), options, dtype in [*runs, *((each, {}, torch.bfloat16) for each in OPTIMIZERS)]:
    history = losses(fused, optimizer, dtype, **own, **options)
    assert history[-1] < history[0], (optimizer, own, options, dtype, history)
print(opkiln.__file__)
