"""NVIDIA GPUs, through nvcc."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from opkiln.backend import DeviceOpBuilder, Emulator, SimtFamily, Toolchain, shipped_emulator


class CUDAOpBuilder(DeviceOpBuilder):
    backend = "cuda"
    device_type = "cuda"
    stream_attribute = "cuda_stream"
    device_nodes = "nvidia[0-9]*"
    example_target = "sm_80"
    remedy = "Install the CUDA toolkit."
    trial_source = "__global__ void kernel() {}\nvoid trial() { kernel<<<1, 1>>>(); }\n"

    def family(self) -> SimtFamily:
        header = Path(__file__).with_name("cuda.h")
        return SimtFamily(header=header, suffix=".cu", launch_bytes=4000, macros=(("OKL_WARP", 32),))

    def emulator(self) -> Emulator:
        return Emulator(shipped_emulator("simt"), cores=3, flags=["-DOKL_EMULATED_WARP=32"], orders=3)

    def toolchains(self) -> Iterator[Toolchain]:
        flags = ["-std=c++17", "-O2", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off"]
        code = f"-gencode=arch={self.target.replace('sm', 'compute')},code={self.target}"
        yield Toolchain("nvcc", [shutil.which("nvcc") or "nvcc", *flags, code, "-shared"])

    @classmethod
    def normal_target(cls, name: str) -> str:
        return name

    @classmethod
    def core_count(cls, index: int) -> int:
        return int(cls.torch_module().get_device_properties(index).multi_processor_count)
