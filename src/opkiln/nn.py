"""torch's modules, running on fused ops. Each op is built when a module first needs it."""

import torch as _torch
from torch import Tensor as _Tensor

from opkiln import ops as _ops
from opkiln._errors import ArgumentError as _ArgumentError

__all__ = ["CrossEntropyLoss", "LayerNorm", "RMSNorm", "Softmax"]


def _is_dense_real(x: _Tensor) -> bool:
    return not (x.is_nested or x.is_complex())


def _as_rows(module: str, shape: tuple[int, ...], x: _Tensor, **parameters: _Tensor | None) -> list[_Tensor | None]:
    """x and the parameters, with the normalised axes as one. Ops broadcast, so shapes are checked here."""
    if not shape:
        raise _ArgumentError(f"{module}: normalized_shape is empty. Give it the size of at least one axis.")
    if tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise _ArgumentError(
            f"{module}: the input has shape {tuple(x.shape)}, but must end in normalized_shape, {shape}."
        )
    for name, parameter in parameters.items():
        if parameter is not None and tuple(parameter.shape) != tuple(shape):
            raise _ArgumentError(
                f"{module}: {name!r} has shape {tuple(parameter.shape)}, but needs normalized_shape, {shape}."
            )
    return [None if each is None else each.flatten(-len(shape)) for each in (x, *parameters.values())]


def _shaped_like(y: _Tensor, x: _Tensor) -> _Tensor:
    return y if y.ndim == x.ndim else y.view(x.shape)


class RMSNorm(_torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, on `opkiln.ops.rms_norm`."""

    def forward(self, x: _Tensor) -> _Tensor:
        if not _is_dense_real(x):
            return super().forward(x)
        rows = _as_rows("RMSNorm", self.normalized_shape, x, weight=self.weight)
        eps = self.eps
        if eps is None:  # that of the arithmetic, which is float32 for 16-bit inputs
            eps = _torch.finfo(_torch.float64 if x.dtype == _torch.float64 else _torch.float32).eps
        return _shaped_like(_ops.rms_norm(*rows, eps), x)


class LayerNorm(_torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, on `opkiln.ops.layer_norm`."""

    def forward(self, input: _Tensor) -> _Tensor:
        if not _is_dense_real(input):
            return super().forward(input)
        rows = _as_rows("LayerNorm", self.normalized_shape, input, weight=self.weight, bias=self.bias)
        return _shaped_like(_ops.layer_norm(*rows, self.eps), input)


class Softmax(_torch.nn.Softmax):
    """`torch.nn.Softmax`, on `opkiln.ops.softmax`. The deprecated `dim=None` is left to torch."""

    def forward(self, input: _Tensor) -> _Tensor:
        if self.dim is None or not _is_dense_real(input) or input.ndim == 0 or input.numel() == 0:
            return super().forward(input)
        if not -input.ndim <= self.dim < input.ndim:
            raise _ArgumentError(
                f"Softmax: 'dim' is {self.dim}, but must be from {-input.ndim} to {input.ndim - 1} "
                f"for an input of shape {tuple(input.shape)}."
            )
        is_last = self.dim % input.ndim == input.ndim - 1
        y: _Tensor = _ops.softmax(input if is_last else input.movedim(self.dim, -1))
        return y if is_last else y.movedim(-1, self.dim).contiguous()  # as torch's is, so it can be viewed


class CrossEntropyLoss(_torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, on `opkiln.ops.cross_entropy`.

    Class weights and probability targets are left to torch.
    """

    def forward(self, input: _Tensor, target: _Tensor) -> _Tensor:
        if self.weight is not None or target.is_floating_point() or input.ndim == 0 or input.numel() == 0:
            return super().forward(input, target)
        logits = input.movedim(1, -1) if input.ndim > 2 else input
        if target.shape != logits.shape[:-1]:
            raise _ArgumentError(
                f"CrossEntropyLoss: the target has shape {tuple(target.shape)}, but needs "
                f"{tuple(logits.shape[:-1])} for an input of shape {tuple(input.shape)}, "
                f"whose classes are on axis {min(input.ndim - 1, 1)}."
            )
        loss: _Tensor = _ops.cross_entropy(
            logits,
            target,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )
        return loss
