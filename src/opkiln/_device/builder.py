"""DeviceOpBuilder, which a backend for an accelerator subclasses. docs/backends.md is its guide."""

from __future__ import annotations

import platform
import sys
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from opkiln import _settings
from opkiln._build import prebuilt
from opkiln._build.plan import BuildPlan, key_of
from opkiln._builder import OpBuilder
from opkiln._errors import ArgumentError, BuildError, CannotBuildError, OpkilnError

if TYPE_CHECKING:
    from opkiln._adapters import Adapter
    from opkiln._device.emulation import Emulator
    from opkiln._device.toolchains import Proven, Toolchain
    from opkiln._families import Family
    from opkiln._lowering.library import LibrarySource
    from opkiln._op import Op, OpLike
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.library import Launcher, Library

_REQUIRED = ("backend", "device_type", "example_target", "trial_source", "remedy")
_launchers: dict[tuple[Any, ...], Launcher] = {}


class DeviceOpBuilder(OpBuilder):
    """With `emulate`, the same source is compiled for this CPU, and the op takes host tensors."""

    torch_package: ClassVar[str | None] = None  # what has to be imported for torch to know the device
    stream_attribute: ClassVar[str]  # of a torch stream: its raw handle
    device_nodes: ClassVar[str]  # a pattern under /dev, with one match for each device
    example_target: ClassVar[str]  # for messages, and for rendering and emulation where there is no device
    trial_source: ClassVar[str]  # the least kernel and launch that prove a compiler
    remedy: ClassVar[str]  # what to do when no compiler works

    def __init__(self, op: str | OpLike, target: str | None = None, emulate: bool = False) -> None:
        if missing := [name for name in _REQUIRED if not hasattr(self, name)]:
            raise OpkilnError(f"the backend {type(self).__name__} must set {', '.join(missing)}.")
        self.emulated = emulate
        if emulate:
            self.device_type = "cpu"
        super().__init__(op, target)

    # What a backend must supply.

    @classmethod
    @abstractmethod
    def normal_target(cls, name: str) -> str:
        """The target that serves a name which a user or `device_name` gives. Raises UnknownNameError."""

    @abstractmethod
    def family(self) -> Family:
        """The templates for `self.target`, with the chip's header."""

    @abstractmethod
    def toolchains(self) -> Iterable[Toolchain | str]:
        """The ways to compile for `self.target`, best first. The first to build `trial_source` is taken.

        A string names a compiler that was found but will not do, and says why.
        """

    @classmethod
    @abstractmethod
    def core_count(cls, index: int) -> int:
        """What a launch is spread over."""

    # What a backend may supply.

    def emulator(self) -> Emulator | None:
        return None

    @classmethod
    def configured_target(cls) -> str | None:
        """This machine's target, if that can be known without opening a device."""
        return None

    @classmethod
    def serves(cls, target: str, device_target: str) -> bool:
        """Whether a library for the one runs on a device of the other."""
        return target == device_target

    @classmethod
    def devices_present(cls) -> int:
        """How many the machine has, before the visible-devices variable hides any. It opens none."""
        return len(list(Path("/dev").glob(cls.device_nodes)))

    @classmethod
    def before_loading(cls) -> None:
        """Called before a library for the real device is loaded into this process."""

    @classmethod
    def device_count(cls) -> int:
        present = cls.devices_present()
        visible = _settings.visible_devices(cls.visible_devices_variable)
        return present if visible is None else min(present, visible)

    @classmethod
    def import_framework(cls) -> Any:
        """torch's module for the device, such as torch.npu."""
        for package in filter(None, ("torch", cls.torch_package)):
            try:
                import_module(package)
            except Exception as error:  # a vendor's package raises all sorts without its toolkit
                raise CannotBuildError(
                    f"{cls.backend} devices need {package}, which cannot be imported: {error}. {cls.remedy}"
                ) from None
        return cls.torch_module()

    @classmethod
    def torch_module(cls) -> Any:
        return getattr(sys.modules["torch"], cls.device_type)

    @classmethod
    def device_name(cls, index: int) -> str:
        return str(cls.torch_module().get_device_name(index))

    @classmethod
    def device_target(cls, index: int) -> str:
        return cls.normal_target(cls.device_name(index))

    @classmethod
    def on_device(cls, index: int) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = cls.torch_module().device(index)
        return guard

    @classmethod
    def stream(cls, index: int) -> int:
        """The current stream's handle. It is read again just before every launch."""
        return int(getattr(cls.torch_module().current_stream(index), cls.stream_attribute))

    @classmethod
    def is_capturing(cls) -> bool:
        """Whether the current stream is recording a graph."""
        asks = getattr(cls.torch_module(), "is_current_stream_capturing", None)
        return bool(asks and asks())

    @classmethod
    def versions(cls) -> dict[str, str]:
        """The driver's and the toolkit's. They go in the report, and a new one repeats the first-use check."""
        return {}

    # The rest is the same for every chip.

    @cached_property
    def target(self) -> str:
        return self._resolve_target(self._requested_target)

    def _resolve_target(self, requested: str | None) -> str:
        if named := requested or self.configured_target():
            return self.normal_target(named)
        if self.emulated:
            return self.normal_target(self.example_target)
        if not self.device_count():
            raise CannotBuildError(
                f"there is no {self.backend} device here to take the target from. "
                f"Name one, such as {self.example_target} (target= in Python, --target on the command line)."
            )
        self.import_framework()
        try:
            return self.device_target(self.torch_module().current_device())
        except (RuntimeError, AssertionError) as error:
            raise CannotBuildError(f"the {self.backend} device cannot be opened: {error}. {self.remedy}") from None

    def _deviceless(self) -> OpBuilder:
        if self._target_is_known():
            return self
        return type(self)(self.op, self.example_target)

    def _target_is_known(self) -> bool:
        return bool(self.emulated or self._requested_target or self.configured_target())

    def _for_device(self, device: str) -> OpBuilder:
        if self.emulated:
            return self
        from opkiln._device.launcher import device_index

        needed = self.device_target(device_index(device))
        if self._target_is_known() and self.serves(self.target, needed):
            return self if self._finds_the_right_wheel(needed) else type(self)(self.op, needed)
        if self._requested_target:
            raise ArgumentError(
                f"the tensors are on {device}, which is {needed}, but the op was loaded for {self.target}."
            )
        return type(self)(self.op, needed)

    @classmethod
    def _wheel_targets(cls, machine: str) -> list[str]:
        return [target] if (target := cls.configured_target()) else []

    def _finds_the_right_wheel(self, device_target: str) -> bool:
        """A wheel can serve a device but not all of a configured list, or a target but not a device beyond it."""
        offered = {target for op in self.op._ops for target in prebuilt.targets(op._definition.name, self.backend)}
        taken = {target for target in offered if self._rank(target) is not None}
        fitting = {target for target in offered if self._serves_all(target, device_target)}
        return taken <= fitting and bool(taken or not fitting or self._requested_target)

    def _serves_all(self, target: str, wanted: str) -> bool:
        try:
            return target == wanted or all(self.serves(target, each) for each in wanted.split(","))
        except OpkilnError:  # a chip that only a later release knows
            return False

    def _rank(self, target: str) -> int | None:
        return int(target != self.target) if self._serves_all(target, self.target) else None

    @property
    def _library_target(self) -> str:
        return f"{self.target}, emulated" if self.emulated else self.target

    @property
    def _host(self) -> tuple[str, ...]:
        return (platform.machine(),)

    def _emulator(self) -> Emulator:
        emulator = self.emulator()
        if emulator is None:
            raise BuildError(f"the {self.backend} backend has no emulator. Run it on a device.")
        return emulator

    def _toolchain(self) -> Proven:
        from opkiln._device.toolchains import first_working

        return first_working(self.toolchains(), f"trial{self.family().suffix}", self.trial_source, self.remedy)

    def _cannot_express(self) -> str | None:
        builder = self._deviceless()
        assert isinstance(builder, DeviceOpBuilder)
        reasons = (builder.family()._lacks(op._definition) for op in self.op._ops)
        return builder.lacks() or next(filter(None, reasons), None)

    def _distrust(self, op: Op, library: Library, arguments: Arguments, values: Sequence[Any]) -> tuple[str, bool]:
        if self.run_on_hardware or self.emulated:
            return "", False
        from opkiln._device.trust import distrust

        return distrust(self, op, library, arguments, values)

    def _render(self, source: LibrarySource) -> dict[str, str]:
        return self.family()._files(source)

    def _build_key(self) -> str:
        from opkiln._device import emulation

        toolchain = emulation.build_key(self._emulator()) if self.emulated else self._toolchain().identity
        return key_of(toolchain, self.family()._digest())

    def _plan(self, source: LibrarySource) -> BuildPlan:
        from opkiln._device import emulation, toolchains

        files = self._render(source)
        sources = [name for name in files if name.startswith("kernels")]
        if self.emulated:
            return emulation.plan(self._emulator(), files, sources, source.manifest)
        toolchain = self._toolchain().toolchain
        if toolchain.caveat:
            _settings.announce(toolchain.caveat)
        return toolchains.plan(toolchain, files, sources, source.manifest)

    def _check_runnable(self) -> None:
        """A library loads without a device. It is a call that needs one."""
        if not self.emulated:
            self.before_loading()

    def _build_support(self, verbose: bool, load: bool) -> None:
        if self.emulated:
            from opkiln._device import emulation

            emulation.runtime(self._emulator().folder)

    def _launcher(self, adapter: Adapter, device: str) -> Launcher:
        from opkiln._device.emulation import EmulatedLauncher
        from opkiln._device.launcher import DeviceLauncher, device_index

        if self.emulated:
            emulator = self._emulator()
            key: tuple[Any, ...] = (type(self), adapter.name, emulator.folder, emulator.cores)
            return _launchers.get(key) or _launchers.setdefault(key, EmulatedLauncher(type(self), adapter, emulator))
        key = (type(self), adapter.name, device)
        self.stream(device_index(device))  # if it cannot be read, the call can still fall back
        if key not in _launchers:
            _launchers[key] = DeviceLauncher(type(self), adapter, device, self.core_count(device_index(device)))
        return _launchers[key]

    def _environment(self) -> dict[str, str]:
        lines: dict[str, str] = {}
        try:
            lines |= self.versions()
            builder = self._deviceless()
            assert isinstance(builder, DeviceOpBuilder)
            toolchain, _, passed_over = builder._toolchain()
            lines["compiler"] = f"{toolchain}, tried for {builder.target}"
            notes = {"chosen because": toolchain.why, "passed over": "\n".join(passed_over), "note": toolchain.caveat}
            lines |= {label: text for label, text in notes.items() if text}
        except OpkilnError as error:
            lines["problem"] = str(error)
        return lines
