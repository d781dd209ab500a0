"""OpBuilder, the base of every backend, and the stand-in for an op that a backend lacks."""

from __future__ import annotations

import contextlib
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from opkiln import _registry
from opkiln._build import cache, prebuilt
from opkiln._build.obtain import look_up, obtain
from opkiln._build.plan import BuildPlan, Recipe, Wanted, key_of
from opkiln._buildable import Buildable
from opkiln._errors import ArgumentError, OpNotImplementedError
from opkiln._language.definition import Definition, Variant
from opkiln._op import Op, OpLike
from opkiln._runtime.library import Library
from opkiln._version import ABI_VERSION

if TYPE_CHECKING:
    from opkiln._adapters import Adapter
    from opkiln._lowering.library import LibrarySource
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.library import Launcher
    from opkiln._runtime.vendor import VendorOp


def _resolved(op: str | OpLike) -> OpLike:
    op = _registry.catalogue_op(op) if isinstance(op, str) else op
    if not isinstance(op, OpLike):
        raise ArgumentError(f"{op!r} is not an op. Pass a catalogue name, or a function under @opkiln.op.")
    return op


class OpBuilder(Buildable):
    """Builds and loads one op for one backend and target. `opkiln.get_builder` picks the subclass."""

    backend: str
    device_type: str  # the framework's name for where its tensors live
    evidence: ClassVar[str] = "untested"
    # Until it has, kernels are checked at first use, and a failed build falls back.
    run_on_hardware: ClassVar[bool] = False
    collective_library: ClassVar[str | None] = None
    visible_devices_variable: ClassVar[str | None] = None
    vendor_ops_first: ClassVar[bool] = False
    emulated = False

    def __init__(self, op: str | OpLike, target: str | None = None) -> None:
        self.op = _resolved(op)
        self.name = self.op.__name__
        self._requested_target = target
        if target is not None:
            self._resolve_target(target)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, target={self._requested_target!r})"

    @property
    def target(self) -> str:
        return self._resolve_target(self._requested_target)

    def render(self) -> dict[str, str]:
        """The source of the standard variants, by file name. Needs no compiler and no device."""
        builder = self._deviceless()
        files: dict[str, str] = {}
        for number, op in enumerate(self.op._ops):
            prefix = f"op{number}/" if number else ""
            source = _lowered(op._definition, op._definition.standard_variants)
            files |= {prefix + name: text for name, text in builder._render(source).items()}
        return files

    def build(self, verbose: bool = False) -> Path:
        """The library with the standard variants, from the cache or newly built. Needs no device."""
        self._build_support(verbose, load=False)
        return [obtain(self._recipe(op), verbose) for op in self.op._ops][0].library  # noqa: RUF015

    def load(self, verbose: bool = False) -> Callable[..., Any]:
        """The op, bound to this backend and target. It runs a kernel or raises: it never falls back."""
        for op in self.op._ops:
            self._library(op, None, verbose)
        return self.op._pinned(self)

    @classmethod
    def device_count(cls) -> int:
        """How many of the backend's devices this process can see. It opens none."""
        return 0

    @classmethod
    def import_framework(cls) -> Any:
        """Import what makes the backend's tensors, or raise with the reason and the fix."""
        return None

    def lacks(self) -> str | None:
        """Why this backend has no kernel for the op, or for the target, if it has none."""
        return None

    @classmethod
    def vendor_op(cls, op: Op) -> VendorOp | None:
        """The vendor's own fused op with the same meaning. Only a call on one of the backend's devices asks."""
        return None

    @classmethod
    def unreadable(cls, tensor: Any) -> str | None:
        """Why a tensor's memory is not what its strides say, as words that follow its name. Asked at every call."""
        return None

    def _is_cached(self) -> bool:
        found = [look_up(self._recipe(op)) for op in self.op._ops]
        return all(isinstance(each, cache.Entry) for each in found)

    def _has_been_built(self) -> bool:
        """A quick guess, which asks no compiler and reads no library."""
        name = self.op._ops[0]._definition.name
        return bool(prebuilt.targets(name, self.backend)) or cache.has_entries(self._recipe(self.op._ops[0]).op_key)

    def _recipe(self, op: Op, variant: Variant | None = None) -> Recipe:
        """For the library that holds a variant: one for all the standard ones, and one for each other."""
        definition = op._definition
        standard = variant is None or variant in definition.standard_variants
        variants = [variant] if variant and not standard else definition.standard_variants
        contents = [(definition.program(each.structure).digest, definition.describe(each)) for each in variants]
        target = self._library_target
        return Recipe(
            definition.name if standard else f"{definition.name}({contents[0][1]})",
            self.backend,
            target,
            key_of(definition.name, contents, self.backend, target, ABI_VERSION, *self._host),
            self._build_key,
            lambda: self._plan(_lowered(definition, variants)),
            wanted=None if self.emulated else Wanted(definition.name, contents, self._rank),
        )

    def _loaded(self, op: Op, variant: Variant | None) -> Library | None:
        return op._libraries.get(self._library_key(op, variant))

    def _library_key(self, op: Op, variant: Variant | None) -> tuple[str, str, Variant | None]:
        return self.backend, self._library_target, None if variant in op._definition.standard_variants else variant

    def _library(self, op: Op, variant: Variant | None, verbose: bool = False) -> Library:
        if (library := self._loaded(op, variant)) is None:
            self._check_runnable()
            self._build_support(verbose, load=True)
            library = op._libraries[self._library_key(op, variant)] = Library(self._recipe(op, variant), verbose)
            op._dispatcher.forget_fallbacks()
        return library

    def _or_not_implemented(self) -> OpBuilder:
        reason = self._cannot_express()
        return NotImplementedBuilder(self.op, self.backend, reason) if reason else self

    # What the CPU's builder and DeviceOpBuilder supply.

    @property
    def _library_target(self) -> str:
        return self.target

    @property
    def _host(self) -> tuple[str, ...]:
        """What else a library has to suit, beside its target."""
        return ()

    def _rank(self, target: str) -> int | None:
        """How well a prebuilt library for that target serves: 0 is the best, and None will not do."""
        return 0 if target == self.target else None

    @classmethod
    def _wheel_targets(cls, machine: str) -> list[str]:
        """What a wheel for that architecture holds when no target is named."""
        return []

    def _support_recipes(self) -> list[Recipe]:
        """The libraries that a wheel must hold beside the ops' own."""
        return []

    def _host_machine(self) -> tuple[str, Sequence[str]]:
        """The architecture that hand-written C and C++ are compiled for, and the flags that choose its extensions."""
        return os.uname().machine, ()

    def _target_is_known(self) -> bool:
        """Whether `target` opens no device."""
        return True

    def _deviceless(self) -> OpBuilder:
        """This builder, or one for a typical target if its own would have to come from a device."""
        return self

    def _takes_tensors_on(self, device: str) -> bool:
        return device.partition(":")[0] in (self.device_type, "cpu" if self.emulated else self.backend)

    def _for_device(self, device: str, adapter: Adapter | None = None) -> OpBuilder:
        """This builder, or one whose target suits the device. Without an adapter, torch is asked about that."""
        return self

    def _cannot_express(self) -> str | None:
        return self.lacks()

    def _distrust(self, op: Op, library: Library, arguments: Arguments) -> tuple[str, bool]:
        """Why the library's kernel may not be used, if it may not, and whether that will stay so."""
        return "", False

    def _in_some_order(self, seed: str) -> contextlib.AbstractContextManager[None]:
        """Meanwhile an emulator runs its threads in the order that `seed` picks."""
        return contextlib.nullcontext()

    def _what_to_send(self) -> str:
        return (
            f"The {self.backend} backend has never run on hardware, so please send this message to its maintainers, "
            "with any log that it names, and the output of `opkiln report` and of "
            f"`opkiln selftest --backend {self.backend} --json`."
        )

    def _environment(self) -> dict[str, str]:
        """The backend's lines in the report."""
        return {}

    @abstractmethod
    def _resolve_target(self, requested: str | None) -> str:
        """The usual spelling of a target; for None, this machine's."""

    @abstractmethod
    def _render(self, source: LibrarySource) -> dict[str, str]: ...

    @abstractmethod
    def _build_key(self) -> str:
        """A digest of the toolchain, flags and templates. Raises CannotBuildError without a toolchain."""

    @abstractmethod
    def _plan(self, source: LibrarySource) -> BuildPlan: ...

    @abstractmethod
    def _check_runnable(self) -> None:
        """Raise BuildError unless this machine can run the target's code."""

    @abstractmethod
    def _launcher(self, adapter: Adapter, device: str) -> Launcher: ...

    def _build_support(self, verbose: bool, load: bool) -> None:
        """Build whatever else a call will need, so that it never has to compile."""


def _lowered(definition: Definition, variants: Sequence[Variant]) -> LibrarySource:
    from opkiln._lowering.library import lower  # a warm load never needs it

    return lower(definition, variants)


class NotImplementedBuilder(OpBuilder):
    """Stands in where a backend has no kernel for an op. It is the same class for every backend."""

    def __init__(self, op: str | OpLike, backend: str, reason: str) -> None:
        super().__init__(op)
        self.backend = self.device_type = backend
        self._why = reason

    def __repr__(self) -> str:
        return f"NotImplementedBuilder({self.name!r}, {self.backend!r})"

    @property
    def reason(self) -> str:
        having = []
        for name in _registry.names(_registry.BACKENDS):
            with contextlib.suppress(Exception):  # another backend's fault is not this one's news
                if not isinstance(get_builder(self.op, name), NotImplementedBuilder):
                    having.append(name)
        return (
            f"{self.name} is not implemented for the {self.backend} backend: {self._why}. "
            f"It exists for: {', '.join(having) or 'no backend'}. "
            "Calling the op itself falls back to plain framework ops."
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OpNotImplementedError(self.reason)

    _resolve_target = _render = _build_key = _plan = _check_runnable = _launcher = _recipe = _refuse

    @property
    def target(self) -> str:
        return "none"


def get_builder(
    op: str | OpLike, backend: str | None = None, target: str | None = None, *, emulate: bool = False
) -> OpBuilder:
    """The builder of an op, given itself or by catalogue name. The defaults are this machine's.

    With `emulate`, a device's kernels are compiled for its emulator, and take host tensors.
    """
    return builder_for(_resolved(op), _registry.backend_name(backend), target, emulate)


def builder_for(op: OpLike, backend: str, target: str | None = None, emulate: bool = False) -> OpBuilder:
    builder_class = _registry.load(_registry.BACKENDS, backend)
    if builder_class is None:
        return NotImplementedBuilder(op, backend, f"no {backend} backend is installed")
    if emulate and not hasattr(builder_class, "emulator"):
        raise ArgumentError(f"the {backend} backend has no emulator. Name a device's backend, such as npu.")
    builder: OpBuilder = builder_class(op, target, emulate=True) if emulate else builder_class(op, target)
    return builder._or_not_implemented()
