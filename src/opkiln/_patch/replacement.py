"""What every kind of replacement provides, and the checks that they share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

Forward = Callable[..., Any]

UNFAMILIAR = "its code is not what opkiln expects of transformers"


class Replacement(ABC):
    """A fused forward for one kind of layer. Layers are typed Any, as each has attributes of its own."""

    methods: tuple[str, ...] = ("forward",)  # those that it stands in for
    is_scriptable = True  # whether torch.jit.script is shown the stock code

    @abstractmethod
    def label(self, module: Any) -> str:
        """The op that the layer will run."""

    @abstractmethod
    def obstacle(self, module: Any, stock: Forward) -> str | None:
        """Why replacing `stock` could change what this layer computes."""

    @abstractmethod
    def fused(self, stock: Forward) -> Forward:
        """The forward to use instead of `stock`."""


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def code_of(function: Forward) -> CodeType | None:
    """The code under any decorators."""
    return getattr(inspect.unwrap(function), "__code__", None)


def uses_exactly(function: Forward, names: str) -> bool:
    """Whether these are all the globals and attributes that it mentions: a cheap sign of unchanged code."""
    code = code_of(function)
    return code is not None and set(code.co_names) == set(names.split())


def is_observed(module: torch.nn.Module) -> bool:
    """Whether something besides its class's forward runs when it is called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def why_not_bypassed(name: str, layer: Any, plain_class: str) -> str | None:
    """Why this projection has to be called, rather than have its weight used directly."""
    if qualified_name(type(layer)) != plain_class:
        return f"{name} is a {type(layer).__name__}, not a plain {plain_class.rpartition('.')[2]}"
    if is_observed(layer):
        return f"{name} has hooks that would be skipped"
    if type(layer.weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"the weight of {name} is a {type(layer.weight).__name__}"
    return None
