"""Intel GPUs, through icpx and SYCL."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from opkiln.backend import DeviceOpBuilder, Emulator, SimtFamily, Toolchain, shipped_emulator


class XPUOpBuilder(DeviceOpBuilder):
    backend = "xpu"
    device_type = "xpu"
    stream_attribute = "sycl_queue"
    device_nodes = "xpu[0-9]*"
    example_target = "spir64"
    remedy = "Install Intel's oneAPI DPC++ compiler."
    trial_source = "#include <sycl/sycl.hpp>\nvoid trial(sycl::queue &queue) { queue.single_task([] {}); }\n"

    def family(self) -> SimtFamily:
        return SimtFamily(header=Path(__file__).with_name("sycl.h"), suffix=".cpp", launch_bytes=2000)

    def toolchains(self) -> Iterator[Toolchain]:
        icpx = Path(shutil.which("icpx") or "icpx")
        flags = ["-fsycl", "-std=c++17", "-O2", "-fp-model=precise", "-ffp-contract=off", "-fvisibility=hidden"]
        runtime = f"-Wl,--disable-new-dtags,-rpath,{icpx.parent.parent / 'lib'}"
        yield Toolchain("icpx", [str(icpx), *flags, "-fPIC", "-shared", runtime])

    @classmethod
    def normal_target(cls, name: str) -> str:
        return name

    @classmethod
    def core_count(cls, index: int) -> int:
        return int(cls.torch_module().get_device_properties(index).gpu_subslice_count)
