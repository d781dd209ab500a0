"""Calls update ops on DeepSpeed's tensors, which it treats as flat arrays."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from opkiln import _registry
from opkiln._dispatch.dispatcher import ALL_BUT_THE_FIRST
from opkiln._errors import ArgumentError
from opkiln._op import _interceptor

UNCORRECTED = 2**30  # a step so late that Adam's bias corrections are 1

Item = Sequence[Tensor]  # a parameter, its gradient and its state
_shape = attrgetter("shape")


def alike(title: str, tensors: Item) -> Item:
    """The tensors with one shape. DeepSpeed wants only equal lengths, and an op would broadcast a shorter one."""
    first = tensors[0]
    if all(each.shape == first.shape for each in tensors):
        return tensors
    if all(each.numel() == first.numel() and each.is_contiguous() for each in tensors):
        return [each.detach().view(-1) for each in tensors]
    raise ArgumentError(
        f"{title}: a parameter, its gradient and its state have the shapes "
        f"{', '.join(str(tuple(each.shape)) for each in tensors)}. They need one shape, or one length if contiguous."
    )


class Update:
    """A catalogue op that takes its required tensors and all of its scalars, each in the op's order."""

    def __init__(self, name: str) -> None:
        self.op = _registry.catalogue_op(name)
        self._scalars = [each for each in self.op._definition.signature.parameters if each.role == "scalar"]

    def one(self, item: Item, scalars: Sequence[Any]) -> None:
        with torch.no_grad():
            self.op(*alike(self.op.__name__, item), **self._named(scalars))

    def many(self, columns: Sequence[Sequence[Tensor]], scalars: Sequence[Any]) -> None:
        """In one launch, given the parameters, the gradients and each kind of state. A scalar may be a list too."""
        params, grads = columns[:2]
        if len(params) > 1 and list(map(_shape, params)) == list(map(_shape, grads)):
            try:
                self._launch(columns, self._named(scalars))
                return
            except ArgumentError:  # nothing was written, and DeepSpeed allows parameters that share memory
                pass
        for number, item in enumerate(zip(*columns, strict=True)):
            self.one(item, [each[number] if isinstance(each, list) else each for each in scalars])

    def _launch(self, columns: Sequence[Sequence[Tensor]], scalars: dict[str, Any]) -> None:
        dispatcher = self.op._dispatcher
        with torch.no_grad():
            if _interceptor.get():
                self.op(*columns, **scalars)
            else:  # DeepSpeed's kernels do not tell autograd that they wrote a parameter
                dispatcher.prepare(dispatcher.bound(tuple(columns), scalars), ALL_BUT_THE_FIRST)()

    def _named(self, scalars: Sequence[Any]) -> dict[str, Any]:
        return {
            each.name: value if isinstance(value, list) else bool(value) if each.kind == "bool" else float(value)
            for each, value in zip(self._scalars, scalars, strict=True)
        }
