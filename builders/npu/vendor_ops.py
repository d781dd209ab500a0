"""torch_npu's fused ops. Each takes only the calls that its documentation covers, and that mean the same."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch

from opkiln import Op, UnknownNameError
from opkiln.backend import VendorOp

from . import chips, gated

Named = Mapping[str, Any]

_MOST_AXES = 8
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The layouts of x that npu_rotary_mul takes, and those of cos and sin for each. Interleaved, only the first.
_ROTARY_TABLES = {"BNS": ("11S", "B1S", "BNS"), "BSN": ("1S1", "BS1", "BSN"), "SBN": ("S11", "SB1", "SBN")}
_ADAM_TENSORS = ("param", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_ADAM_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_LARGEST_BETA = 0.9999  # the vendor's op takes 1 - beta in float32


@cache
def _architecture(device: torch.device) -> chips.Architecture | None:
    try:
        return chips.reported(torch.get_device_module(device).get_device_name(device)).architecture
    except UnknownNameError:
        return None


def _are_alike(lead: Any, *others: Any, on_older_chips: bool = False) -> bool:
    """Whether those present have one dtype, and the chip has the op for that dtype."""
    architecture = _architecture(lead.device)
    if architecture is None or lead.dtype not in _FLOATS or not 1 <= lead.dim() <= _MOST_AXES:
        return False
    if not architecture.has_exact_copies:
        has_whole_block = lead.shape[-1] * lead.element_size() >= 32
        if not (on_older_chips and has_whole_block and lead.dtype != torch.bfloat16):
            return False
    return all(other is None or other.dtype == lead.dtype for other in others)


def _are_rows_of(x: Any, *weights: Any) -> bool:
    return all(weight is None or weight.shape == x.shape[-1:] for weight in weights)


def _are_numbers(*values: Any) -> bool:
    """A scalar in a tensor would have to be read back from the device."""
    return all(isinstance(value, numbers.Real) for value in values)


def _need_gradients(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _takes_rms_norm(call: Named) -> bool:
    x, weight = call["x"], call["weight"]
    is_usual = weight is not None and x.dim() >= 2 and _are_rows_of(x, weight) and _are_numbers(call["eps"])
    return is_usual and _are_alike(x, weight, on_older_chips=True)


def _rms_norm(call: Named) -> Any:
    return torch.ops.npu.npu_rms_norm(call["x"], call["weight"], float(call["eps"]))[0]


def _takes_add_rms_norm(call: Named) -> bool:
    x, residual, weight = call["x"], call["residual"], call["weight"]
    is_usual = weight is not None and residual.shape == x.shape and _are_rows_of(x, weight)
    return (
        is_usual
        and _are_numbers(call["eps"])
        and _are_alike(x, residual, weight)
        and not _need_gradients(x, residual, weight)  # it has no derivative
    )


def _add_rms_norm(call: Named) -> Any:
    y, _, total = torch.ops.npu.npu_add_rms_norm(call["x"], call["residual"], call["weight"], float(call["eps"]))
    return y, total


def _takes_layer_norm(call: Named) -> bool:
    x, weights = call["x"], (call["weight"], call["bias"])
    return _are_alike(x, *weights) and _are_rows_of(x, *weights) and _are_numbers(call["eps"])


def _layer_norm(call: Named) -> Any:
    x = call["x"]
    return torch.native_layer_norm(x, x.shape[-1:], call["weight"], call["bias"], float(call["eps"]))[0]


def _softmax(call: Named) -> Any:
    return torch._softmax(call["x"], -1, False)


def _takes_swiglu(call: Named) -> bool:
    return _are_alike(call["gate"], call["up"]) and gated.are_halves(call["gate"], call["up"])


def _takes_geglu(call: Named) -> bool:
    gate, up = call["gate"], call["up"]
    return _are_alike(gate, up) and (gated.are_halves(gate, up) or gated.are_halves(up, gate))


def _four_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + tuple(shape)


def _takes_rope(call: Named) -> bool:
    x, cos, sin, interleaved = call["x"], call["cos"], call["sin"], call["interleaved"]
    if not _are_alike(x, cos, sin) or cos.shape != sin.shape or not cos.dim() <= x.dim() <= 4:
        return False
    *rows, width = _four_axes(x.shape)
    # When torch_npu compiles operators just in time, it has another op under this name.
    if width >= 896 or not torch.get_device_module(x.device).is_jit_compile_false():
        return False
    if interleaved and not _has_argument(torch.ops.npu.npu_rotary_mul, "rotary_mode"):
        return False
    for layout, tables in _ROTARY_TABLES.items():
        size = dict(zip(layout, rows, strict=True)) | {"1": 1}
        shapes = [(*(size[axis] for axis in table), width) for table in tables[: 1 if interleaved else None]]
        most_heads = 999 if interleaved else 1024 if _need_gradients(cos, sin) else None
        is_small = max(size["B"], size["N"]) < 1000 and (most_heads is None or size["B"] * size["N"] <= most_heads)
        if is_small and _four_axes(cos.shape) in shapes:
            return True
    return False


def _rope(call: Named) -> Any:
    tensors = [call[name] for name in ("x", "cos", "sin")]
    tensors = [each if each.dim() == 4 else each[(None,) * (4 - each.dim())] for each in tensors]
    y = torch.ops.npu.npu_rotary_mul(*tensors, *["interleave"] * call["interleaved"])
    return y if call["x"].dim() == 4 else y.view(call["x"].shape)


def _takes_adam_step(call: Named) -> bool:
    param, *others = (call[name] for name in _ADAM_TENSORS)
    scalars = (call[name] for name in (*_ADAM_NUMBERS, "step", "grad_scale", "decoupled_weight_decay", "maximize"))
    return (
        _are_numbers(*scalars)
        and call["master"] is None
        and call["grad_scale"] == 1
        and bool(call["decoupled_weight_decay"] or call["weight_decay"] == 0)
        and call["step"] >= 1
        and all(0 <= call[name] <= _LARGEST_BETA for name in ("beta1", "beta2"))
        and _are_alike(param, *others)
        and all(other is None or other.shape == param.shape for other in others)
    )


def _adam_steps(calls: Sequence[Named]) -> None:
    groups: dict[tuple[Any, ...], list[Named]] = {}
    for call in calls:
        param, flags = call["param"], (call["max_exp_avg_sq"] is not None, bool(call["maximize"]))
        numbers = (float(call[name]) for name in _ADAM_NUMBERS)
        groups.setdefault((param.device, param.dtype, float(call["step"]), *flags, *numbers), []).append(call)
    for (device, _, step, amsgrad, maximize, *values), group in groups.items():
        lists = [[call[name] for call in group if call[name] is not None] for name in _ADAM_TENSORS]
        steps = [torch.full((), step, dtype=torch.float32, device=device)] * len(group)
        settings = dict(zip(_ADAM_NUMBERS, values, strict=True))
        torch.ops.aten._fused_adamw_.default(*lists, steps, **settings, amsgrad=amsgrad, maximize=maximize)


def _adam_step(call: Named) -> None:
    _adam_steps([call])


@cache
def _has_argument(operator: Any, name: str) -> bool:
    return any(argument.name == name for argument in operator.default._schema.arguments)


def _is_implemented(name: str) -> bool:
    """An older torch_npu lacks some."""
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, "PrivateUse1"))
    except RuntimeError:
        return False


def _without_autocast(run: Callable[[Named], Any]) -> Callable[[Named], Any]:
    """Our ops keep their arguments' dtype under autocast."""

    def wrapped(call: Named) -> Any:
        if not torch.is_autocast_enabled("npu"):
            return run(call)
        with torch.autocast("npu", enabled=False):
            return run(call)

    return wrapped


_VENDOR_OPS = {
    ("norms", "rms_norm"): VendorOp("npu::npu_rms_norm", _takes_rms_norm, _rms_norm),
    ("norms", "add_rms_norm"): VendorOp("npu::npu_add_rms_norm", _takes_add_rms_norm, _add_rms_norm),
    ("norms", "layer_norm"): VendorOp("aten::native_layer_norm", _takes_layer_norm, _layer_norm),
    ("attention", "softmax"): VendorOp("aten::_softmax", lambda call: _are_alike(call["x"]), _softmax),
    ("attention", "rope"): VendorOp("npu::npu_rotary_mul", _takes_rope, _rope),
    ("activations", "swiglu"): VendorOp("npu::npu_swiglu", _takes_swiglu, gated.swiglu),
    ("activations", "geglu"): VendorOp("npu::npu_geglu", _takes_geglu, gated.geglu),
    ("updates", "adam_step"): VendorOp("aten::_fused_adamw_", _takes_adam_step, _adam_step, _adam_steps),
}


def for_op(op: Op) -> VendorOp | None:
    for (module, name), vendor in _VENDOR_OPS.items():
        # A user's op may have the same name, and another meaning.
        if name == op.__name__ and op is getattr(import_module(f"opkiln.kernels.{module}"), name):
            return vendor._replace(run=_without_autocast(vendor.run)) if _is_implemented(vendor.name) else None
    return None
