"""Which backend is taken, and what each says of itself."""

import sys
import types

import numpy as np
import pytest

import opkiln
from opkiln import _registry, builders
from support import run_python

BACKENDS = {
    "cpu": ("gloo", None),
    "cuda": ("nccl", "CUDA_VISIBLE_DEVICES"),
    "rocm": ("nccl", "HIP_VISIBLE_DEVICES"),
    "xpu": ("xccl", "ZE_AFFINITY_MASK"),
    "npu": ("hccl", "ASCEND_RT_VISIBLE_DEVICES"),
    "sdaa": ("tccl", "SDAA_VISIBLE_DEVICES"),
    "mlu": ("cncl", "MLU_VISIBLE_DEVICES"),
}


@pytest.fixture
def with_devices(monkeypatch):
    def install(**counts):
        for name in BACKENDS.keys() - {"cpu"}:
            count = counts.get(name, 0)
            backend = _registry.load(_registry.BACKENDS, name)
            monkeypatch.setattr(backend, "devices_present", classmethod(lambda _, count=count: count))
        _registry._detected.cache_clear()

    yield install
    _registry._detected.cache_clear()


def test_each_backend_states_its_collectives_and_variable():
    classes = [getattr(builders, name) for name in builders.__all__]
    assert {each.backend: (each.collective_library, each.visible_devices_variable) for each in classes} == BACKENDS


@pytest.mark.parametrize("name", sorted(BACKENDS.keys() - {"cpu"}))
def test_detection_follows_the_visible_devices(name, with_devices, monkeypatch):
    with_devices(**{name: 4})
    builder = opkiln.get_builder("swiglu")
    assert (builder.backend, builder.device_count()) == (name, 4)
    monkeypatch.setenv(BACKENDS[name][1], "2,3")
    assert builder.device_count() == 2
    monkeypatch.setenv(BACKENDS[name][1], "-1")
    with_devices(**{name: 4})
    assert opkiln.get_builder("swiglu").backend == "cpu"


def test_a_setting_comes_before_detection(with_devices, monkeypatch):
    with_devices(mlu=1)
    monkeypatch.setenv("DS_ACCELERATOR", "Ascend")
    assert opkiln.get_builder("swiglu").backend == "npu"
    monkeypatch.setenv("OPKILN_BACKEND", "sdaa")
    assert opkiln.get_builder("swiglu").backend == "sdaa"
    monkeypatch.setenv("OPKILN_BACKEND", "tpu")
    with pytest.raises(opkiln.SettingError, match="The choices are: ascend, cpu, cuda, mlu, npu, rocm, sdaa, xpu"):
        opkiln.get_builder("swiglu")


def test_host_tensors_take_the_cpu_builder_whatever_the_default(with_devices):
    with_devices(npu=8)
    assert "a fused cpu kernel" in _registry.catalogue_op("softmax").explain(np.ones(3, np.float32))


def test_a_warm_import_loads_no_other_backend():
    opkiln.get_builder("softmax", "cpu").build()
    run_python("import sys; from opkiln.ops import softmax; assert 'opkiln.backend' not in sys.modules")


def test_cuda_tensors_of_a_rocm_torch_take_the_rocm_builder(monkeypatch):
    for hip, backend in [(None, "cuda"), ("6.2", "rocm")]:
        monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(version=types.SimpleNamespace(hip=hip)))
        assert _registry.backend_for_device("cuda:1") == backend


@pytest.mark.parametrize("name", sorted(BACKENDS.keys() - {"cpu"}))
def test_an_import_that_would_need_the_device_for_its_target_builds_nothing(name, tmp_path):
    code = """
        import sys
        from opkiln.ops import rms_norm
        from opkiln._backend.base import libraries_of
        assert "torch" not in sys.modules and not libraries_of(rms_norm._definition)
    """
    run_python(code, env={"OPKILN_BACKEND": name, "OPKILN_CACHE_DIR": tmp_path, "PATH": ""})
    assert not list(tmp_path.glob("entries/*"))
