"""Any name stays a name on its way through ninja and the shell, and any stored or printed text is survived."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import opkiln
from opkiln._build import cache, compilers, ninja, obtain, trials, wrappers
from opkiln._build.plan import BuildPlan, Step

pytestmark = pytest.mark.usefixtures("own_cache")

PIECES = [*"a '\"`$:|;&#*\\=\t算\udcff", "$(touch x)", "${out}", "||", "$ ", "if"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=5,
)
DEEP = b"[" * 100_000


def damaged(data):
    splices = st.tuples(st.integers(0, len(data)), st.integers(0, 9), st.binary(max_size=3))
    spliced = splices.map(lambda each: data[: each[0]] + each[2] + data[each[0] + each[1] :])
    return spliced | JSON.map(lambda value: json.dumps(value).encode()) | st.binary() | st.just(DEEP)


@settings(max_examples=25)
@given(name=NAMES, word=NAMES)
@example(name="a=a", word="")
@example(name="eval", word="")
def test_names_and_words_reach_the_command_as_they_are(tmp_path, name, word):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    (tools := folder / "tools").mkdir()
    (tools / name).symlink_to(shutil.which("sh"))
    source, middle, output = (f"{name}{suffix}" for suffix in (".c", ".o", ".so"))
    steps = [
        Step(middle, (source,), ("cp", source, middle)),
        Step(output, (middle,), (name, "-c", '{ cat "$0"; printf %s "$1"; } > "$2"', middle, word, output)),
    ]
    succeeded, said = ninja.run(BuildPlan({source: "text"}, steps, {}, tools), folder)
    assert succeeded, said
    assert (folder / output).read_bytes() == os.fsencode(f"text{word}")
    assert {each.name for each in folder.iterdir()} == {"tools", "build.ninja", source, output}


@pytest.mark.parametrize(
    "name", ["../out", "a/../../out", "{}/out", "", ".", "a\nbuild b: run", "a\r", "a\0", "-o.c", "@a", "build.ninja"]
)
def test_a_name_that_cannot_stay_one_is_refused_before_anything_is_written(tmp_path, name):
    (folder := tmp_path / "build").mkdir()
    name = name.format(tmp_path)
    as_source = BuildPlan({name: "text"}, [Step("out", (name,), ("cp", name, "out"))], {}, tmp_path)
    for plan in (as_source, BuildPlan({}, [Step(name, (), ("touch", name))], {}, tmp_path)):
        with pytest.raises(opkiln.BuildError, match=r"Rename|line break"):
            ninja.run(plan, folder)
    assert list(tmp_path.rglob("*")) == [folder]


def test_a_manifest_is_read_rightly_or_not_at_all(tiny):
    entry = obtain.obtain(recipe := tiny())
    file = entry.folder / cache.MANIFEST
    shutil.copy(entry.library, entry.folder.parent / "outside.so")

    @given(damaged(file.read_bytes()))
    def with_damage(data):
        file.write_bytes(data)
        assert cache.find(recipe, None) in (None, entry)
        assert "\n" not in (cache.passed_over(recipe) or "")

    @given(st.sampled_from(sorted(entry.manifest)), JSON)
    @example("library", "../outside.so")
    @example("library", "\0")
    def with_a_right_checksum(field, value):
        manifest = {**entry.manifest, field: value}
        file.write_text(json.dumps({**manifest, "checksum": cache.checksum(manifest)}))
        if found := cache.find(recipe, None):
            assert found.library == entry.library
            assert all(isinstance(found.manifest[name], type(own)) for name, own in entry.manifest.items())

    with_damage()
    with_a_right_checksum()


def test_a_stored_trial_is_read_rightly_or_made_again(own_cache):
    answer = {"family": "gcc", "version": "12.2.0", "identity": "0123456789abcdef" * 4}
    trials.remembered("0" * 32, lambda _: answer)
    [file] = own_cache.glob("compilers/*")

    @settings(max_examples=60)
    @given(damaged(file.read_bytes()))
    @example(b'{"answer": 5}')
    def check(data):
        file.write_bytes(data)
        assert trials.remembered("0" * 32, lambda _: answer) == answer

    check()


PRINTED = ["\n", " ", "#define __GNUC__ ", "#define __clang__", "#define __clang_major__ ", "#define __x86_64__ 1\n"]
PRINTED += [
    "12",
    "²",
    "9" * 5000,
    "FAILED: ",
    "error: ",
    "[1/2] ",
    "COLLECT_GCC=",
    "InstalledDir: /",
    "exec ",
    "/",
    "'",
]


@given(st.lists(st.sampled_from(PRINTED) | st.text(max_size=4), max_size=12).map("".join))
@example("#define __x86_64__ 1\n#define __GNUC__ " + "9" * 5000)
@example("COLLECT_GCC=/\0\nexec /" + "9" * 5000)
def test_whatever_a_compiler_prints_or_a_wrapper_holds_is_survived(tmp_path, text):
    diagnostic = ninja.first_diagnostic(text)
    assert 0 < len(diagnostic) <= 400 and "\n" not in diagnostic
    with contextlib.suppress(trials.Unusable):
        family, version = compilers._identify(text, "x86_64")
        assert family in ("gcc", "clang") and int(version.partition(".")[0]) >= 9
    (script := tmp_path / "wrapper").write_bytes(b"#!/bin/sh\n" + text.encode())
    assert all(os.access(each, os.X_OK) for each in wrappers.located(wrappers.behind([script], text), tmp_path))
