"""Builders with DeepSpeed's interface, which load opkiln's modules."""

from typing import Any, ClassVar

from deepspeed.accelerator import get_accelerator

from opkiln import _registry, _settings
from opkiln._backend.builder import OpBuilder, builder_for
from opkiln.deepspeed._fused_optimizers import FusedAdam, FusedLamb, FusedLion
from opkiln.deepspeed._host_optimizers import CPUAdagrad, CPUAdam, CPULion
from opkiln.deepspeed._module import Module
from opkiln.deepspeed._quantizer import Quantizer


class Builder:
    NAME: ClassVar[str]
    BUILD_VAR: ClassVar[str]
    module_class: ClassVar[type[Module]]
    original: ClassVar[Any] = None  # DeepSpeed's class of the same name
    _package: ClassVar[str]
    _module: ClassVar[Module | None] = None

    def __init_subclass__(cls, module: type[Module], package: str) -> None:
        cls.module_class, cls._package = module, package
        cls.NAME, cls.BUILD_VAR = module._title, f"DS_BUILD_{module._title.upper()}"

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME
        self.error_log: str | None = None

    def absolute_name(self) -> str:
        return f"deepspeed.ops.{self._package}.{self.NAME}_op"

    def _kernel_builders(self) -> list[OpBuilder]:
        module = self.module_class
        backend = "cpu" if module._on_host else _registry.backend_for_device(get_accelerator().device_name())
        return [builder_for(op, backend) for op in module._ops]

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the module will work: as kernels, or else as plain torch ops."""
        if _settings.fallback_allowed():
            return True
        self.error_log = next(filter(None, (builder.reason for builder in self._kernel_builders())), None)
        if self.error_log and verbose:
            _settings.announce(f"{self.name} has no kernel, and OPKILN_FALLBACK=0 is set: {self.error_log}")
        return self.error_log is None

    def load(self, verbose: bool = False) -> Module:
        cls = type(self)
        if cls._module is None:
            for builder in self._kernel_builders():
                builder._load_if_possible(verbose)
            cls._module = cls.module_class(lambda: cls.original().load())
        return cls._module

    jit_load = load


class CPUAdamBuilder(Builder, module=CPUAdam, package="adam"):
    pass


class CPUAdagradBuilder(Builder, module=CPUAdagrad, package="adagrad"):
    pass


class CPULionBuilder(Builder, module=CPULion, package="lion"):
    pass


class FusedAdamBuilder(Builder, module=FusedAdam, package="adam"):
    pass


class FusedLionBuilder(Builder, module=FusedLion, package="lion"):
    pass


class FusedLambBuilder(Builder, module=FusedLamb, package="lamb"):
    pass


class QuantizerBuilder(Builder, module=Quantizer, package="quantizer"):
    pass


BUILDERS = {builder.__name__: builder for builder in Builder.__subclasses__()}
