"""Wheels that hold hand-written libraries: their tags, and sources that were left out."""

import sys
import sysconfig
import zipfile

import pytest
from packaging.tags import sys_tags

from opkiln import build_meta

BUILDER = """
import opkiln

class Builder(opkiln.SourceBuilder):
    def sources(self): return ["a.c"]
    def include_paths(self): return {include_paths}
"""
# It packs the files in `packaged`, and nothing else.
BACKEND = """
import pathlib, zipfile

def build_wheel(out, _):
    with zipfile.ZipFile(f"{out}/own-1-py3-none-any.whl", "w") as wheel:
        for name in pathlib.Path("packaged").read_text().split():
            wheel.write(name)
        wheel.writestr("own-1.dist-info/WHEEL", "Root-Is-Purelib: true\\nTag: py3-none-any\\n")
    return "own-1-py3-none-any.whl"
"""
PLAIN = '#include "a.h"\nint a(void) { return 1; }'


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    table = '[tool.opkiln]\nops = ["own:Builder"]\ntargets.cpu = ["baseline"]\nbuild-backend = "packing"'

    def build(source, packaged="own.py a.c a.h", builder=BUILDER):
        builder = builder.format(include_paths=[sysconfig.get_path("include")])
        files = {"pyproject.toml": table, "packing.py": BACKEND, "own.py": builder, "a.c": source, "a.h": ""}
        for name, text in (files | {"packaged": packaged}).items():
            (tmp_path / name).write_text(text)
        return build_meta.build_wheel("out")

    yield build
    for name in ("own", "packing"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "source",
    [
        "void *PyLong_FromLong(long);\nvoid *PyInit_a(void) { return PyLong_FromLong(1); }",
        pytest.param("#include <c10/macros/Export.h>\nint a() { return 1; }", marks=pytest.mark.extensions),
    ],
    ids=["Python", "torch"],
)
def test_a_library_for_one_python_gives_the_wheel_its_tag(build, source):
    name, best = build(source), next(iter(sys_tags()))
    python, abi, platform = name.removesuffix(".whl").split("-")[2:]
    assert (python, abi) == (best.interpreter, best.abi)
    with zipfile.ZipFile(f"out/{name}") as wheel:
        lines = wheel.read("own-1.dist-info/WHEEL").decode().splitlines()
    assert lines == ["Root-Is-Purelib: false", f"Tag: {python}-{abi}-{platform}"]


def test_a_plain_library_serves_every_python(build):
    assert "-py3-none-manylinux" in build(PLAIN)


@pytest.mark.parametrize(("packaged", "missing"), [("own.py a.h", "a.c"), ("own.py a.c", "a.h")])
def test_a_file_that_is_not_packaged_is_not_answered_with_an_empty_wheel(build, packaged, missing):
    with pytest.raises(SystemExit, match=f"(?s){missing}.*No such file.*package data") as raised:
        build(PLAIN, packaged)
    assert "OPKILN_BUILD_OPS" not in str(raised.value)


def test_only_a_missing_compiler_is(build, monkeypatch):
    monkeypatch.setenv("CC", "/nonexistent")
    with pytest.raises(SystemExit, match="With OPKILN_BUILD_OPS=0"):
        build("int never_built;")


def test_a_source_that_is_read_from_the_checkout_is_named(build, capsys):
    build(PLAIN, "own.py", 'import opkiln\nBuilder = opkiln.SourceBuilder("a", "a.c")')
    assert "a.c from the checkout, and will not load without it" in capsys.readouterr().err
