"""Activations, fused with the gate or bias beside them."""

import math
from typing import Literal

import opkiln
from opkiln import lang as kl

Approximation = Literal["none", "tanh"]


def _gelu(x: kl.Tensor, approximate: Approximation) -> kl.Tensor:
    if approximate == "none":
        return x * (0.5 + 0.5 * kl.erf(x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    twice = 2 * math.sqrt(2 / math.pi)
    return x * kl.sigmoid(x * (twice + twice * 0.044715 * x * x))


@opkiln.op(weights=[])
def swiglu(gate: kl.Tensor, up: kl.Tensor) -> kl.Tensor:
    """silu(gate) * up."""
    return gate * kl.sigmoid(gate) * up


@opkiln.op(weights=[])
def geglu(gate: kl.Tensor, up: kl.Tensor, *, approximate: Approximation = "none") -> kl.Tensor:
    """gelu(gate) * up."""
    return _gelu(gate, approximate) * up


@opkiln.op
def bias_gelu(x: kl.Tensor, bias: kl.Tensor, *, approximate: Approximation = "none") -> kl.Tensor:
    """gelu(x + bias)."""
    return _gelu(x + bias, approximate)
