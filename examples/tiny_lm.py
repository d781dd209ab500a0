"""Trains a small Llama-style language model on Python's own documentation, with torch's ops and with opkiln's."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import opkiln
from opkiln.ops import cross_entropy, rms_norm, rope, swiglu

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 2, 64, 32


class Ops(NamedTuple):
    rms_norm: Callable[..., Tensor]
    swiglu: Callable[..., Tensor]
    rope: Callable[..., Tensor]
    cross_entropy: Callable[..., Tensor]
    optimizer: type[torch.optim.Optimizer]


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


RIVALS = {
    "torch": Ops(
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        lambda gate, up: functional.silu(gate) * up,
        plain_rope,
        functional.cross_entropy,
        torch.optim.AdamW,
    ),
    "opkiln": Ops(rms_norm, swiglu, rope, cross_entropy, opkiln.optim.AdamW),
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, ops: Ops) -> Tensor:
        normed = ops.rms_norm(x, self.attention_norm)
        query, key, value = (layer(normed).unflatten(-1, (HEADS, -1)) for layer in (self.query, self.key, self.value))
        heads = (each.transpose(1, 2) for each in (ops.rope(query, cos, sin), ops.rope(key, cos, sin), value))
        x = x + self.mix(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        normed = ops.rms_norm(x, self.mlp_norm)
        return x + self.down(ops.swiglu(self.gate(normed), self.up(normed)))


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.Parameter(torch.ones(WIDTH))
        self.head = nn.Linear(WIDTH, 256, bias=False)
        frequencies = 10000 ** -torch.arange(0, 1, 2 * HEADS / WIDTH)
        angles = torch.outer(torch.arange(CONTEXT), frequencies).repeat(1, 2)[:, None]
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, text: Tensor, ops: Ops) -> Tensor:
        x = self.embedding(text[:, :-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin, ops)
        return ops.cross_entropy(self.head(ops.rms_norm(x, self.norm)).flatten(0, 1), text[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    if (steps := parser.parse_args().steps) < 1:
        parser.error("--steps must be 1 or more")

    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics[name] for name in sorted(topics)).encode()))
    start = ByteModel()
    models = {name: copy.deepcopy(start) for name in RIVALS}
    optimizers = {name: RIVALS[name].optimizer(models[name].parameters(), lr=3e-3) for name in RIVALS}
    seconds: dict[str, list[float]] = {name: [] for name in RIVALS}
    print(f"Training {sum(p.numel() for p in start.parameters()):,} parameters on {len(text):,} bytes of text.")
    print(f"{'step':>5} {'torch loss':>12} {'opkiln loss':>12}")
    for step in range(1, steps + 1):
        batch = text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (BATCH,))]
        losses = []
        for name, ops in RIVALS.items():  # in turns, so that both meet the same load on the machine
            started = time.perf_counter()
            loss = models[name](batch, ops)
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            seconds[name].append(time.perf_counter() - started)
            losses.append(loss.item())
        if step in (1, steps) or step % 25 == 0:
            print(f"{step:>5} {losses[0]:>12.4f} {losses[1]:>12.4f}", flush=True)
    plain, fused = (statistics.median(seconds[name]) * 1e3 for name in RIVALS)
    print(f"Median step: torch {plain:.1f} ms, opkiln {fused:.1f} ms, a ratio of {plain / fused:.2f}.")


if __name__ == "__main__":
    main()
