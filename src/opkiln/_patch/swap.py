"""Gives one module a fused forward, by moving it to a subclass that has its class's name.

A forward stored on the instance would be simpler, but DataParallel's replicas would share it, and
accelerate rebinds whatever it finds there. Parameters, hooks and children are never touched.
"""

import inspect
from types import FunctionType
from typing import Any, NamedTuple

from torch.nn import Module

from opkiln._errors import ArgumentError, ModuleArgumentError
from opkiln._patch.replacement import Replacement
from opkiln._unfused import is_left_to_torch


class Options(NamedTuple):
    keep_logits: bool


_subclasses: dict[type, type[Module]] = {}


def stock_class(module: Module) -> type[Module]:
    found: type[Module] = vars(type(module)).get("_opkiln_stock", type(module))
    return found


def switch_on(module: Module, replacement: Replacement, options: Options) -> None:
    module.__class__ = _subclass(stock_class(module), replacement)
    vars(module)["_opkiln_options"] = options


def switch_off(module: Module) -> None:
    module.__class__ = stock_class(module)
    vars(module).pop("_opkiln_options", None)


def _subclass(stock: type[Module], replacement: Replacement) -> type[Module]:
    if stock in _subclasses:
        return _subclasses[stock]
    stock_forward = stock.forward
    fused_forward = replacement.fused(stock_forward)
    is_stock_wanted, caught, raised = is_left_to_torch, ArgumentError, ModuleArgumentError  # it loses our globals

    def template(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A wrapper, such as accelerate's for mixed precision, may still hold this function after undo.
        if "_opkiln_options" not in self.__dict__ or is_stock_wanted():
            return stock_forward(self, *args, **kwargs)
        try:
            return fused_forward(self, *args, **kwargs)
        except caught as error:
            raise raised(str(error)) from None

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock, replacement), self.__getstate__()

    # A code object for each class, or they would all count towards one of torch.compile's recompile limits.
    code = template.__code__.replace(co_name="forward")
    # torch.jit.script compiles the source of `__wrapped__`, and looks up its names in the wrapper's globals.
    names = inspect.unwrap(stock_forward).__globals__ if replacement.is_scriptable else globals()
    forward: Any = FunctionType(code, names, closure=template.__closure__)
    if replacement.is_scriptable:
        forward.__wrapped__ = stock_forward
    forward.__signature__ = inspect.signature(stock_forward)  # Trainer and generate read it
    forward.__doc__ = stock_forward.__doc__
    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__jit_ignored_attributes__": [*getattr(stock, "__jit_ignored_attributes__", ()), "_opkiln_options"],
        "__reduce_ex__": reduce,
        "_opkiln_stock": stock,
        "forward": forward,
    }
    return _subclasses.setdefault(stock, type(stock.__name__, (stock,), members))


def _blank(stock: type[Module], replacement: Replacement) -> Module:
    """For pickle and deepcopy, as the subclass cannot be found by its name."""
    return object.__new__(_subclass(stock, replacement))
