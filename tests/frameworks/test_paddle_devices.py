"""Paddle's devices: npu through the real Paddle and a stand-in plug-in, and the others through mocks."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest

import opkiln
from npu.stand_in import toolkit
from opkiln import ops
from opkiln._adapters import paddle as adapter_module
from opkiln._backend.opened import opened
from opkiln._registry import BACKENDS, backend_for_device, load

NPU = Path(__file__).parent / "paddle_npu"
ADAPTER = adapter_module.PaddleAdapter()


def test_kernels_run_on_a_custom_npu(tmp_path):
    cann, plugins = tmp_path / "cann", tmp_path / "plugins"
    toolkit._build(cann, ["aclrtSynchronizeStream"])
    plugins.mkdir()
    flags = ["-shared", "-fPIC", f"-I{paddle.sysconfig.get_include()}", f"-L{cann}/lib64", "-lascendcl"]
    subprocess.run(["g++", "-std=c++17", NPU / "plugin.cpp", *flags, "-o", plugins / "libnpu.so"], check=True)
    environment = os.environ | {"CUSTOM_DEVICE_ROOT": str(plugins), "LD_LIBRARY_PATH": f"{cann}/lib64"}
    environment |= {"STAND_IN_CANN": str(cann), "SHARED_KERNELS": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "pytest", "-q", NPU / "on_device.py", "--basetemp", tmp_path / "inner"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "6 passed" in done.stdout, done.stdout + done.stderr


@pytest.fixture
def device(monkeypatch):
    """Gives opkiln's name for the second device of a kind that Paddle names."""
    monkeypatch.setattr(adapter_module, "_places", dict(adapter_module._places))
    for name in ("CUDAPlace", "XPUPlace", "CustomPlace"):
        monkeypatch.setattr(paddle, name, lambda *words: words)
    gpu = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(paddle.device, "get_device_properties", {(1,): gpu}.__getitem__)
    wrapper = (ctypes.c_uint64 * 3)(0x5DAA, 1, 2)
    streams = {(1,): {"cuda_stream": 0xC0DA}, ("sdaa", 1): {"raw_stream": ctypes.addressof(wrapper), "kept": wrapper}}
    monkeypatch.setattr(
        paddle.device, "current_stream", lambda place: SimpleNamespace(stream_base=SimpleNamespace(**streams[place]))
    )

    def named(kind):
        answers = {f"is_{each}_place": each == kind for each in ("cpu", "cuda_pinned", "xpu_pinned", "gpu", "xpu")}
        answers |= {"custom_device_type": kind, "gpu_device_id": 1, "xpu_device_id": 1, "custom_device_id": 1}
        return adapter_module._device_of(SimpleNamespace(**{n: lambda a=a: a for n, a in answers.items()}))

    return named


def seen(name):
    found = opened(load(BACKENDS, backend_for_device(name)), name, ADAPTER)
    return name, found.target(), found.cores(), found.stream()


def test_gpus_and_sdaa_map_to_their_backends(device, monkeypatch):
    assert seen(device("gpu")) == ("cuda:1", "sm_90", 132, 0xC0DA)
    assert seen(device("sdaa")) == ("sdaa:1", "t1", 32, 0x5DAA)
    monkeypatch.setattr(paddle, "is_compiled_with_rocm", lambda: True)
    with pytest.raises(opkiln.OpNotImplementedError, match="Set PYTORCH_ROCM_ARCH"):
        seen(device("gpu"))
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a")
    assert seen(device("gpu")) == ("rocm:1", "gfx90a", 132, 0xC0DA)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("xpu", "kunlunxin"), ("gcu", "gcu"), ("mlu", "no stream .* for mlu:1"), ("npu", "Set OPKILN_NPU_TARGET")],
)
def test_other_devices_fall_back_and_say_so_once(device, kind, reason, monkeypatch, allow_fallback):
    name = device(kind)
    adapter_module._places[name] = paddle.CPUPlace()
    monkeypatch.setattr(adapter_module, "_device_of", lambda place: name)
    monkeypatch.setattr(adapter_module, "_ON_CPU", None)
    softmax = opkiln.op(ops.softmax.__wrapped__)
    with pytest.warns(opkiln.FallbackWarning, match=reason) as said:
        for width in (2, 4):
            assert softmax(paddle.ones([width])).tolist() == [1 / width] * width
    assert len(said) == 1
