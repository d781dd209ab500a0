"""Architecture lists, and which library runs on which GPU."""

import pytest
from opkiln.builders import CUDAOpBuilder

import opkiln


def target_of(text=None):
    return opkiln.get_builder("swiglu", "cuda", text).target


SPELLINGS = {
    "sm_80,sm_86": ["8.0 8.6", "8.6;8.0;", " 8.0,, 8.6 8.0", "80;86", "SM_86 sm80", "'8.0;8.6'", "80-real;86-real"],
    "sm_80,sm_90": ["8.0,9.0"],
    "sm_90": ["sm_90", "9.0"],
    "sm_90a,compute_90a": ["9.0a+PTX", "sm_90a+ptx"],
    "sm_120": ["12.0", "120"],
    "sm_75,sm_100f,sm_120": ["12.0 10.0f 7.5"],
    "compute_90": ["compute_90", "90-virtual"],
    "sm_80,sm_86,compute_86": ["Ampere", "ampere+PTX", "8.0 8.6+PTX"],
    "sm_87,sm_90,compute_90": ["Hopper;Ampere+Tegra"],
    "sm_130": ["13.0"],
}


@pytest.mark.parametrize(("normal", "text"), [(normal, text) for normal in SPELLINGS for text in SPELLINGS[normal]])
def test_every_spelling_has_one_normal_form(normal, text, monkeypatch):
    assert target_of(text) == target_of(normal) == normal
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    assert target_of() == normal


@pytest.mark.parametrize("word", ["banana", "8", "8.5", "8.0a", "9.0f", "8.0+", "8.0.1", "gfx90a", "+PTX", "0.0"])
def test_nonsense_is_named_even_beside_a_good_target(word, monkeypatch):
    with pytest.raises(opkiln.UnknownNameError, match="is not a CUDA architecture") as raised:
        target_of(f"8.0 {word}")
    assert repr(word) in str(raised.value)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"8.0 {word}")
    with pytest.raises(opkiln.SettingError, match="TORCH_CUDA_ARCH_LIST="):
        target_of()


@pytest.mark.parametrize("text", ["", " ; "])
def test_an_empty_target_is_an_error(text):
    with pytest.raises(opkiln.OpkilnError, match=r"names no CUDA architecture|Name one"):
        target_of(text)


@pytest.mark.parametrize("text", ["", " ", "native"])
def test_an_empty_variable_leaves_the_target_to_the_device(text, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    assert CUDAOpBuilder.configured_target() is None


def test_a_chip_that_is_too_old_is_never_dropped_in_silence(monkeypatch):
    with pytest.raises(opkiln.UnknownNameError, match="sm_75 or later, which rules out sm_70"):
        target_of("7.0 8.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1 7.0 8.0")
    with pytest.warns(UserWarning, match="rules out sm_61,sm_70. opkiln builds for sm_80"):
        assert target_of() == "sm_80"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Volta")
    with pytest.warns(UserWarning, match="rules out sm_70,compute_70. opkiln builds for the device"):
        assert CUDAOpBuilder.configured_target() is None


@pytest.mark.parametrize(
    ("target", "served"),
    [
        ("sm_80", [80, 86, 89]),
        ("sm_86", [86, 89]),
        ("sm_87", [87]),
        ("sm_75,sm_90", [75, 90]),
        ("compute_86", [86, 87, 89, 90, 100, 103, 120, 121]),
        ("sm_90a,compute_90a", [90]),
        ("sm_100a", [100]),
        ("sm_100f,compute_100f", [100, 103]),
        ("sm_120", [120, 121]),
    ],
)
def test_a_library_serves_the_gpus_that_its_binaries_or_ptx_run_on(target, served):
    devices = [75, 80, 86, 87, 89, 90, 100, 103, 120, 121]
    assert [device for device in devices if CUDAOpBuilder.serves(target, f"sm_{device}")] == served


@pytest.mark.parametrize(("can_build", "target"), [(True, "sm_90"), (False, "sm_86,compute_86")])
def test_a_build_for_the_device_comes_before_the_lists_ptx(monkeypatch, can_build, target):
    import torch

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(CUDAOpBuilder, "is_compatible", lambda self: can_build)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6+PTX")
    assert opkiln.get_builder("swiglu", "cuda")._for_device("cuda:0").target == target


def test_a_call_takes_the_configured_list_only_if_it_serves_the_device(monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 6), (9, 0)].__getitem__)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 8.0")
    builder = opkiln.get_builder("swiglu", "cuda")
    assert [builder._for_device(device).target for device in ("cuda:0", "cuda:1")] == ["sm_75,sm_80", "sm_90"]
    with pytest.raises(opkiln.ArgumentError, match="cuda:1, which is sm_90, but the op was loaded for sm_80"):
        opkiln.get_builder("swiglu", "cuda", "8.0")._for_device("cuda:1")
