"""The rules of the shared header, with a small stand-in for torch's. test_extensions.py has the real ones."""

import os
import shutil

import pytest

import opkiln
from opkiln import cpp_extension
from opkiln._sources import parts, torch_build

API = "../torch/include/torch/csrc/api/include/torch"
OPENING = "#include <torch/extension.h>\n"


@pytest.fixture(params=["g++", pytest.param("clang++", marks=pytest.mark.extensions)])
def torch_tree(request, tree, monkeypatch):
    tree.write("../torch/include/torch/extension.h", "#pragma once\n#include <torch/all.h>\n")
    tree.write(f"{API}/all.h", "".join(f"#include <torch/{name}.h>\n" for name in ("types", "nn", "optim", "data")))
    tree.write(f"{API}/types.h", "#pragma once\n#ifndef WIDTH\n#define WIDTH 1\n#endif\nconst int width = WIDTH;\n")
    tree.write(f"{API}/nn.h", "#pragma once\n#include <torch/nn/linear.h>\n")
    tree.write(f"{API}/nn/linear.h", "#include <limits.h>\nnamespace torch::nn { const int linear = 50; }\n")
    for name in ("optim", "data"):
        tree.write(f"{API}/{name}.h", "")
    real = torch_build.installed()
    (tree.folder / "../torch/lib").symlink_to(real.folder / "lib")
    small = real._replace(folder=(tree.folder / "../torch").resolve())
    monkeypatch.setattr(torch_build, "installed", lambda: small)
    monkeypatch.setenv("CXX", str(tree.logging(request.param)))
    monkeypatch.setenv("MAX_JOBS", "1")
    return tree


def value(tree, expression, opening=OPENING, **options):
    tree.write("a.cpp", f'{opening}extern "C" int value() {{ return {expression}; }}\n')
    return opkiln.load_sources("a", "a.cpp", **options).value()


def precompiles(tree):
    """How many headers were precompiled, and how many files started from one."""
    calls = tree.calls()
    return sum("c++-header" in line for line in calls), sum("-include precompiled" in line for line in calls)


def test_one_header_serves_all_that_could_not_change_it(torch_tree):
    assert (value(torch_tree, "width + CHAR_BIT"), precompiles(torch_tree)) == (9, (1, 1))
    torch_tree.write("inc/mine.h", f"/* mine */\n#ifndef MINE_H\n#define MINE_H\n#define OWN 2\n{OPENING}#endif\n")
    options = {"include_dirs": ["inc"], "cflags": ["-DMORE=4 -Wall -Winvalid-pch -Werror"]}
    assert value(torch_tree, "width + OWN + MORE", "#include <stddef.h>\n#include <mine.h>\n", **options) == 7
    assert precompiles(torch_tree) == (0, 1)


def test_what_could_change_the_header_is_heeded(torch_tree):
    assert (value(torch_tree, "width"), precompiles(torch_tree)) == (1, (1, 1))
    assert (value(torch_tree, "width", cflags=["-DWIDTH=2"]), precompiles(torch_tree)) == (2, (1, 1))
    assert (value(torch_tree, "width", f"#define WIDTH 3\n{OPENING}"), precompiles(torch_tree)) == (3, (0, 0))
    torch_tree.write("inc/torch/types.h", "const int width = 4;")
    assert (value(torch_tree, "width", include_dirs=["inc"]), precompiles(torch_tree)) == (4, (0, 0))
    torch_tree.write(f"{API}/types.h", "#pragma once\nconst int width = 5;")
    assert (value(torch_tree, "width"), precompiles(torch_tree)) == (5, (1, 1))


def test_the_training_api_is_there_for_whoever_names_it_or_turns_out_to_need_it(torch_tree, capfd):
    assert (value(torch_tree, "torch::nn::linear"), precompiles(torch_tree)) == (50, (1, 1))
    assert "building again" not in capfd.readouterr().err
    assert value(torch_tree, "torch::PART::linear + 1", cflags=["-DPART=nn"]) == 51
    assert "only the usual torch headers; building again" in capfd.readouterr().err


def test_with_a_core_to_spare_the_first_file_does_not_wait_for_the_header(torch_tree, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    monkeypatch.setattr("opkiln._machine.usable_cores", lambda: 2)
    assert (value(torch_tree, "width"), precompiles(torch_tree)) == (1, (1, 0))
    assert (value(torch_tree, "width + 1"), precompiles(torch_tree)) == (2, (0, 1))


@pytest.mark.parametrize("is_size_kept", [False, True])
def test_a_damaged_header_is_made_again(torch_tree, monkeypatch, is_size_kept):
    monkeypatch.setattr(parts, "_LARGE", 100_000)  # as torch's is, it is then too large to digest
    value(torch_tree, "width")
    header = max(torch_tree.sandbox.cache.glob("parts/*/*/part"), key=lambda file: file.stat().st_size)
    whole = header.read_bytes()
    header.write_bytes(whole[:1000].ljust(len(whole) * is_size_kept, b"\0"))
    torch_tree.calls()
    assert (value(torch_tree, "width + 1"), precompiles(torch_tree)) == (2, (1, 1))


@pytest.mark.extensions
@pytest.mark.parametrize("torch_tree", ["clang++"], indirect=True)
def test_damage_that_only_the_compiler_notices(torch_tree, monkeypatch, capfd):
    monkeypatch.setattr(parts, "_signature", lambda file: [])
    value(torch_tree, "width")
    header = max(torch_tree.sandbox.cache.glob("parts/*/*/part"), key=lambda file: file.stat().st_size)
    os.truncate(header, 1000)
    assert value(torch_tree, "width + 1") == 2
    assert "header is damaged; building again" in capfd.readouterr().err


def test_a_header_that_is_removed_under_each_compile(torch_tree, monkeypatch, capfd):
    removing = 'case "$*" in *"-include precompiled"*) rm -rf "$OPKILN_CACHE_DIR/parts";; esac'
    monkeypatch.setenv("CXX", str(torch_tree.script("../removing", f'{removing}\nexec {os.environ["CXX"]} "$@"')))
    assert [value(torch_tree, "width"), value(torch_tree, "width + 1")] == [1, 2]
    assert "the cache changed while a was being built" in capfd.readouterr().err


def test_another_torch_or_python_shares_nothing(torch_tree, monkeypatch):
    value(torch_tree, "width")
    torch_tree.calls()
    other = torch_build.installed()._replace(description="another")
    monkeypatch.setattr(torch_build, "installed", lambda: other)
    assert (value(torch_tree, "width"), precompiles(torch_tree)) == (1, (1, 1))
    shutil.rmtree(torch_tree.sandbox.cache / "parts")
    assert (value(torch_tree, "width"), torch_tree.calls()) == (1, [])


def test_the_description_names_torch_and_python():
    import sys

    import torch

    description = torch_build.installed().description
    assert torch.__version__ in description
    assert "{}{}".format(*sys.version_info[:2]) in description.rpartition(", ")[2]


def test_only_a_python_module_needs_python_h(torch_tree, monkeypatch):
    monkeypatch.setattr(torch_build, "python_include_dir", lambda: torch_tree.folder / "no-headers")
    assert value(torch_tree, "width") == 1
    with pytest.raises(opkiln.BuildError, match=r"Python\.h is not in .*apt install python3\.\d+-dev"):
        cpp_extension.load_inline("a", "int f() { return 1; }", functions="f")
