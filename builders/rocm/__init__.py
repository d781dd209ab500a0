"""AMD GPUs, through hipcc."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from opkiln.backend import DeviceOpBuilder, Emulator, SimtFamily, Toolchain, shipped_emulator


class ROCmOpBuilder(DeviceOpBuilder):
    backend = "rocm"
    device_type = "cuda"
    stream_attribute = "cuda_stream"
    device_nodes = "kfd"
    example_target = "gfx90a"
    remedy = "Install ROCm."
    trial_source = "#include <hip/hip_runtime.h>\n__global__ void k() {}\nvoid trial() { k<<<1, 1>>>(); }\n"

    def family(self) -> SimtFamily:
        header, warp = Path(__file__).with_name("hip.h"), 64 if self.target.startswith("gfx9") else 32
        return SimtFamily(header=header, suffix=".hip", launch_bytes=4000, macros=(("OKL_WARP", warp),))

    def emulator(self) -> Emulator:
        warp = 64 if self.target.startswith("gfx9") else 32
        return Emulator(shipped_emulator("simt"), cores=3, flags=[f"-DOKL_EMULATED_WARP={warp}"], orders=3)

    def toolchains(self) -> Iterator[Toolchain]:
        flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-shared"]
        command = [shutil.which("hipcc") or "hipcc", *flags, f"--offload-arch={self.target}"]
        yield Toolchain("hipcc", command, environment={"HIP_PLATFORM": "amd"})

    @classmethod
    def normal_target(cls, name: str) -> str:
        return name

    @classmethod
    def core_count(cls, index: int) -> int:
        return int(cls.torch_module().get_device_properties(index).multi_processor_count)
