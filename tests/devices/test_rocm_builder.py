"""Targets, devices and the choice of hipcc. The compilers here are scripts; tests/gpu has the real one."""

from types import SimpleNamespace

import pytest
import torch
from opkiln.builders import ROCmOpBuilder

import opkiln
from gpu.stand_ins import Machine, fake_torch_package
from support import run_python


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def builder(target="gfx90a", **options):
    return opkiln.get_builder("swiglu", "rocm", target, **options)


def hipcc(machine, folder, release):
    machine.file(f"{folder}/lib/libamdhip64.so.{release[0]}")
    return machine.compiler(f"{folder}/bin/hipcc", {"--version": f"HIP version: {release}.1-0\nclang version 19.0.0"})


def add_gpu(machine, node, code, granted=True):
    lines = f"simd_count {8 * bool(code)}\nvendor_id 4098\ngfx_target_version {code}\ndrm_render_minor {127 + node}\n"
    machine.file(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", lines)
    machine.file("dev/kfd")
    if granted:
        machine.file(f"dev/dri/renderD{127 + node}")


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("gfx1100;gfx90a; gfx942,GFX90A", "gfx90a,gfx942,gfx1100"),
        ("gfx90a:xnack-:sramecc+", "gfx90a:sramecc+:xnack-"),
        ("gfx11-generic gfx9-4-generic", "gfx9-4-generic,gfx11-generic"),
    ],
)
def test_every_spelling_has_one_normal_form(text, normal, monkeypatch):
    assert builder(text).target == builder(normal).target == normal
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", text)
    assert builder(None).target == normal


@pytest.mark.parametrize("text", ["sm_80", "gfx90a MI300", "gfx803", "gfx90a:xnack", "gfx90a:xnack+:xnack-", ";"])
def test_nonsense_is_named(text, monkeypatch):
    with pytest.raises(opkiln.UnknownNameError, match="is not an AMD architecture"):
        builder(text)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", text)
    with pytest.raises(opkiln.SettingError, match="PYTORCH_ROCM_ARCH="):
        builder(None)


@pytest.mark.parametrize(
    ("target", "device", "serves"),
    [
        ("gfx90a", "gfx90a:sramecc+:xnack-", True),
        ("gfx90a:xnack-,gfx1100", "gfx90a:sramecc+:xnack-", True),
        ("gfx90a:xnack+", "gfx90a:sramecc+:xnack-", False),
        ("gfx90a,gfx1100", "gfx942", False),
        ("gfx11-generic", "gfx1151", True),
        ("gfx9-generic", "gfx90a", False),
    ],
)
def test_a_library_serves_its_own_chips_in_the_modes_that_it_allows(target, device, serves, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(gcnArchName=device))
    assert ROCmOpBuilder.serves(target, ROCmOpBuilder.device_target(0)) == serves


def test_the_wave_size_follows_the_targets():
    sizes = {"gfx90a:xnack-,gfx942": 64, "gfx1030,gfx1100": 32, "gfx90a,gfx1100": None}
    for target, size in sizes.items():
        assert dict(builder(target).family().macros).get("OKL_WARP") == size
        emulated = builder(target, emulate=True)
        assert dict(emulated.family().macros)["OKL_WARP"] == (size or 64)
        assert f"-DOKL_EMULATED_WARP={size or 64}" in emulated.emulator().flags


def test_devices_and_their_target_come_from_the_topology(machine):
    add_gpu(machine, 0, 0)  # the CPU
    add_gpu(machine, 1, 90010)
    add_gpu(machine, 2, 90010)
    add_gpu(machine, 3, 110000, granted=False)
    assert (ROCmOpBuilder.device_count(), ROCmOpBuilder.configured_target()) == (0, None)
    assert "has 2 rocm GPUs, but no rocm build of torch" in str(ROCmOpBuilder.versions())
    machine.torch_is_for(hip="6.4.1")
    assert (ROCmOpBuilder.device_count(), ROCmOpBuilder.configured_target()) == (2, "gfx90a")
    with machine.patch.context() as patch:
        patch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.0.8")
        assert ROCmOpBuilder.configured_target() is None
    add_gpu(machine, 3, 110000)
    assert (ROCmOpBuilder.device_count(), ROCmOpBuilder.configured_target()) == (3, None)
    for variable in ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        for visible, count in (("0,2", 2), ("-1", 0)):
            with machine.patch.context() as patch:
                patch.setenv(variable, visible)
                assert ROCmOpBuilder.device_count() == count


def test_hipcc_matches_torchs_runtime(machine):
    found = {release: str(hipcc(machine, f"opt/rocm-{release}", release)) for release in ("6.2", "6.4", "7.0")}
    for built, release in ((None, "7.0"), ("6.2.41133", "6.2"), ("6.3.1", "6.2"), ("6.4.0", "6.4")):
        machine.torch_is_for(hip=built)
        assert builder()._backend.toolchain().toolchain.compiler[0] == found[release]
    assert "the release that torch was built with" in builder()._backend.environment()["chosen because"]
    machine.torch_is_for(hip="5.7.1")
    assert "is for HIP 7.0, but torch runs on HIP 5.7" in builder().reason


def test_an_explicit_rocm_is_obeyed_or_is_an_error(machine):
    hipcc(machine, "opt/rocm", "7.0")
    mine = hipcc(machine, "mine", "6.4")
    machine.set(ROCM_PATH=mine.parents[1])
    assert builder()._backend.toolchain().toolchain.compiler[0] == str(mine)
    machine.torch_is_for(hip="7.0.1")
    with pytest.raises(opkiln.SettingError, match=r"ROCM_PATH=.* but torch runs on HIP 7\.0"):
        builder().build()
    machine.set(ROCM_PATH=machine.bin)
    with pytest.raises(opkiln.SettingError, match=r"ROCM_PATH=.* has no bin/hipcc"):
        builder().build()


def test_every_command_is_for_amd_and_names_its_targets(machine):
    hipcc(machine, "opt/rocm", "6.4")
    machine.set(HIP_PLATFORM="nvidia")
    builder("gfx1100 gfx90a:xnack-").build()
    assert all("--offload-arch" in call and call.endswith("HIP_PLATFORM=amd") for call in machine.calls(""))
    [command] = machine.calls("-c kernels0.hip")
    assert {"--offload-arch=gfx90a:xnack-", "--offload-arch=gfx1100", "-ffp-contract=off"} <= set(command.split())
    assert f"-rpath,{machine.root}/opt/rocm/lib" in machine.calls("kernels0.hip.o")[-1]


def test_a_hipcc_that_is_replaced_behind_its_wrapper_rebuilds(machine):
    real = hipcc(machine, "elsewhere", "6.2")
    machine.script("bin/hipcc", f'exec "{real}" "$@"')
    library = builder().build()
    real.write_text(real.read_text() + "# patched\n")
    assert builder().build() != library
    hipcc(machine, "elsewhere", "6.4")
    assert builder()._backend.toolchain().toolchain.name.startswith("hipcc 6.4")


def test_torch_is_imported_before_a_library_can_load_another_runtime(tmp_path):
    code = """
        import opkiln
        builder = opkiln.get_builder("swiglu", "rocm", "gfx90a")
        print(builder.versions()["torch's runtime"])
        builder.load()
    """
    done = run_python(code, env=fake_torch_package(tmp_path, hip="6.4.1"), check=False)
    assert done.stdout == "6.4.1\n"
    assert "cannot be imported: torch was imported" in done.stderr
