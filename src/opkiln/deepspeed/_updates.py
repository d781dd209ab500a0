"""Calls an update op on one parameter's tensors, which DeepSpeed treats as flat arrays."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln import _registry
from opkiln._errors import ArgumentError
from opkiln._op import Op
from opkiln._runtime.kernel_call import ONE, SUSPECT_BELOW, KernelCall

UNCORRECTED = 2**30  # a step so late that Adam's bias corrections are 1
_MOST_PLANS = 4096


def alike(title: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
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


class _Plan(NamedTuple):
    call: KernelCall
    longest: int  # of the tensors, in bytes


class Update:
    """DeepSpeed calls once for each parameter, and on a small one the general path would outlast the kernel.

    So dense host tensors whose dtypes and length have been seen before go straight to that call's kernel.
    """

    def __init__(self, name: str) -> None:
        self.op: Op = _registry.catalogue_op(name)
        self._scalars = [each for each in self.op._definition.signature.parameters if each.role == "scalar"]
        self._plans: dict[Hashable, _Plan] = {}

    def __call__(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        """Takes the op's required tensors and all of its scalars, each in the op's order."""
        key: list[Any] = []
        addresses = []
        for tensor in tensors:
            if not (type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous()):
                self._call_op(tensors, scalars)
                return
            key += tensor.dtype, tensor.nbytes
            addresses.append(tensor.data_ptr())
        if plan := self._plans.get(tuple(key)):
            call, longest = plan
            free_from = SUSPECT_BELOW
            for address in sorted(addresses):
                if address < free_from:  # perhaps freed, or overlapping: the op looks closer
                    break
                free_from = address + longest
            else:
                call.launcher.launch(call.function, ONE, call.pack(call.layout_address, *addresses, *scalars))
                return
        values = self._call_op(tensors, scalars)
        dispatcher = self.op._dispatcher
        with torch.no_grad():
            planned = dispatcher._calls.get(dispatcher.adapter(values).fingerprint(values))
        if isinstance(planned, KernelCall):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[tuple(key)] = _Plan(planned, max(key[1::2]))

    def _call_op(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> Sequence[Any]:
        given = tuple(alike(self.op.__name__, tensors))
        named = {
            each.name: bool(value) if each.kind == "bool" else float(value)
            for each, value in zip(self._scalars, scalars, strict=True)
        }
        with torch.no_grad():
            self.op(*given, **named)
        return self.op._dispatcher.bound(given, named)
