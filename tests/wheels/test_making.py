"""`opkiln wheel` and the build backend: what they choose, and how they refuse."""

import email
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from opkiln.builders.cpu import targets

import opkiln
from opkiln import _registry, build_meta
from opkiln import lang as kl
from opkiln._cli import main
from opkiln._wheel import platforms, project, selection
from opkiln._wheel.archive import Archive
from opkiln._wheel.kernels import Kernels
from opkiln._wheel.variants import packed_variants
from processes import Sandbox

MODULE = """
import opkiln
from opkiln import lang as kl

@opkiln.op(standard=[{"x": kl.float32}])
def manifest(x: kl.Tensor, a: float, b: float):
    return kl.stop_gradient(x * (kl.exp(a) + kl.log(a) + a**b + 2**b + 10**b + kl.tanh(a) + kl.erf(a) + kl.sin(a)))
"""
OPS = '[tool.opkiln]\nops = ["a:first", "b:second"]\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "own_ops.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("own_ops", None)


def test_a_users_op_makes_a_wheel_for_the_oldest_glibc(folder, capsys):
    assert main(["wheel", "own_ops:manifest", "--target", "baseline", "--name", "My.Kernels", "--out", "a b/c"]) == 0
    name = f"my_kernels-{opkiln.__version__}-py3-none-manylinux_2_17_{targets.machine()}.whl"
    assert capsys.readouterr().out == f"a b/c/{name}\n"
    [wheel] = (folder / "a b/c").iterdir()
    with zipfile.ZipFile(wheel) as contents:
        assert b'"libraries"' in contents.read("opkiln_prebuilt/my_kernels/manifest.json")
        assert len([path for path in contents.namelist() if path.endswith(".json")]) == 2


def test_an_op_that_fails_to_build_fails_the_command(folder, monkeypatch, capsys):
    sandbox = Sandbox(folder)
    sandbox.before_compiling("echo 'kernels0.c:1: error: planted' >&2; exit 1")
    monkeypatch.setenv("CC", str(sandbox.compiler))
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(sandbox.cache))
    assert main(["wheel", "own_ops:manifest", "--target", "baseline", "--out", "out"]) == 1
    [log] = sandbox.cache.glob("failed/*/build.log")
    said = capsys.readouterr().err
    assert "manifest for cpu" in said and "error: planted" in said and str(log) in said
    assert log.with_name("kernels0.c").exists() and not (folder / "out").exists()
    sandbox.before_compiling("")
    assert main(["wheel", "own_ops:manifest", "--target", "baseline", "--out", "out"]) == 0
    assert not log.exists()  # which would make the report call the op blocked


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rms_nrom", "Did you mean 'rms_norm'"),
        ("swiglu --target avx3", "has no target 'avx3'"),
        ("swiglu --backend cdua", "Did you mean 'cuda'"),
        ("swiglu --backend cuda", "needs a target. Name one, such as sm_80"),
        ("swiglu --backend npu --target Ascend310P3", "swiglu is not implemented for the npu backend"),
        ("--backend npu --target Ascend310P3", "none of the ops has a kernel for npu"),
        ("swiglu --target avx2 --target neon", "both aarch64 and x86_64"),
        ("swiglu --target neon --machine x86_64", "both aarch64 and x86_64"),
        ("swiglu --name a/b", "cannot name a wheel"),
        ("swiglu --name OpKiln", "would replace opkiln itself"),
        ("swiglu --out own_ops.py", "own_ops.py cannot be written"),
    ],
)
def test_bad_arguments_are_explained(folder, capsys, arguments, message):
    assert main(["wheel", "--out", "out", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_each_target_goes_to_the_backend_that_knows_it():
    chosen = selection.shared_out(["cpu", "cuda", "ascend"], ["Ascend910B1", "8.0 9.0", "avx2"])
    assert chosen == {"cpu": ["avx2"], "cuda": ["sm_80,sm_90"], "npu": ["dav-2201"]}


def test_a_master_copy_is_float32_beside_a_16_bit_parameter():
    variants = packed_variants(_registry.catalogue_op("lion_step")._definition)
    with_master = [each.dtypes for each in variants if len(each.dtypes) == 4]
    assert with_master == [(half, half, "float32", "float32") for half in ("float16", "bfloat16")]


def test_refused_and_countless_options_are_left_out(capsys):
    @opkiln.op
    def fussy(x: kl.Tensor, wrong: bool = False):
        return x if not wrong or x > 0 else -x

    @opkiln.op
    def many(x: kl.Tensor, a: bool, b: bool, c: bool, d: bool, e: bool, f: bool):
        return x + 1

    for op in (fussy, many):
        assert packed_variants(op._definition) == list(op._definition.standard_variants)
    assert "many have 64 combinations" in capsys.readouterr().err


def test_the_tag_follows_the_symbols_that_a_library_needs(tmp_path):
    (tmp_path / "a.c").write_text("int getentropy(void *, unsigned long); int f(void) { return getentropy(0, 0); }")
    subprocess.run(["gcc", "-shared", "-fPIC", "a.c", "-o", "a.so"], cwd=tmp_path, check=True)
    assert platforms.of_all([(tmp_path / "a.so").read_bytes()]).tag == f"manylinux_2_25_{targets.machine()}"
    with pytest.raises(opkiln.BuildError, match="not a shared library"):
        platforms.of_all([b"text"])


def test_a_library_that_needs_another_from_outside_is_not_manylinux(tmp_path):
    (tmp_path / "a.c").write_text("int other(void); int f(void) { return other(); }")
    for command in ("-xc /dev/null -o libother.so", "a.c -o a.so -Wl,--no-as-needed -L. -lother -lm -lstdc++"):
        subprocess.run(["gcc", "-shared", "-fPIC", *command.split()], cwd=tmp_path, check=True)
    platform = platforms.of_all([(tmp_path / name).read_bytes() for name in ("libother.so", "a.so")])
    assert (platform.tag, platform.outside) == (f"linux_{targets.machine()}", {"libother.so"})


@pytest.mark.parametrize(
    ("own", "glibc", "tag"),
    [
        ("any", 17, "manylinux_2_17_x86_64"),
        ("linux_x86_64", 17, "linux_x86_64"),
        ("manylinux_2_28_x86_64", 17, "manylinux_2_28_x86_64"),
        ("manylinux_2_17_x86_64.manylinux2014_x86_64", 34, "manylinux_2_34_x86_64"),
        ("manylinux1_x86_64", 17, "manylinux_2_17_x86_64"),
        ("manylinux_2_28_x86_64", None, "linux_x86_64"),
    ],
)
def test_a_tag_is_true_of_the_kernels_and_of_the_wheels_own_code(own, glibc, tag):
    archive = Archive(f"a-1-cp311-abi3-{own}.whl", {"a-1.dist-info/WHEEL": b"Tag: old\r\nTag: older\r\nBuild: 1\r\n"})
    archive.add(Kernels({}, platforms.Platform("x86_64", glibc)))
    assert archive.stem == f"a-1-cp311-abi3-{tag}"
    if tag != own:
        assert email.message_from_bytes(archive.files["a-1.dist-info/WHEEL"]).get_all("Tag") == [f"cp311-abi3-{tag}"]
    with pytest.raises(opkiln.BuildError, match="both aarch64 and x86_64"):
        archive.add(Kernels({}, platforms.Platform("aarch64", glibc)))


def test_a_compiler_that_assumes_a_newer_processor_is_refused(folder, monkeypatch, capsys):
    monkeypatch.setenv("CC", "gcc -mbmi2" if os.uname().machine == "x86_64" else "gcc -D__ARM_FEATURE_SVE")
    for command in ("wheel", "export"):
        assert main([command, "own_ops:manifest", "--backend", "cpu", "--out", "out"]) == 1
        assert "its own flags turn on __" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[project]", "the table is missing"),
        ("tool = 1", "the table is missing"),
        ("[tool.opkiln", "cannot be read as TOML"),
        ("[tool.opkiln]", "ops must list"),
        ('[tool.opkiln]\nops = "a:b"', "ops must list"),
        ("[tool.opkiln]\nops = [1]", "ops must list"),
        (OPS + "target = {}", "Did you mean 'targets'"),
        (OPS + 'targets = ["avx2"]', "targets must give each backend a list"),
        (OPS + 'targets = { cuda = "8.0" }', "targets must give each backend a list"),
        (OPS + "targets = { cdua = [] }", "Did you mean 'cuda'"),
        (OPS + 'build-backend = "opkiln.build_meta"', "must name the one that builds the rest"),
        (OPS + 'build-backend = " opkiln.build_meta"', "must name the one that builds the rest"),
        (OPS + 'build-backend = ".build"', "must name the one that builds the rest"),
        (OPS + 'build-backend = "json"', "has no build_wheel"),
        pytest.param("a = " + "[" * 5000, "cannot be read as TOML", id="nested"),
        (OPS + 'build-backend = "absent.build"', "Add its package to"),
    ],
)
def test_a_bad_table_is_explained(folder, text, message):
    (folder / "pyproject.toml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        build_meta.build_wheel("out")


def test_any_table_is_read_whole_or_refused(tmp_path):
    names = st.sampled_from(["a:b", " rope ", "中:文", "", "\n", "../x"])
    values = st.recursive(names | st.booleans() | st.integers(), lambda inner: st.lists(inner, max_size=2))
    backends = st.sampled_from(["cpu", "npu", "Ascend", "CUDA", "", "g\npu"])
    tables = st.fixed_dictionaries(
        {"ops": st.lists(names, max_size=2) | values},
        optional={"targets": st.dictionaries(backends, st.lists(names, max_size=2) | values, max_size=2) | values},
    )

    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    @given(tables, st.sampled_from(["utf-8", "utf-8-sig", "gbk", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
    @example({"ops": ["中:文"], "targets": {"npu": ["a"], "Ascend": ["b"]}}, "utf-8-sig", "\r\n")
    def check(table, encoding, ending):
        lines = ["[tool.opkiln]", *(f"{key} = {toml(value)}" for key, value in table.items())]
        (tmp_path / "pyproject.toml").write_bytes(ending.join(lines).encode(encoding))
        try:
            read = project.read(tmp_path / "pyproject.toml")
        except opkiln.SettingError as error:
            assert "pyproject.toml" in str(error)
            return
        assert read.ops == [name.strip() for name in table["ops"]] and all(read.ops)
        given_targets = [name.strip() for own in table.get("targets", {}).values() for name in own]
        assert sorted(name for own in read.targets.values() for name in own) == sorted(given_targets)

    check()


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({}, ["a:first", "b:second"]),
        ({"OPS": "0"}, []),
        ({"OPS": "0", "SECOND": "1"}, ["b:second"]),
        ({"SECOND": "off", "FIRST": ""}, ["a:first"]),
    ],
)
def test_the_environment_chooses_ops(monkeypatch, variables, chosen):
    for name, value in variables.items():
        monkeypatch.setenv(f"OPKILN_BUILD_{name}", value)
    assert project.chosen_ops(["a:first", "b:second"]) == chosen


def test_the_environments_slips_are_named(monkeypatch, capsys):
    monkeypatch.setenv("OPKILN_BUILD_FRIST", "0")
    assert project.chosen_ops(["a:first"]) == ["a:first"]
    assert "Did you mean 'OPKILN_BUILD_FIRST'" in capsys.readouterr().err
    monkeypatch.setenv("OPKILN_BUILD_FIRST", "perhaps")
    with pytest.raises(opkiln.SettingError, match="OPKILN_BUILD_FIRST='perhaps'"):
        project.chosen_ops(["a:first"])
    monkeypatch.setenv("OPKILN_BUILD_BACKENDS", "cuda, ascend")
    assert project.chosen_targets({"cpu": [], "cuda": ["8.0"]}) == {"cuda": ["8.0"], "npu": []}
    monkeypatch.setenv("OPKILN_BUILD_BACKENDS", "gpu")
    with pytest.raises(opkiln.SettingError, match="OPKILN_BUILD_BACKENDS='gpu'"):
        project.chosen_targets({})


def test_another_backends_wheel_keeps_its_tag_scripts_and_entry_points(folder, monkeypatch):
    (folder / "pyproject.toml").write_text(
        '[tool.opkiln]\nops = ["own_ops:manifest"]\ntargets.cpu = ["baseline"]\nbuild-backend = "copying:backend"'
    )
    name = "own-2.0-cp311-abi3-linux_x86_64.whl"
    with zipfile.ZipFile(folder / name, "w") as contents:
        contents.write(shutil.move(folder / "own_ops.py", folder / "elsewhere.py"), "own_ops.py")
        contents.write(shutil.which("true"), "own-2.0.data/scripts/tool")
        contents.writestr("own-2.0.dist-info/WHEEL", "Tag: cp311-abi3-linux_x86_64\n")
        contents.writestr("own-2.0.dist-info/entry_points.txt", "[console_scripts]\nown = own_ops:main")
    (folder / "copying.py").write_text(
        f"import shutil\nclass backend:\n def build_wheel(out, _): shutil.copy({name!r}, out); return {name!r}"
    )
    assert not hasattr(build_meta, "build_editable")
    assert build_meta.build_wheel("out") == name
    with zipfile.ZipFile(folder / "out" / name) as contents:
        points = contents.read("own-2.0.dist-info/entry_points.txt").decode()
        assert points == "[console_scripts]\nown = own_ops:main\n[opkiln.prebuilt]\nown = opkiln_prebuilt.own\n"
        assert contents.getinfo("own-2.0.data/scripts/tool").external_attr >> 16 & 0o111
        listed = [line.split(",")[0] for line in contents.read("own-2.0.dist-info/RECORD").decode().splitlines()]
        assert listed == contents.namelist() and "opkiln_prebuilt/own/manifest.json" in listed
