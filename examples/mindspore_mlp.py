"""Trains a character model on Python's reference manual twice: with MindSpore's own layers, and with opkiln's ops."""

import argparse
from pydoc_data.topics import topics

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.experimental import optim

from opkiln.mindspore import AdamW
from opkiln.ops import cross_entropy, layer_norm, swiglu

CLASSES, CONTEXT, EMBEDDING, HIDDEN, BATCH = 128, 8, 16, 256, 128
WIDTH = CONTEXT * EMBEDDING


class Stock(nn.Cell):
    """From some characters and the one that follows them, to the loss."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, EMBEDDING)
        self.norm = nn.LayerNorm((WIDTH,), epsilon=1e-5)
        self.gate, self.up, self.head = nn.Dense(WIDTH, HIDDEN), nn.Dense(WIDTH, HIDDEN), nn.Dense(HIDDEN, CLASSES)

    def construct(self, context, target):
        x = self.norm(self.embedding(context).reshape((-1, WIDTH)))
        return ops.cross_entropy(self.head(ops.silu(self.gate(x)) * self.up(x)), target)


class Fused(Stock):
    def construct(self, context, target):
        x = layer_norm(self.embedding(context).reshape((-1, WIDTH)), self.norm.gamma, self.norm.beta)
        return cross_entropy(self.head(swiglu(self.gate(x), self.up(x))), target)


def batches(steps):
    text = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    for starts in np.random.default_rng(0).integers(0, len(text) - CONTEXT, (steps, BATCH)):
        yield ms.Tensor(text[starts[:, None] + np.arange(CONTEXT)]), ms.Tensor(text[starts + CONTEXT])


def train(network, optimizer_class, steps, jit):
    optimizer = optimizer_class(network.trainable_params(), lr=3e-3)
    loss_and_gradients = ms.value_and_grad(network, None, optimizer.parameters)

    def step(context, target):
        loss, gradients = loss_and_gradients(context, target)
        optimizer(gradients)
        return loss

    step = ms.jit(step) if jit else step
    return [float(step(*batch)) for batch in batches(steps)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu", "npu"], default="cpu")
    parser.add_argument("--jit", action="store_true", help="compile the training step with ms.jit")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    ms.set_device({"cpu": "CPU", "gpu": "GPU", "npu": "Ascend"}[options.device])
    ms.set_seed(0)
    stock, fused = Stock(), Fused()
    for source, copy in zip(stock.trainable_params(), fused.trainable_params(), strict=True):
        copy.set_data(ms.Tensor(source.asnumpy().copy()))
    expected = train(stock, optim.AdamW, options.steps, options.jit)
    actual = train(fused, AdamW, options.steps, options.jit)
    print("step  MindSpore   opkiln")
    for step in sorted({*range(0, options.steps, max(options.steps // 10, 1)), options.steps - 1}):
        print(f"{step:4}  {expected[step]:9.5f} {actual[step]:8.5f}")
    print(f"The losses differ by at most {np.abs(np.subtract(expected, actual)).max():.1e}.")
    return expected, actual


if __name__ == "__main__":
    main()
