"""Huawei Ascend: Ascend C kernels, compiled by CANN's bisheng and launched on torch_npu's streams."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from opkiln.backend import DeviceOpBuilder, Emulator, TileFamily, Toolchain, setting, shipped_emulator

from . import chips


class NPUOpBuilder(DeviceOpBuilder):
    backend = device_type = "npu"
    evidence = "run in emulation; never compiled by bisheng, never run on a device"
    collective_library = "hccl"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    vendor_ops_first = True  # only they have run on hardware

    torch_package = "torch_npu"
    stream_attribute = "npu_stream"
    device_nodes = "davinci[0-9]*"
    example_target = "Ascend910B1"
    trial_source = ""
    remedy = "Install the CANN toolkit, and source its set_env.sh."

    @classmethod
    def normal_target(cls, name: str) -> str:
        return chips.named(name).architecture.name

    @classmethod
    def configured_target(cls) -> str | None:
        return setting("OPKILN_NPU_TARGET")

    @classmethod
    def device_target(cls, index: int) -> str:
        return chips.reported(cls.device_name(index)).architecture.name

    @classmethod
    def core_count(cls, index: int) -> int:
        cores = getattr(cls.torch_module().get_device_properties(index), "vector_core_num", None)
        return int(cores or chips.reported(cls.device_name(index)).cores)

    @property
    def _architecture(self) -> chips.Architecture:
        return chips.named(self.target).architecture

    def lacks(self) -> str | None:
        architecture = self._architecture
        if architecture.has_exact_copies:
            return None
        return f"{architecture.family} ({architecture.name}) has no DataCopyPad, which the kernels need for exact tails"

    def family(self) -> TileFamily:
        header = Path(__file__).parent / "ascend.h"
        return TileFamily(header=header, suffix=".asc", memory_bytes=self._architecture.memory_bytes, launch_bytes=2048)

    def emulator(self) -> Emulator:
        chip = chips.named(self._requested_target or self.configured_target() or self.example_target)
        flags = [f"-DOKL_EMULATED_ARCH={chip.architecture.name.removeprefix('dav-')}"]
        return Emulator(shipped_emulator("ascend"), cores=chip.cores, flags=flags, orders=2)

    def toolchains(self) -> Iterable[Toolchain]:
        return ()
