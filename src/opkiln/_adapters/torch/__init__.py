"""torch tensors."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import mul
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from opkiln import _registry
from opkiln._adapters import Adapter, TensorInfo
from opkiln._adapters.torch import autograd, scan
from opkiln._adapters.torch.plain import TorchOps
from opkiln._errors import ArgumentError
from opkiln._graph.plain_ops import PlainOps
from opkiln._op import Op
from opkiln._runtime.layout import dense_strides
from opkiln._runtime.recording import Recording

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_PLAIN_TYPES = frozenset({_Tensor, _Parameter})
_SCALAR_TYPES = frozenset({float, int, bool, str, type(None), np.float64, np.float32, np.int64})
_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforms_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_BUMPS_VERSIONS_OF_LISTS = torch.__version__ >= "2.5"


def _is_watched() -> bool:
    """Whether torch wants to see each operation, rather than just have it run."""
    return _dispatch_modes() > 0 or _transforms_active() or _jit_tracing() or forward_ad._current_level >= 0


def _is_symbolic(tensor: Any) -> bool:
    from torch._subclasses.fake_tensor import is_fake
    from torch._subclasses.functional_tensor import FunctionalTensor

    return bool(tensor.is_meta or isinstance(tensor, FunctionalTensor) or is_fake(tensor))


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing the class takes a second


def _fits_its_storage(tensor: Any) -> bool:
    size, offset = tensor.untyped_storage().nbytes(), tensor.storage_offset()
    if not offset and tensor.is_contiguous():
        return bool(tensor.nbytes <= size)
    last = offset + sum(map(mul, tensor.shape, strides := tensor.stride())) - sum(strides)
    return bool((last + 1) * tensor.itemsize <= size or not tensor.numel())


def _why_plain_only(tensor: Any) -> str | None:
    if _transforms_active() or torch._C._functorch.is_legacy_batchedtensor(tensor):
        return "is used under a torch.func transform, such as vmap"
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return "carries a forward-mode gradient"
    if is_sharded(tensor):
        return "is a DTensor, and no rank could compute its part of this call from its own shards alone"
    if type(tensor).__torch_dispatch__ is not _Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which handles its own operations"
    if tensor.is_neg() or tensor._is_zerotensor():
        return "is a lazy view, whose memory does not hold its values"
    if tensor.is_meta:
        return "is on the meta device"
    return None if tensor.is_cpu else _unreadable(tensor.device.type)(tensor)


@cache
def _unreadable(device_type: str) -> Callable[[Any], str | None]:
    backend = _registry.load(_registry.BACKENDS, _registry.backend_for_device(device_type))
    return backend.unreadable if backend else lambda tensor: None


class TorchAdapter(Adapter):
    name = "torch"
    tensor_name = "torch tensor"
    address = staticmethod(torch.Tensor.data_ptr)

    def owns(self, value: object) -> bool:
        return isinstance(value, _Tensor)

    def describe(self, tensor: Any, label: str) -> TensorInfo:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ArgumentError(f"{label} is sparse or nested, and ops need dense tensors. Use .to_dense().")
        if torch.nn.parameter.is_lazy(tensor):
            raise ArgumentError(f"{label} has no values yet. Run its lazy module once first.")
        plain_only = _why_plain_only(tensor)
        if not plain_only:
            self.check_memory(tensor, label)
        return TensorInfo(
            str(tensor.dtype).removeprefix("torch."),
            tuple(tensor.shape),
            tuple(stride * tensor.element_size() for stride in tensor.stride()),
            str(tensor.device),
            tensor.requires_grad and _grad_enabled(),
            plain_only=plain_only,
        )

    def device(self, tensor: Any) -> str:
        return "cpu" if tensor.is_cpu else str(tensor.device)

    def check_memory(self, tensor: Any, label: str) -> None:
        if not _fits_its_storage(tensor):
            raise ArgumentError(f"{label} has no memory behind it: its storage was freed or shrunk.")

    def fingerprint(self, values: Sequence[Any]) -> Hashable:
        if _is_watched():
            return None
        recording = _grad_enabled()
        key: list[Any] = []
        try:
            for value in values:
                kind = type(value)
                if kind is _Tensor or kind is _Parameter:
                    # Meta tensors, freed ones and autograd's symbolic zeros have no address.
                    if value.is_neg() or (not value.data_ptr() and (value.numel() or value.is_meta)):
                        return None
                    device = value.is_cpu or value.device
                    if not _fits_its_storage(value) or (device is not True and _unreadable(device.type)(value)):
                        return None
                    key += (
                        value.dtype,
                        value.shape,
                        value.stride(),
                        device,
                        recording and value.requires_grad,
                    )
                elif kind in _SCALAR_TYPES:
                    key.append(kind)
                else:
                    return None
        except RuntimeError:  # a sparse, nested or batched tensor has no plain memory
            return None
        return tuple(key)

    def _matcher(self, tensors: list[Any], okl_scan: int | None) -> Callable[[list[Any]], Any]:
        in_c = scan.matcher(tensors, okl_scan, _is_watched) if self.fingerprint(tensors) else None
        return in_c or super()._matcher(tensors, okl_scan)

    def mark_written(self, tensors: Sequence[Any]) -> None:
        if _BUMPS_VERSIONS_OF_LISTS:
            torch.autograd.graph.increment_version(tensors)
        else:
            for tensor in tensors:
                if not tensor.is_inference():
                    torch.autograd.graph.increment_version(tensor)

    def allocator(self, sizes: tuple[int, ...], dtype: str, device: str) -> Callable[[], Any]:
        like = torch.empty(0, dtype=getattr(torch, dtype), device=device)  # quicker than two keyword arguments
        return partial(like.new_empty_strided, sizes, dense_strides(sizes, 1))

    def plain_ops(self, device: str) -> PlainOps:
        return TorchOps(device)

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def to_numpy(self, tensor: Any) -> Any:
        tensor = tensor.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()

    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        return torch.from_numpy(np.array(values, order="C")).to(getattr(torch, dtype)).to(device)

    def _view(self, flat: Any, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return flat.as_strided(sizes, strides, flat.storage_offset() + offset)

    def record(self, recording: Recording, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        return autograd.apply(recording, scalars, *tensors)

    def _detour(self, op: Op, values: Sequence[Any], pinned: bool) -> Callable[[], Any] | None:
        flat = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
        tensors = [value for value in flat if isinstance(value, _Tensor)]
        if not any(tensor.is_meta or type(tensor) not in _PLAIN_TYPES for tensor in tensors) and not _is_watched():
            return None
        symbolic = any(map(_is_symbolic, tensors))
        if not (symbolic or pinned) and any(map(is_sharded, tensors)):
            from opkiln._adapters.torch.sharded import on_shards

            return on_shards(op, values)
        if not symbolic and (pinned or not (_dispatch_modes() or _jit_tracing()) or any(map(_why_plain_only, tensors))):
            return None
        from opkiln._adapters.torch import operators

        if _PLAIN_TYPES.issuperset(map(type, tensors)) and not _jit_tracing():
            op._dispatcher.checked(values)  # its errors name the argument, which a schema's would not
        return partial(operators.call, op, [each.item() if isinstance(each, np.generic) else each for each in values])
