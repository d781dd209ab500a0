"""RoPE. Attention runs a copy of its own forward, in which one global name is changed."""

import dis
import inspect
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from opkiln import ops
from opkiln._patch.replacement import UNFAMILIAR, Forward, Replacement

_STOCK_NAME = "apply_rotary_pos_emb"
_FUSED_NAME = "_opkiln_rotate"


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    # In memory, heads come after positions. Attention's output follows q, and is then merged with no copy.
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    return (
        ops.rope(q.transpose(unsqueeze_dim, 2), cos, sin).transpose(unsqueeze_dim, 2),
        ops.rope(k.transpose(unsqueeze_dim, 2), cos, sin).transpose(unsqueeze_dim, 2),
    )


def _is_half_rotation(rotate: Any) -> bool:
    """Tries it on small whole numbers, for which the result is exact."""
    q = torch.arange(24, dtype=torch.float32, device="cpu").view(1, 2, 3, 4)
    cos, sin = q[:, 0] + 1, q[:, 1] - 7
    try:
        rotated_q, rotated_k = rotate(q, -q, cos, sin)
    except (TypeError, ValueError, RuntimeError):
        return False
    expected = q * cos + q.roll(2, -1) * q.new_tensor([-1, -1, 1, 1]) * sin
    return torch.equal(rotated_q, expected) and torch.equal(rotated_k, -expected)


def _redirected(function: Any) -> Forward | None:
    """A copy of the function, and of the decorators around it, that looks up _FUSED_NAME instead."""
    if not isinstance(function, FunctionType):
        return None
    code, closure = function.__code__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = _redirected(wrapped)
        if inner is None or not any(cell.cell_contents is wrapped for cell in closure):
            return None
        closure = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in closure)
    else:
        if {each.opname for each in dis.get_instructions(code) if each.argval == _STOCK_NAME} != {"LOAD_GLOBAL"}:
            return None
        code = code.replace(co_names=tuple(_FUSED_NAME if n == _STOCK_NAME else n for n in code.co_names))
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Rope(Replacement):
    def label(self, module: Any) -> str:
        return "rope"

    def obstacle(self, module: Any, stock: Forward) -> str | None:
        if _redirected(stock) and _is_half_rotation(inspect.unwrap(stock).__globals__.get(_STOCK_NAME)):
            return None
        return UNFAMILIAR

    def fused(self, stock: Forward) -> Forward:
        # A new name, which stock code never reads. A private copy of the globals would go stale, and
        # torch.compile would look past it to the real module.
        inspect.unwrap(stock).__globals__[_FUSED_NAME] = _rotate
        return _redirected(stock) or stock
