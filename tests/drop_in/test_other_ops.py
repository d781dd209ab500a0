"""DeepSpeed's own builders, on sources that are quick to compile. test_zero.py builds one of its real ops."""

import os

import pytest
import torch.utils.cpp_extension

import opkiln

pytestmark = pytest.mark.deepspeed

SOURCE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny"};
PyMODINIT_FUNC PyInit_tiny() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", ANSWER);
    return module;
}
"""


@pytest.fixture
def tiny(builders, tmp_path, monkeypatch):
    monkeypatch.setattr(builders.OpBuilder, "_loaded_ops", {})
    (tmp_path / "tiny.cpp").write_text(SOURCE)

    class Tiny(builders.OpBuilder):
        def absolute_name(self):
            return "tiny"

        def sources(self):
            return [str(tmp_path / "tiny.cpp")]

        def cxx_args(self):
            return ["-DANSWER=42"]

    return Tiny("tiny")


def test_a_source_op_is_built_in_opkilns_cache_with_its_own_flags(tiny):
    torch_load = torch.utils.cpp_extension.load
    module = tiny.load()
    assert module.answer == 42 and module.__file__.startswith(os.environ["OPKILN_CACHE_DIR"])
    assert tiny.load() is module and torch.utils.cpp_extension.load is torch_load


def test_a_failed_build_raises_and_leaves_torch_as_it_was(tiny):
    torch_load, tiny.cxx_args = torch.utils.cpp_extension.load, list
    with pytest.raises(opkiln.BuildError, match="ANSWER"):
        tiny.load()
    assert torch.utils.cpp_extension.load is torch_load


def test_torch_gets_a_cuda_op_that_opkiln_cannot_build(tiny, monkeypatch):
    monkeypatch.setenv("OPKILN_JIT", "0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.setattr(torch.utils.cpp_extension, "load", lambda **arguments: arguments)
    tiny.jit_load_kwargs = lambda: {"with_cuda": True}
    with pytest.warns(UserWarning, match="torch will build tiny"):
        assert tiny.load()["sources"] == tiny.sources()
