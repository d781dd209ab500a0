"""What ci/test-wheels has built, installed offline into new environments outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from opkiln.builders.cpu import targets

from installed import NO_COMPILER, PREBUILT_ONLY, SWIGLU, Environment, audited_glibc, built, cpu_wheel

pytestmark = pytest.mark.wheels

HERE = Path(__file__).parent


@pytest.fixture
def new(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """opkiln's own wheel alone."""
    environment = Environment(tmp_path_factory.mktemp("builder"))
    environment.pip("install", "opkiln")
    return environment


def test_the_catalogues_wheel_is_small_portable_and_has_every_tier():
    assert audited_glibc(cpu_wheel()) == 17 and "-py3-none-" in cpu_wheel().name
    assert cpu_wheel().stat().st_size < 5e6
    manifest = json.loads(zipfile.ZipFile(cpu_wheel()).read("opkiln_prebuilt/opkiln_prebuilt_cpu/manifest.json"))
    assert {each["target"] for each in manifest["libraries"]} == set(targets.of_machine(targets.machine()))


def test_opkilns_wheel_is_portable_and_holds_every_source_file():
    wheel = built("opkiln-*.whl")
    assert "-cp310-abi3-" in wheel.name and audited_glibc(wheel) == 17
    listed = subprocess.check_output(
        ["git", "ls-files", "src/opkiln", "builders", "kernels", "templates"], cwd=os.environ["SOURCE_COPY"], text=True
    )
    expected = {f"opkiln/{name.removeprefix('src/opkiln/')}" for name in listed.splitlines()}
    assert expected - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_the_wheel_installs_with_no_compiler_and_then_compiles_an_op_for_any_python(builder, tmp_path):
    environment = Environment(tmp_path, os.environ["SECOND_PYTHON"])
    environment.pip("install", built("opkiln-*.whl"), **NO_COMPILER)
    assert (environment.site / "opkiln.pth").exists()
    assert "built swiglu for cpu" in environment.run(environment.python, "-c", SWIGLU)
    said = builder.run(builder.python, "-c", SWIGLU, OPKILN_CACHE_DIR=str(tmp_path / "cache"))
    assert "opkiln: built" not in said and str(tmp_path / "cache/entries") in said


@pytest.mark.parametrize("second", [False, True], ids=["first-python", "second-python"])
def test_every_option_and_tier_runs_with_numpy_alone(tmp_path, second):
    environment = Environment(tmp_path, os.environ["SECOND_PYTHON"] if second else sys.executable)
    assert (environment.site.parent.name != "python{}.{}".format(*sys.version_info)) == second
    environment.pip("install", "opkiln-prebuilt-cpu")
    for tier in [""] if second else targets.runnable():
        said = environment.run(environment.python, HERE / "with_numpy.py", OPKILN_CPU_TARGET=tier, **PREBUILT_ONLY)
        assert f"opkiln_prebuilt_cpu/cpu/{tier or targets.runnable()[-1]}/softmax.so" in said


def test_a_model_trains_with_no_compiler_and_no_cache(new):
    new.pip("install", cpu_wheel())
    # A plain line lends this environment's torch, but does not run the hook of its editable opkiln.
    (new.site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    assert new.run(new.python, HERE / "with_torch.py", **PREBUILT_ONLY).splitlines()[0].startswith(str(new.site))
    new.run(new.python, HERE / "with_hard_calls.py", **PREBUILT_ONLY)


def test_two_builds_in_different_places_give_the_same_bytes(builder, tmp_path):
    other = Environment(tmp_path / "some where else")
    other.pip("install", "opkiln")
    first = builder.wheel("softmax", "sgd_step", PYTHONHASHSEED="1", TZ="UTC")
    second = other.wheel("softmax", "sgd_step", PYTHONHASHSEED="2", TZ="Asia/Tokyo", MAX_JOBS="1")
    assert first.read_bytes() == second.read_bytes()


def stand_in_cann(folder):
    """Its bisheng compiles an empty library, so this tests the packing and not the kernels."""
    program = folder / "bin/bisheng"
    program.parent.mkdir(parents=True)
    program.write_text(
        '#!/bin/sh\n[ "$1" != --help ] || exec echo "--npu-arch=<value>"\n'
        'while [ "$1" != -o ]; do shift; done\nexec gcc -shared -x c /dev/null -o "$2"\n'
    )
    program.chmod(0o755)
    return str(folder)


def test_device_wheels_need_no_device_and_install_beside_the_cpus(new):
    new.pip("install", "opkiln" if shutil.which("nvcc") else "opkiln[cuda]")
    arguments = ("swiglu", "--backend", "cuda", "--target", "8.0 9.0")
    cuda = new.wheel(*arguments)
    audited_glibc(cuda)
    assert (
        new.wheel(*arguments, out="again", OPKILN_CACHE_DIR=str(new.folder / "other")).read_bytes() == cuda.read_bytes()
    )
    npu = new.wheel(
        "swiglu", "--backend", "npu", "--target", "Ascend910B1", ASCEND_HOME_PATH=stand_in_cann(new.folder / "cann")
    )
    new.pip("install", cuda, npu, cpu_wheel())
    code = """
opkiln.get_builder("swiglu", "cuda", "8.6").load()
for backend, target in ("cuda", "9.0"), ("npu", "Ascend910B3"):
    print(opkiln.get_builder("swiglu", backend, target).build())
print(opkiln.get_builder("swiglu", "cuda", "7.5").reason)
"""
    said = new.run(new.python, "-c", SWIGLU + code, **PREBUILT_ONLY)
    assert re.findall(r"opkiln_prebuilt_(\w+)/", said) == ["cpu", "cuda", "npu"]
    assert "does not serve sm_75" in said


def test_an_authors_package_ships_its_kernels_and_works_without_them(new):
    shutil.copytree(HERE.parents[1] / "examples/prebuilt_ops", new.folder / "project")

    def wheel(out, **variables):
        new.pip("wheel", "--no-deps", "-w", out, "./project", **variables)
        [file] = (new.folder / out).iterdir()
        return file, {Path(name).stem for name in zipfile.ZipFile(file).namelist() if name.endswith(".so")}

    def run(**variables):
        said = new.run(new.python, "-m", "prebuilt_ops", **variables)
        assert "[0. 0. 4. 9.]" in said
        return said

    whole, libraries = wheel("whole")
    assert libraries == {"squared_relu", "ema"} and audited_glibc(whole) == 17
    part, libraries = wheel("part", OPKILN_BUILD_OPS="0", OPKILN_BUILD_EMA="1")
    assert libraries == {"ema"}
    pure, libraries = wheel("pure", OPKILN_BUILD_OPS="0", CC="/nonexistent")
    assert not libraries and pure.name.endswith("-py3-none-any.whl")
    assert "With OPKILN_BUILD_OPS=0" in new.pip("wheel", "--no-deps", "./project", status=1, CC="/nonexistent")

    new.pip("install", whole)
    assert "opkiln_prebuilt/prebuilt_ops/cpu" in run(**PREBUILT_ONLY)
    new.pip("install", "--force-reinstall", "--no-deps", part)
    assert "runs as plain framework ops" in run(OPKILN_FALLBACK="1", **NO_COMPILER)
    assert "built squared_relu" in run()


def test_the_zig_extra_compiles_where_there_is_no_compiler(new):
    new.pip("install", "opkiln[zig]")
    bare = {**NO_COMPILER, "HOME": "/dev/null"}
    said = new.run(new.python, "-c", SWIGLU, OPKILN_VERBOSE="1", **bare)
    assert "built swiglu for cpu" in said and "ziglang/zig cc" in said
    new.pip("install", wheel := new.wheel("softmax", **bare))
    assert audited_glibc(wheel) == 17
    code = "import numpy, opkiln.ops; opkiln.check(opkiln.ops.softmax, numpy.arange(50, dtype='float16'))"
    for tier in targets.runnable():
        new.run(new.python, "-c", code, OPKILN_CPU_TARGET=tier, **PREBUILT_ONLY)
