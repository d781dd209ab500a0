"""Devices and the choice of icpx. The compilers here are scripts; tests/gpu has the real one."""

import pytest
from opkiln.builders import XPUOpBuilder

import opkiln
from gpu.stand_ins import Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def builder():
    return opkiln.get_builder("swiglu", "xpu")


def chosen():
    return builder()._backend.toolchain().toolchain.compiler[0]


def icpx(machine, folder, release):
    banner = f"Intel(R) oneAPI DPC++/C++ Compiler {release}.1 ({release}.1.20250101)"
    return str(machine.compiler(f"{folder}/bin/icpx", {"--version": banner}))


def add_gpu(machine, minor, address, vendor="0x8086"):
    device = machine.file(f"sys/devices/{address}/vendor", f"{vendor}\n").parent
    machine.file(f"dev/dri/renderD{minor}")
    machine.file(f"sys/class/drm/renderD{minor}/dev").with_name("device").symlink_to(device)


def test_there_is_one_target():
    assert builder().target == "spir64"
    with pytest.raises(opkiln.UnknownNameError, match=r"no target 'pvc'\. Its one target is spir64"):
        opkiln.get_builder("swiglu", "xpu", "pvc")


def test_a_laptops_gpu_is_no_xpu_unless_torch_is_built_for_it(machine):
    add_gpu(machine, 128, "0000:00:02.0")
    add_gpu(machine, 129, "0000:01:00.0", vendor="0x10de")
    assert XPUOpBuilder.device_count() == 0
    machine.torch_is_for(xpu="20250302")
    assert XPUOpBuilder.device_count() == 1
    add_gpu(machine, 130, "0000:03:00.0")
    add_gpu(machine, 131, "0000:04:00.0")
    assert XPUOpBuilder.device_count() == 2
    machine.set(ZE_AFFINITY_MASK="1")
    assert XPUOpBuilder.device_count() == 1


def test_icpx_is_found_in_each_place(machine):
    assert "none was found. Install the release of Intel's DPC++ compiler" in builder().reason
    machine.set(CONDA_PREFIX=machine.root / "conda")
    for folder in ("opt/intel/oneapi/compiler/2025.1", "conda", "."):
        assert icpx(machine, folder, "2025.1") == chosen()
    machine.set(ONEAPI_ROOT=machine.root / "oneapi")
    with pytest.raises(opkiln.SettingError, match=r"ONEAPI_ROOT=.* has no compiler/latest/bin/icpx"):
        builder().build()
    assert icpx(machine, "oneapi/compiler/latest", "2025.1") == chosen()


def test_icpx_suits_torchs_runtime(machine):
    releases = ("2023.2", "2025.0", "2025.2", "2026.0")
    found = {release: icpx(machine, f"opt/intel/oneapi/compiler/{release}", release) for release in releases}
    for built, release in ((None, "2026.0"), ("20250201", "2025.2"), ("20250101", "2025.0")):
        machine.torch_is_for(xpu=built)
        assert chosen() == found[release]
    machine.torch_is_for(xpu="20240103")
    assert "is icpx 2025.0.1, but torch runs on the SYCL runtime of 2024.1" in builder().reason
    assert "is icpx 2023.2.1, and 2024.0 or later is needed" in builder().reason


def test_a_oneapi_root_with_several_releases_gives_the_one_that_suits(machine):
    icpx(machine, "oneapi/compiler/latest", "2026.0")
    older = icpx(machine, "oneapi/compiler/2025.2", "2025.2")
    machine.set(ONEAPI_ROOT=machine.root / "oneapi")
    machine.torch_is_for(xpu="20250201")
    assert chosen() == older
    machine.torch_is_for(xpu="20240103")
    with pytest.raises(opkiln.SettingError, match=r"ONEAPI_ROOT=.* but torch runs on the SYCL runtime of 2024\.1"):
        builder().build()


def test_no_step_uses_fast_maths(machine):
    icpx(machine, ".", "2025.3")
    builder().build()
    steps = machine.calls("kernels0.cpp")
    assert len(steps) == 2
    assert all({"-fsycl", "-fp-model=precise", "-ffp-contract=off"} <= set(step.split()) for step in steps)
