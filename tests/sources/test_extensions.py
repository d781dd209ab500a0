"""Real torch extensions. They share the run's cache, and so one precompiled header."""

import ctypes
import inspect
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.utils.cpp_extension

import opkiln
from opkiln import cpp_extension

SOURCE = """
torch::Tensor shifted(torch::Tensor x) {
    TORCH_CHECK(x.dim() == 1, "one axis, please");
    return x + SHIFT;
}
const char *greeting() { return GREETING; }
"""


@pytest.mark.parametrize("name", cpp_extension.__all__)
def test_the_arguments_are_torchs(name):
    def described(module):
        return [(each.name, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]

    assert described(cpp_extension) == described(torch.utils.cpp_extension)


def test_contradictory_arguments_are_refused():
    with pytest.raises(opkiln.ArgumentError, match="is_python_module=False"):
        cpp_extension.load("a", "a.cpp", is_standalone=True)
    with pytest.raises(opkiln.ArgumentError, match="both CUDA and SYCL"):
        cpp_extension.load("a", ["a.cu", "b.sycl"])


def test_only_a_modules_name_must_be_an_identifier():
    options = {"is_python_module": False, "no_implicit_headers": True}
    source = 'extern "C" int answer() { return 42; }'
    assert ctypes.CDLL(cpp_extension.load_inline("my-op.v2", source, **options)).answer() == 42
    with pytest.raises(opkiln.ArgumentError, match="one word with no slash"):
        cpp_extension.load_inline("../op", source, **options)
    with pytest.raises(opkiln.ArgumentError, match="must be a C identifier"):
        cpp_extension.load_inline("my-op", source)


@pytest.mark.extensions
@pytest.mark.xdist_group("torch")
def test_an_inline_module_is_built_changed_and_found_again(tmp_path, capfd, monkeypatch):
    def load(shift):
        functions = {"shifted": 'Adds "SHIFT".', "greeting": ""}
        flags = [f'-DSHIFT={shift} -DGREETING=\\"hello\\"']
        return cpp_extension.load_inline("shifts", SOURCE, functions=functions, extra_cflags=flags, **places)

    places = {"build_directory": tmp_path}
    first = load(1)
    assert (first.shifted(torch.zeros(2)).tolist(), first.greeting()) == ([1, 1], "hello")
    assert 'Adds "SHIFT".' in first.shifted.__doc__
    with pytest.raises(RuntimeError, match="one axis, please"):
        first.shifted(torch.zeros(2, 2))
    [command] = json.loads((tmp_path / "compile_commands.json").read_text())
    assert "shifted" in Path(command["file"]).read_text()
    capfd.readouterr()

    second = load(2)
    assert (first.shifted(torch.zeros(1)).item(), second.shifted(torch.zeros(1)).item()) == (1, 2)
    assert "compiling 1 of its 1 files\n" in capfd.readouterr().err
    monkeypatch.setattr(subprocess, "Popen", None)
    assert load(1) is first


@pytest.mark.extensions
@pytest.mark.xdist_group("torch")
def test_operators_from_files(tmp_path):
    (tmp_path / "inc").mkdir()
    (tmp_path / "inc/factor.h").write_text("#pragma once\nint factor();\n")
    (tmp_path / "factor.cpp").write_text("int factor() { return 3; }\n")
    (tmp_path / "ops.cpp").write_text(
        "#include <torch/extension.h>\n#include <factor.h>\n"
        "at::Tensor scaled(const at::Tensor &x) { return x * factor(); }\n"
        'TORCH_LIBRARY(opkiln_test_files, m) { m.def("scaled", &scaled); }\n'
    )

    def load():
        sources = [tmp_path / "ops.cpp", str(tmp_path / "factor.cpp")]
        return cpp_extension.load("files", sources, extra_include_paths=[tmp_path / "inc"], is_python_module=False)

    path = load()
    assert isinstance(path, str)
    assert path in torch.ops.loaded_libraries
    assert torch.ops.opkiln_test_files.scaled(torch.ones(1)).item() == 3
    assert load() == path
    torch.ops.load_library(path)  # a second copy would end the process
    (tmp_path / "factor.cpp").write_text("int factor() { return 4; }\n")
    with pytest.raises(opkiln.BuildError, match=r"torch\.ops\.opkiln_test_files.*Start a new process"):
        load()


@pytest.mark.extensions
def test_a_standalone_program(tree):
    tree.write(
        "main.cpp",
        """
        #define TORCH_ASSERT_ONLY_METHOD_OPERATORS
        #include <c10/core/DeviceType.h>
        #include <cstdio>
        int main() { std::puts(c10::DeviceTypeName(c10::kCPU).c_str()); }
        """,
    )
    program = cpp_extension.load("main", "main.cpp", is_python_module=False, is_standalone=True)
    assert subprocess.run([program], capture_output=True, text=True, env={}).stdout == "CPU\n"
    assert os.access(program, os.X_OK)
