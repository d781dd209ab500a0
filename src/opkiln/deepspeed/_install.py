"""What `install` does to DeepSpeed's builders and its accelerator."""

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from deepspeed.accelerator import get_accelerator

from opkiln.deepspeed import _other_ops, _steps, _zero
from opkiln.deepspeed._builders import BUILDERS
from opkiln.deepspeed._changes import Changes


def apply() -> Changes:
    changes = Changes()
    try:
        _replace_names(changes)
        _replace_in_tables(changes)
        _replace_in_accelerator(changes)
        _steps.gather_steps(changes)
        _other_ops.build_through_opkiln(changes)
        _other_ops.defer_shared_memory_op(changes)
        _other_ops.let_gloo_gather_scales(changes)
        _zero.accept_optimizers(changes)
        _forget_quantizer()
        changes.on_undo(_forget_quantizer)
    except BaseException:
        changes.undo()
        raise
    return changes


def _holders() -> Iterator[tuple[ModuleType, str]]:
    """DeepSpeed's modules copy a builder when they are imported. Those that define one are left as they are.

    They are found by name, as one stub class may stand for many ops.
    """
    for title, module in list(sys.modules.items()):
        if title.startswith("deepspeed.") and not title.startswith("deepspeed.ops.op_builder.") and module is not None:
            yield from ((module, name) for name in BUILDERS if name in vars(module))


def _replace_names(changes: Changes) -> None:
    def restore_later_copies() -> None:
        for module, name in _holders():
            if getattr(module, name) is BUILDERS[name]:
                setattr(module, name, BUILDERS[name].original)

    changes.on_undo(restore_later_copies)
    package = import_module("deepspeed.ops.op_builder")
    for name, builder in BUILDERS.items():
        builder.original = get_accelerator().get_op_builder(name)
        changes.set_attribute(package, name, builder)
    for module, name in _holders():
        changes.set_attribute(module, name, BUILDERS[name])


def _replace_in_tables(changes: Changes) -> None:
    all_ops, ops = import_module("deepspeed.ops.op_builder.all_ops").ALL_OPS, vars(import_module("deepspeed.ops"))
    compatible = ops.get("__compatible_ops__")  # made from ALL_OPS when it is first read, which is slow
    if compatible is None:
        changes.on_undo(ops.pop, "__compatible_ops__", None)
    for builder in BUILDERS.values():
        changes.set_item(all_ops, builder.NAME, builder())
        if compatible is not None:
            changes.set_item(compatible, builder.NAME, builder().is_compatible())


def _replace_in_accelerator(changes: Changes) -> None:
    def get_op_builder(original: Callable[[str], Any], class_name: str) -> Any:
        return BUILDERS.get(class_name) or original(class_name)

    def create_op_builder(original: Callable[[str], Any], class_name: str) -> Any:
        return BUILDERS[class_name]() if class_name in BUILDERS else original(class_name)

    accelerator = get_accelerator()
    changes.wrap(accelerator, "get_op_builder", get_op_builder)
    changes.wrap(accelerator, "create_op_builder", create_op_builder)
    # The launcher sends other nodes the variables that begin with one of these.
    changes.wrap(accelerator, "export_envs", lambda original: [*original(), "OPKILN_"])


class _OnlyForInstances:
    """A class attribute that the class itself reads as None."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __get__(self, instance: object, owner: type) -> object:
        return None if instance is None else self._value


def _forget_quantizer() -> None:
    """DeepSpeed keeps the module in three places, and loads it again where it finds None."""
    for name in ("deepspeed.runtime.comm.coalesced_collectives", "deepspeed.inference.quantization.utils"):
        if module := sys.modules.get(name):
            vars(module)["quantizer_module"] = None
    if module := sys.modules.get("deepspeed.runtime.zero.weight_quantizer"):
        vars(module)["_weight_quantizer"] = None
        if (loaded := module.ZeROWeightQuantizer.backend_module) is not None:
            module.ZeROWeightQuantizer.backend_module = _OnlyForInstances(loaded)  # engines that exist still need it
