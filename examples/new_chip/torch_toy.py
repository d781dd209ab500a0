"""Stands for the torch plug-in that a chip's maker already has. It knows nothing of opkiln.

The device's memory is the host's, and its operators are the CPU's. This uses torch's experimental
support for backends written in Python.
"""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "toy"
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Module(_DummyBackendModule):
    """torch.toy"""

    def get_device_name(self, index: int) -> str:
        return "Toy1"

    def device(self, index: int) -> Any:
        return contextlib.nullcontext()

    def current_stream(self, index: int) -> Any:
        return SimpleNamespace(toy_stream=0)


def on_host(tensor: Any) -> Any:
    """The same memory, as a CPU tensor."""
    if tensor.is_cpu:
        return tensor
    geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *geometry)


def _on_device(host: Any, tensor: Any = None) -> Any:
    memory, device = host.untyped_storage(), torch.device(NAME, 0)
    storage: Any = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    geometry = (host.storage_offset(), host.shape, host.stride())
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *geometry)


def _run_on_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if operator is torch.ops.aten._copy_from.default:
        on_host(args[1]).copy_(on_host(args[0]))
        return args[1]
    given = {}

    def lend(tensor: Any) -> Any:
        given[host := on_host(tensor)] = tensor
        return host

    def take_back(host: Any) -> Any:
        tensor = given.get(host) if operator._schema.is_mutable else None
        return tensor if tensor is not None and tensor.shape == host.shape else _on_device(host, tensor)

    args, kwargs = tree_map_only(torch.Tensor, lend, (args, kwargs))
    kwargs = tree_map_only(torch.device, lambda device: torch.device("cpu"), kwargs)
    return tree_map_only(torch.Tensor, take_back, operator(*args, **kwargs))


_setup_privateuseone_for_python_backend(NAME, Module())
_library = torch.library.Library("_", "IMPL")
_library.fallback(_run_on_host, "PrivateUse1")
