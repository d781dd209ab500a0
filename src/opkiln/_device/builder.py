"""DeviceOpBuilder, which a backend for an accelerator subclasses: all that is the same for every chip."""

from __future__ import annotations

import platform
import zlib
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from opkiln import _settings
from opkiln._build import prebuilt
from opkiln._build.plan import BuildPlan, key_of
from opkiln._builder import OpBuilder
from opkiln._device.hooks import DeviceHooks
from opkiln._device.opened import opened
from opkiln._errors import ArgumentError, BuildError, CannotBuildError, OpkilnError

if TYPE_CHECKING:
    from opkiln._adapters import Adapter
    from opkiln._build.toolchains import Proven
    from opkiln._device.emulation import Emulator
    from opkiln._lowering.library import LibrarySource
    from opkiln._op import Op, OpLike
    from opkiln._runtime.arguments import Arguments
    from opkiln._runtime.library import Launcher, Library

_REQUIRED = ("backend", "device_type", "example_target", "trial_source", "remedy")
_launchers: dict[tuple[Any, ...], Launcher] = {}


class DeviceOpBuilder(DeviceHooks):
    """With `emulate`, the same source is compiled for this CPU, and the op takes host tensors."""

    def __init__(self, op: str | OpLike, target: str | None = None, emulate: bool = False) -> None:
        if missing := [name for name in _REQUIRED if not hasattr(self, name)]:
            raise OpkilnError(f"the backend {type(self).__name__} must set {', '.join(missing)}.")
        self.emulated = emulate
        if emulate:
            self.device_type = "cpu"
        super().__init__(op, target)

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
        try:
            self.import_framework()
        except CannotBuildError as error:
            raise CannotBuildError(f"{error} Without torch, name a target, such as {self.example_target}.") from None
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

    def _for_device(self, device: str, adapter: Adapter | None = None) -> OpBuilder:
        if self.emulated:
            return self
        needed = opened(type(self), device, adapter).target()
        if self._target_is_known() and self.serves(self.target, needed):
            own = type(self)(self.op, needed)
            is_second_best = not (self._requested_target or self.serves_natively(self.target, needed))
            return own if not self._finds_the_right_wheel(needed) or (is_second_best and own.is_compatible()) else self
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
        from opkiln._build.toolchains import first_working

        return first_working(self.toolchains(), f"trial{self.family().suffix}", self.trial_source, self.remedy)

    def _cannot_express(self) -> str | None:
        builder = self._deviceless()
        assert isinstance(builder, DeviceOpBuilder)
        reasons = (builder.family()._lacks(op._definition) for op in self.op._ops)
        return builder.lacks() or next(filter(None, reasons), None)

    def _distrust(self, op: Op, library: Library, arguments: Arguments) -> tuple[str, bool]:
        if self.run_on_hardware or self.emulated:
            return "", False
        from opkiln._device.trust import distrust

        return distrust(self, op, library, arguments)

    def _in_some_order(self, seed: str) -> AbstractContextManager[None]:
        if not self.emulated:
            return super()._in_some_order(seed)
        from opkiln._device import emulation

        return emulation.in_order(zlib.crc32(seed.encode()) % self._emulator().orders)

    def _render(self, source: LibrarySource) -> dict[str, str]:
        return self.family()._files(source)

    def _build_key(self) -> str:
        from opkiln._device import emulation

        toolchain = emulation.build_key(self._emulator()) if self.emulated else self._toolchain().identity
        return key_of(toolchain, self.family()._digest())

    def _plan(self, source: LibrarySource) -> BuildPlan:
        from opkiln._build import toolchains
        from opkiln._device import emulation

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
        from opkiln._device.launcher import DeviceLauncher

        if self.emulated:
            emulator = self._emulator()
            key: tuple[Any, ...] = (type(self), adapter.name, emulator.folder, emulator.cores)
            return _launchers.get(key) or _launchers.setdefault(key, EmulatedLauncher(type(self), adapter, emulator))
        key = (type(self), adapter.name, device)
        found = opened(type(self), device, adapter)
        found.stream()  # if it cannot be read, the call can still fall back
        if key not in _launchers:
            _launchers[key] = DeviceLauncher(type(self), adapter, device, found)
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
