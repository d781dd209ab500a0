"""DeepSpeed's quantizer, in the format of its CUDA kernels on every backend."""

from enum import IntEnum

import torch
from torch import Tensor

from opkiln._errors import ArgumentError
from opkiln.deepspeed._kernels import deepspeed_dequantize, deepspeed_dequantize_unsigned, deepspeed_quantize
from opkiln.deepspeed._module import Module


class QuantizationType(IntEnum):
    Symmetric = 0
    Asymmetric = 1


def _is_symmetric(kind: int) -> bool:
    if kind not in tuple(QuantizationType):
        raise ArgumentError(f"quantizer: the type is {kind!r}, but must be this module's Symmetric or Asymmetric.")
    return kind == QuantizationType.Symmetric


def _values_per_byte(bits: int) -> int:
    if bits not in (4, 8):
        raise ArgumentError(f"quantizer: the number of bits is {bits!r}, but must be 4 or 8.")
    return 8 // bits


def _share(count: int, parts: int, what: str) -> int:
    if parts < 1 or count % parts:
        raise ArgumentError(f"quantizer: {count} {what} cannot be cut into {parts} equal parts.")
    return count // parts


def _rows(tensor: Tensor, groups: int) -> Tensor:
    return tensor.detach().reshape(groups, _share(tensor.numel(), groups, "elements"))


def _width(tensor: Tensor) -> int:
    if not tensor.dim():
        raise ArgumentError("quantizer: the tensor needs at least one axis.")
    return tensor.shape[-1]


def _bytes(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype not in (torch.int8, torch.uint8):
        raise ArgumentError(f"quantizer: quantized data must be int8 or uint8, not {tensor.dtype}.")
    return tensor.view(dtype)


def _quantize(values: Tensor, groups: int, bits: int, kind: int) -> tuple[Tensor, Tensor]:
    """A row of levels and a row of parameters for each group."""
    rows, symmetric = _rows(values, groups), _is_symmetric(kind)
    _share(rows.shape[1], _values_per_byte(bits), "4-bit values in a group")
    q, step, middle = deepspeed_quantize(rows, bits, symmetric)
    return q, step.view(groups, 1) if symmetric else torch.stack((step, middle), 1)


def _dequantize(q: Tensor, params: Tensor, groups: int, bits: int, kind: int, dtype: str) -> Tensor:
    shape = (*q.shape[:-1], _width(q) * _values_per_byte(bits))
    rows, symmetric = _rows(_bytes(q, torch.int8), groups), _is_symmetric(kind)
    if params.numel() != (needed := groups if symmetric else 2 * groups):
        raise ArgumentError(f"quantizer: {groups} groups need {needed} parameters, but there are {params.numel()}.")
    params = _rows(params, groups)
    values: Tensor = deepspeed_dequantize(rows, params[:, 0], None if symmetric else params[:, 1], bits, dtype)
    return values.view(shape)


def _dequantize_unsigned(q: Tensor, scale: Tensor, low: Tensor, groups: int, size: int, bits: int) -> Tensor:
    if q.numel() * _values_per_byte(bits) != groups * size:
        raise ArgumentError(f"quantizer: {q.numel()} bytes do not hold {groups} groups of {size} {bits}-bit values.")
    rows = _rows(_bytes(q, torch.uint8), groups)
    values: Tensor = deepspeed_dequantize_unsigned(rows, scale.detach().flatten(), low.detach().flatten(), bits)
    return values


class Quantizer(Module):
    _title = "quantizer"
    _ops = (deepspeed_quantize, deepspeed_dequantize)

    Symmetric, Asymmetric = QuantizationType
    QuantizationType = QuantizationType

    def quantize(self, values: Tensor, groups: int, bits: int, kind: int) -> list[Tensor]:
        width = _share(_width(values), _values_per_byte(bits), "4-bit values on the last axis")
        q, params = _quantize(values, groups, bits, kind)
        return [q.view(*values.shape[:-1], width), params]

    def dequantize(self, q: Tensor, params: Tensor, groups: int, bits: int, kind: int) -> Tensor:
        return _dequantize(q, params, groups, bits, kind, "float16")

    def dequantize_fp32(self, q: Tensor, params: Tensor, groups: int, bits: int, kind: int) -> Tensor:
        return _dequantize(q, params, groups, bits, kind, "float32")

    def dequantize_int4_to_half_experimental(
        self, q: Tensor, scale: Tensor, low: Tensor, groups: int, group_size: int
    ) -> Tensor:
        return _dequantize_unsigned(q, scale, low, groups, group_size, 4)

    def dequantize_int8_to_half_experimental(
        self, q: Tensor, scale: Tensor, low: Tensor, groups: int, group_size: int
    ) -> Tensor:
        return _dequantize_unsigned(q, scale, low, groups, group_size, 8)

    def swizzle_quant(
        self, values: Tensor, groups: int, bits: int, kind: int, slices: int, nodes: int, devices_per_node: int
    ) -> list[Tensor]:
        """Groups that were ordered by node, device and pipeline slice come out by slice, device and node."""
        _share(groups, nodes * devices_per_node * slices, "groups")
        q, params = (
            each.view(nodes, devices_per_node, slices, -1).transpose(0, 2).reshape(groups, -1)
            for each in _quantize(values, groups, bits, kind)
        )
        return [q.view(-1), params]

    def quantized_reduction(
        self, q: Tensor, params: Tensor, in_groups: int, out_groups: int, bits: int, kind: int, devices_per_node: int
    ) -> list[Tensor]:
        """Adds up the devices' data, which lies end to end, and quantizes the sum."""
        width = _share(_width(q), devices_per_node, "bytes on the last axis")
        _share(in_groups, devices_per_node, "groups")
        total = _dequantize(q, params, in_groups, bits, kind, "float32").view(devices_per_node, -1).sum(0)
        levels, params = _quantize(total, out_groups, bits, kind)
        return [levels.view(*q.shape[:-1], width), params]
