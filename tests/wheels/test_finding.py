"""Which prebuilt library is used, and why the others are not. An unpacked wheel on sys.path is an installed one."""

import hashlib
import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch  # noqa: F401 - whoever has a tensor on "cuda:0" has imported it
from hypothesis import example, given
from hypothesis import strategies as st
from opkiln.builders import CUDAOpBuilder
from opkiln.builders.cpu import targets

import opkiln
from namespaces import without_programs
from opkiln import _registry
from opkiln import lang as kl
from opkiln._build import cache, prebuilt, templates
from opkiln._build.obtain import look_up
from opkiln._sum_of_squares import sum_of_squares
from opkiln._wheel import kernels
from opkiln._wheel.archive import Archive
from opkiln._wheel.variants import packed_variants
from processes import Sandbox

X = np.arange(5, dtype=np.float32)
BEST = targets.runnable()[-1]
on_x86 = pytest.mark.skipif(targets.machine() != "x86_64", reason="aarch64 has one tier")


def new_op(factor=3):
    @opkiln.op(standard=[{"x": kl.float32}])
    def scaled(x: kl.Tensor, negate: bool = False):
        return kl.stop_gradient(x * (-factor if negate else factor))

    return scaled


@pytest.fixture(scope="module")
def built():
    return kernels.built([new_op()], {"cpu": []})


@pytest.fixture
def install(built, tmp_path, monkeypatch):
    """Installs the wheel with an edited manifest, and returns its folder. From then on nothing may compile."""

    def install(edit=lambda manifest: None, name="some-kernels"):
        archive = Archive.new(name)
        archive.add(built)
        with zipfile.ZipFile(archive.write(tmp_path)) as contents:
            contents.extractall(tmp_path / "site")
        folder = tmp_path / "site/opkiln_prebuilt" / name.replace("-", "_")
        manifest = json.loads((folder / "manifest.json").read_text())
        edit(manifest)
        (folder / "manifest.json").write_text(json.dumps({**manifest, "checksum": cache.checksum(manifest)}))
        prebuilt._wheels_in.cache_clear()
        return folder

    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OPKILN_JIT", "0")
    return install


def only(*kept, **changes):
    def edit(manifest):
        manifest["libraries"] = [each | changes for each in manifest["libraries"] if each["target"] in kept]

    return edit


def recipe(op, backend="cpu", target=None):
    return opkiln.get_builder(op, backend, target)._recipes()[0]


def test_every_option_runs_from_the_best_tier(install):
    folder, op = install(), new_op()
    assert op(X).tolist() == [0, 3, 6, 9, 12]
    assert op(X, negate=True).tolist() == [0, -3, -6, -9, -12]
    entry = look_up(recipe(op))
    assert (entry.wheel, entry.library) == (f"some-kernels {opkiln.__version__}", folder / f"cpu/{BEST}/scaled.so")
    assert f"prebuilt in {entry.wheel}" in new_op().explain(X)
    assert prebuilt.refusals(recipe(op)) == []
    [wheel] = prebuilt.installed()
    assert (wheel.backends, wheel.targets, wheel.problem) == (["cpu"], targets.of_machine(targets.machine()), None)


def test_a_wheel_comes_before_the_cache_and_outlives_the_templates(install, monkeypatch):
    monkeypatch.delenv("OPKILN_JIT")
    opkiln.get_builder(new_op(), "cpu").build()
    assert look_up(recipe(new_op())).wheel is None
    install()
    assert look_up(recipe(new_op())).wheel
    monkeypatch.setattr(templates, "generator_digest", lambda *folders: "another release's")
    assert look_up(recipe(new_op())).wheel


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    """With a wheel of its op unpacked in site/."""
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    sandbox.run("""
        import zipfile
        from pathlib import Path
        from opkiln._wheel import archive, kernels
        wheel = archive.Archive.new("twice")
        wheel.add(kernels.built([twice], {"cpu": ["baseline"]}))
        zipfile.ZipFile(wheel.write(Path())).extractall("site")
    """)
    sandbox.environment |= {"PYTHONPATH": sandbox.folder / "site", "OPKILN_CACHE_DIR": None, "XDG_CACHE_HOME": None}
    sandbox.environment["HOME"] = os.devnull
    yield sandbox
    sandbox.close()


def test_a_wheel_on_a_noexec_mount_serves(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox, "launcher", without_programs(sandbox.folder / "site"))
    code = "use(); assert os.statvfs(opkiln.get_builder(twice).build()).f_flag & os.ST_NOEXEC"
    assert sandbox.run(code, OPKILN_JIT=0) == ""


def test_a_process_that_can_write_and_start_nothing_uses_the_wheel_or_falls_back(sandbox):
    forbidding = """
        import os, sys
        def refuse(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "os.utime", "subprocess.Popen"):
                raise PermissionError(13, "Read-only file system")
        sys.addaudithook(refuse)
    """
    code = """
        use()
        assert "/twice.so" in open("/proc/self/maps").read()
        os.environ["OPKILN_FALLBACK"] = "1"
        assert twice(np.ones(1, np.float16)) == 2
    """
    for jit in "01":
        output = sandbox.run(code, forbidding, OPKILN_JIT=jit)
        assert output.count("runs as plain framework ops") == 1 and "lacks the variant (x=float16)" in output


@on_x86
def test_a_lower_tier_serves_unless_a_target_is_named(install, monkeypatch):
    install(only("x86-64"))
    assert new_op()(X)[1] == 3
    with pytest.raises(opkiln.BuildError, match="does not serve avx2"):
        look_up(recipe(new_op(), target="avx2"))
    monkeypatch.setenv("OPKILN_CPU_TARGET", "avx2")
    assert prebuilt.find(recipe(new_op())) is None


@on_x86
def test_a_tier_that_the_cpu_lacks_is_never_taken(install, monkeypatch):
    monkeypatch.setattr(targets, "runnable", lambda: ["x86-64", "avx2"])
    install(only("avx512"), "newer")
    with pytest.raises(opkiln.FallbackError, match=r"scaled \(avx512\) in newer .* is unsuitable"):
        new_op()(X)
    install(name="whole")
    assert look_up(recipe(new_op())).manifest["target"] == "avx2"


def test_a_stale_library_is_passed_over_for_a_new_build(install, monkeypatch):
    install(only(BEST))
    [reason] = prebuilt.refusals(recipe(new_op(4)))
    assert "is stale" in reason
    monkeypatch.delenv("OPKILN_JIT")
    assert new_op(4)(X)[1] == 4


@pytest.mark.parametrize("file", [f"cpu/{BEST}/scaled.so", "scaled.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, file.stat().st_size // 2)])
def test_a_damaged_file_is_never_loaded(install, file, damage):
    damage(install(only(BEST)) / file)
    with pytest.raises(opkiln.FallbackError, match=rf"is damaged: .*{Path(file).name}.*Install the wheel again"):
        new_op()(X)


@on_x86
def test_a_whole_tier_stands_in_for_a_damaged_one(install):
    (install() / f"cpu/{BEST}/scaled.so").write_bytes(b"")
    assert new_op()(X)[1] == 3
    assert ["is damaged" in reason for reason in prebuilt.refusals(recipe(new_op()))] == [True]


def test_a_library_that_the_loader_refuses_is_passed_over(install, monkeypatch):
    folder = install(only(BEST, library_digest=hashlib.sha256(b"text").hexdigest()))
    (folder / f"cpu/{BEST}/scaled.so").write_bytes(b"text")
    monkeypatch.delenv("OPKILN_JIT")
    assert new_op()(X)[1] == 3
    assert "cannot be loaded" in prebuilt.refusals(recipe(new_op()))[0]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"format": 2, "libraries": "laid out anew"}, "has format 2, and opkiln"),
        ({"format": True}, "has format True, and opkiln"),
        ({"abi": 99}, "have ABI 99"),
        ({"machine": "riscv64"}, "built for riscv64"),
        ({"libraries": [{}]}, "damaged (it lacks 'op')"),
        ({"libraries": 3}, "damaged"),
    ],
)
def test_an_unusable_wheel_has_a_reason_and_hinders_no_other(install, changes, problem):
    install(lambda manifest: manifest.update(changes), "bad")
    assert problem in prebuilt.installed()[0].problem
    with pytest.raises(opkiln.FallbackError, match=re.escape(problem)):
        new_op()(X)
    install(name="good")
    assert look_up(recipe(new_op())).wheel.startswith("good ")


@pytest.mark.parametrize("text", ["", "[]", "null", "{", "\xff", "[" * 100_000, None], ids=lambda text: ascii(text)[:8])
def test_a_damaged_manifest_is_passed_over(install, text):
    file = install() / "manifest.json"
    file.write_text(file.read_text().replace(BEST, "other", 1) if text is None else text, encoding="latin-1")
    assert "its manifest is damaged" in prebuilt.installed()[0].problem
    assert prebuilt.find(recipe(new_op())) is None


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
FIELDS = ["format", "generator", "abi", "machine", "libraries", *prebuilt.Packed._fields]


def test_no_field_of_a_manifest_leads_outside_or_breaks_a_look_up(install, tmp_path, monkeypatch):
    folder = install(only(BEST))
    whole, library = (folder / "manifest.json").read_text(), f"cpu/{BEST}/scaled.so"
    copy = shutil.copytree(folder, folder.with_name("copy"))  # with the right digests
    paths = [form.format(file) for file in (library, "scaled.json") for form in ("../copy/{}", f"{copy}/{{}}", "{}\0")]
    read, op = [], new_op()
    real_read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda file: read.append(file) or real_read(file))

    @given(st.sampled_from(FIELDS), JSON | st.sampled_from([*paths, "", ".", "manifest.json", "scaled.json"]))
    @example("library", paths[0])
    @example("library", paths[1])
    @example("interface", paths[3])
    @example("target", "")
    @example("generator", "another")
    def check(field, value):
        manifest = json.loads(whole)
        changed = manifest["libraries"][0] if field in prebuilt.Packed._fields else manifest
        is_harmless = json.dumps(changed[field]) == json.dumps(value) or (field, type(value)) == ("generator", str)
        is_harmless |= field == "target" and value in targets.runnable()
        changed[field] = value
        (folder / "manifest.json").write_text(json.dumps({**manifest, "checksum": cache.checksum(manifest)}))
        prebuilt._wheels_in.cache_clear()
        entry = prebuilt.find(recipe(op))
        assert entry is None or (is_harmless and entry.library == folder / library)
        assert entry or is_harmless or field in ("op", "backend", "libraries") or prebuilt.refusals(recipe(op))
        assert "" not in prebuilt.installed()[0].targets  # which would mean the device's own
        assert not [file for file in read if copy in Path(os.path.normpath(file)).parents]

    check()


def test_a_manifest_with_any_byte_changed_is_whole_or_refused(install):
    file = install(only(BEST)) / "manifest.json"
    whole, [original] = file.read_bytes(), prebuilt.installed()

    @given(st.integers(0, len(whole)), st.integers(0, 2), st.binary(max_size=2))
    def check(at, count, put):
        file.write_bytes(whole[:at] + put + whole[at + count :])
        prebuilt._wheels_in.cache_clear()
        [wheel] = prebuilt.installed()
        assert wheel == original or (wheel.problem and not wheel.libraries)

    check()


def test_what_an_uninstall_left_behind_is_no_wheel(install):
    shutil.rmtree(next(install().parents[1].glob("*.dist-info")))
    assert prebuilt.installed() == []


def test_a_generator_can_be_revoked_for_one_op(install, monkeypatch):
    install(only(BEST))
    wrong = prebuilt.Revocation(opkiln.__version__, "its tails are wrong", "cpu", "scaled")
    others = (wrong._replace(generator="0.0.1"), wrong._replace(backend="npu"), wrong._replace(op="rope"))
    monkeypatch.setattr(prebuilt, "REVOKED", others)
    assert prebuilt.find(recipe(new_op()))
    monkeypatch.setattr(prebuilt, "REVOKED", (wrong,))
    with pytest.raises(opkiln.FallbackError, match=r"is revoked: .* its tails are wrong"):
        new_op()(X)


@pytest.mark.parametrize(
    ("packed", "configured", "device", "serves"),
    [
        ("sm_80,sm_90", None, "sm_86", True),
        ("sm_80,sm_90", None, "sm_75", False),
        ("sm_80,sm_90", None, "sm_120", False),
        ("sm_80,compute_80", None, "sm_120", True),
        ("sm_80", "8.0 9.0", "sm_80", True),
        ("sm_80", "8.0 9.0", "sm_90", False),
        ("sm_90", "9.0+PTX", "sm_120", False),
        ("sm_100a", "10.0", "sm_103", False),
        ("a chip of the future", None, "sm_80", False),
    ],
)
def test_a_device_takes_a_library_whose_target_serves_it(install, monkeypatch, packed, configured, device, serves):
    install(only(BEST, backend="cuda", target=packed))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", configured or "")
    monkeypatch.setattr(CUDAOpBuilder, "device_target", classmethod(lambda cls, index: device))
    op = new_op()
    assert bool(prebuilt.find(CUDAOpBuilder(op)._for_device("cuda:0")._recipes()[0])) == serves
    assert prebuilt.find(CUDAOpBuilder(op, device, emulate=True)._recipes()[0]) is None
    assert prebuilt.find(recipe(op)) is None


def test_the_first_releases_wheel_still_matches(monkeypatch):
    """Its manifest and interfaces, without its libraries. If this fails, users' wheels have stopped serving."""
    monkeypatch.setattr(sys, "path", [str(Path(__file__).with_name("first_release")), *sys.path])
    monkeypatch.setattr(
        prebuilt, "os", SimpleNamespace(scandir=os.scandir, uname=lambda: SimpleNamespace(machine="x86_64"))
    )
    monkeypatch.setenv("OPKILN_JIT", "0")
    monkeypatch.setattr("opkiln._build.cache.find", lambda *_: None)
    [wheel] = prebuilt.installed()
    digests = {wheel.folder / each.library: each.library_digest for each in wheel.libraries}
    monkeypatch.setattr(prebuilt, "file_digest", digests.get)
    catalogue = [op for name in _registry.names(_registry.OPS) for op in _registry.catalogue_op(name)._ops]
    ops = {op.__name__: op for op in [*catalogue, sum_of_squares]}
    for packed in wheel.libraries:
        if packed.op == "the support library":  # that release's thread pool, which the binder has replaced
            continue
        op = ops[packed.op]
        definition, backend = op._definition, opkiln.get_builder(op, "cpu", packed.target)._backend
        variants = {definition.describe(variant): variant for variant in packed_variants(definition)}
        assert look_up(backend.recipe(definition)).wheel
        for name in json.loads((wheel.folder / packed.interface).read_text())["variants"]:
            assert look_up(backend.recipe(definition, variants[name])).wheel, (packed.op, name)
