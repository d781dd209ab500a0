"""DeepSpeed's other ops: its own sources, built through opkiln's cache and locks, and only when they are needed."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder.builder import OpBuilder

from opkiln._errors import BuildError
from opkiln.deepspeed._changes import Changes

_redirecting = threading.RLock()


def build_through_opkiln(changes: Changes) -> None:
    if not torch.version.hip:  # there, torch translates the sources as it builds them
        changes.wrap(OpBuilder, "jit_load", _jit_load)


def _jit_load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed still chooses the sources and flags. Only its call of torch's `load` goes elsewhere."""
    theirs: Any = import_module("torch.utils.cpp_extension")
    with _redirecting:
        torch_load = theirs.load
        theirs.load = partial(_load, torch_load, threading.get_ident())
        try:
            return original(*args, **kwargs)
        finally:
            theirs.load = torch_load


def _load(torch_load: Callable[..., Any], thread: int, /, *args: Any, **kwargs: Any) -> Any:
    from opkiln.cpp_extension import load

    if threading.get_ident() != thread:
        return torch_load(*args, **kwargs)
    try:
        return load(*args, **kwargs)
    except BuildError as error:
        if not kwargs.get("with_cuda"):
            raise
        # opkiln chooses its toolkit in another way than torch, and DeepSpeed's flags are meant for torch's.
        warnings.warn(f"torch will build {kwargs.get('name')}, as opkiln could not: {error}", stacklevel=2)
    return torch_load(*args, **kwargs)


def let_gloo_gather_scales(changes: Changes) -> None:
    """ZeRO++ gathers the quantizer's column of scales into a flat buffer, which only gloo refuses."""

    def gather(
        original: Callable[..., Any], backend: Any, output_tensor: Any, input_tensor: Any, *args: Any, **options: Any
    ) -> Any:
        flatten = output_tensor.dim() == 1 and input_tensor.dim() == 2
        return original(backend, output_tensor, input_tensor.flatten() if flatten else input_tensor, *args, **options)

    if get_accelerator().device_name() == "cpu":
        changes.wrap(import_module("deepspeed.comm.torch").TorchBackend, "all_gather_into_tensor", gather)


def defer_shared_memory_op(changes: Changes) -> None:
    """On the CPU, every job waits for an allreduce to compile that only `inference_all_reduce` uses."""
    if get_accelerator().device_name() != "cpu":
        return
    comm = import_module("deepspeed.comm.torch")
    build = comm.build_shm_op

    def start(backend: Any) -> None:
        module = build()
        if module is not None:
            module.initialize(backend.get_world_size(), backend.get_rank())
            torch.distributed.barrier()  # until every rank's buffer is whole
            backend.shm_comm_op, backend.shm_vector_kernel_level = module, module.vector_kernel_level()
        backend._opkiln_started_shm = True

    def inference_all_reduce(
        original: Callable[..., Any], backend: Any, tensor: Any, op: Any, group: Any = None
    ) -> Any:
        is_pending = backend.shm_comm_op is None and not hasattr(backend, "_opkiln_started_shm")
        # It starts on all ranks together, and DeepSpeed uses it only for a reduction over all of them.
        if is_pending and not torch.compiler.is_compiling():
            ranks = torch.distributed.get_world_size()
            if ranks > 1 and torch.distributed.get_world_size(group) == ranks:
                start(backend)
        return original(backend, tensor, op, group)

    changes.set_attribute(comm, "build_shm_op", lambda: None)
    changes.wrap(comm.TorchBackend, "inference_all_reduce", inference_all_reduce)
