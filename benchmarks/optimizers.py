"""One optimizer step, against every CPU form of it that torch and DeepSpeed have."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.lion import DeepSpeedCPULion
from tabulate import tabulate

from opkiln import optim
from opkiln._timing import race

SIZES = {"1 x 32M": (1, 32 << 20), "1000 x 4096": (1000, 4096)}
SETTINGS = {"lr": 1e-3, "weight_decay": 0.01}


class ForeachLamb(torch.optim.Optimizer):
    """Neither torch nor DeepSpeed has LAMB for the CPU, so this is it in torch's multi-tensor ops."""

    def __init__(self, params: list[Any], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.moments = [[torch.zeros_like(p) for p in params] for _ in range(2)]
        self.count = 0

    @torch.no_grad()
    def step(self) -> None:
        [group], (first, second) = self.param_groups, self.moments
        params, grads = group["params"], [p.grad for p in group["params"]]
        self.count += 1
        torch._foreach_lerp_(first, grads, 0.1)
        torch._foreach_mul_(second, 0.999)
        torch._foreach_addcmul_(second, grads, grads, 0.001)
        roots = torch._foreach_div(second, 1 - 0.999**self.count)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, 1e-6)
        updates = torch._foreach_mul(params, group["weight_decay"])
        torch._foreach_addcdiv_(updates, first, roots, 1 / (1 - 0.9**self.count))
        torch._foreach_mul_(updates, torch._foreach_div(torch._foreach_norm(params), torch._foreach_norm(updates)))
        torch._foreach_add_(params, updates, alpha=-group["lr"])


def torch_forms(kind: Any, **options: Any) -> dict[str, Callable[..., Any]]:
    return {f"torch {form}": partial(kind, **options, **{form: True}) for form in ("fused", "foreach")}


# State has the parameters' dtype everywhere, so that every rival moves the same bytes.
OWN_DTYPE = {"fp32_optimizer_states": False}
RIVALS: dict[str, dict[str, Callable[..., Any]]] = {
    "AdamW": {
        "opkiln": optim.AdamW,
        **torch_forms(torch.optim.AdamW),
        "DeepSpeed": partial(DeepSpeedCPUAdam, **OWN_DTYPE),
    },
    "Adagrad": {
        "opkiln": optim.Adagrad,
        **torch_forms(torch.optim.Adagrad),
        "DeepSpeed": partial(DeepSpeedCPUAdagrad, **OWN_DTYPE),
    },
    "SGD": {"opkiln": partial(optim.SGD, momentum=0.9), **torch_forms(torch.optim.SGD, momentum=0.9)},
    "Lion": {"opkiln": optim.Lion, "DeepSpeed": partial(DeepSpeedCPULion, **OWN_DTYPE)},
    "Lamb": {"opkiln": optim.Lamb, "torch foreach": ForeachLamb},
}


def stepper(make: Callable[..., Any], count: int, length: int, dtype: torch.dtype) -> Callable[[], object]:
    torch.manual_seed(0)
    params = [torch.randn(length).to(dtype).requires_grad_() for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    return make(params, **SETTINGS).step


def bare_traffic(arrays: int, elements: int, dtype: torch.dtype) -> Callable[[], object]:
    """A step's memory traffic with no arithmetic to speak of: rewrite the parameters and state, read the gradients."""
    flat = torch.ones(arrays + 1, elements * dtype.itemsize // 4)
    return lambda: (flat[1:].mul_(1.0), flat[0].sum())


def updates_parameters(make: Callable[..., Any], dtype: torch.dtype) -> bool:
    """A peer that skips a dtype would otherwise look very quick."""
    param = torch.ones(4096, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    make([param], lr=0.1, weight_decay=0.0).step()
    return bool((param < 1).all())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizers", nargs="*", default=list(RIVALS))
    rows = []
    for name in parser.parse_args().optimizers:
        for label, size in SIZES.items():
            for dtype in (torch.float32, torch.bfloat16):
                working = {rival: make for rival, make in RIVALS[name].items() if updates_parameters(make, dtype)}
                if left_out := RIVALS[name].keys() - working.keys():
                    print(f"{name}: left out for not updating {dtype} parameters: {', '.join(left_out)}")
                # One step a turn: as in training, a step does not find its tensors in the cache.
                steps = {rival: stepper(make, *size, dtype) for rival, make in working.items()}
                steps["traffic"] = bare_traffic(3 if name in ("AdamW", "Lamb") else 2, size[0] * size[1], dtype)
                seconds = race(steps, rounds=61, turn_seconds=0)
                ours, traffic = seconds.pop("opkiln"), seconds.pop("traffic")
                best = min(seconds, key=seconds.__getitem__)
                rows.append(
                    [
                        name,
                        label,
                        str(dtype)[6:],
                        traffic * 1e3,
                        ours * 1e3,
                        seconds[best] * 1e3,
                        best,
                        seconds[best] / ours,
                    ]
                )
    headers = ["optimizer", "tensors", "dtype", "bare traffic ms", "opkiln ms", "best peer ms", "best peer", "speed-up"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
