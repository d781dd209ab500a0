"""What rebuilds and what does not, damaged entries, and unusual compilers and paths."""

import os
import shutil
import subprocess
from pathlib import Path

import opkiln.templates
import pytest

from processes import Sandbox


def test_a_moved_cache_a_touched_compiler_and_another_hash_seed_rebuild_nothing(sandbox):
    code = "use(); from opkiln.ops import swiglu"
    sandbox.run(code, PYTHONHASHSEED=1)
    moved = sandbox.cache.rename(sandbox.folder / "moved")
    os.utime(sandbox.compiler, (1, 1))
    assert sandbox.run(code, PYTHONHASHSEED=2, OPKILN_CACHE_DIR=moved) == ""
    assert sandbox.compiles() == 2


def test_a_changed_compiler_rebuilds_even_with_its_size_and_time_kept(sandbox):
    sandbox.run()
    before = sandbox.compiler.stat()
    sandbox.compiler.write_text(sandbox.compiler.read_text().replace("\nexec ", "\n     "))
    os.utime(sandbox.compiler, ns=(before.st_atime_ns, before.st_mtime_ns))
    sandbox.run()
    assert sandbox.compiles() == 2


def test_a_compiler_replaced_behind_an_unchanged_wrapper_rebuilds(sandbox):
    inner = sandbox.compiler.rename(sandbox.folder / "inner")
    sandbox.compiler.write_text(f"#!/bin/sh\nexec '{inner}' \"$@\"\n")
    sandbox.compiler.chmod(0o755)
    sandbox.run()
    calls = sandbox.compiles("")
    assert sandbox.run() == "" and sandbox.compiles("") == calls
    inner.write_text(inner.read_text() + "# a newer one\n")
    assert "built twice" in sandbox.run()


def test_a_driver_that_only_its_banner_names_is_watched(sandbox, monkeypatch):
    real, driver = Path(shutil.which("gcc")).resolve(), sandbox.folder / "driver"
    libraries = Path(subprocess.check_output([real, "-print-libgcc-file-name"], text=True)).parents[2]
    shutil.copy(real, driver)
    sandbox.compiler.write_text('#!/bin/sh\nexec "${0%/*}/driver" "$@"\n')
    for name, value in (sandbox.environment | {"GCC_EXEC_PREFIX": f"{libraries}/"}).items():
        monkeypatch.setenv(name, str(value))
    build_key = opkiln.get_builder("swiglu")._backend.build_key
    first = build_key()
    os.utime(driver, (1, 1))
    assert build_key() == first
    driver.write_bytes(real.read_bytes() + b"patched")
    assert build_key() != first


def test_a_launcher_a_link_and_a_foreign_banner_change_nothing(sandbox):
    sandbox.before_compiling("printf 'version \\351\\377 gcc\\n' >&2", matching="")
    (link := sandbox.folder / "toolkit").symlink_to(sandbox.folder)
    assert "built twice" in sandbox.run(CC=f"env '{sandbox.compiler}'")
    assert sandbox.run(CC=f"env '{link / sandbox.compiler.name}'") == ""


def test_a_kernel_serves_a_process_that_claims_another_torch_and_python(sandbox):
    sandbox.run()
    other = """
        import sys, types
        sys.modules["torch"] = types.SimpleNamespace(__version__="1.0", get_num_threads=lambda: 1, Tensor=type(...))
        sys.executable, sys.version = "/elsewhere/python", "3.99.0"
    """
    assert sandbox.run("opkiln.get_builder(twice, 'cpu').load()", other) == ""


def test_without_a_compiler_the_best_tier_that_this_cpu_has_serves(sandbox):
    code = """
        from opkiln.builders.cpu import targets
        baseline = targets.runnable()[0]
        targets.TIERS["newer"] = targets.TIERS["newest"] = targets.TIERS[baseline]
        for target in (baseline, "newest"):
            opkiln.get_builder(twice, "cpu", target).build()
        targets.runnable = lambda: [baseline, "newer"]
        os.environ["CC"] = "no-compiler"
        use()
        assert opkiln.get_builder(twice, "cpu").build() == opkiln.get_builder(twice, "cpu", baseline).build()
        assert not opkiln.get_builder(twice, "cpu", "newer").is_compatible()
    """
    sandbox.run(code)


def test_a_compiler_whose_own_flags_exceed_the_target_is_refused(monkeypatch):
    flag = "-mavx2" if os.uname().machine == "x86_64" else "-D__ARM_FEATURE_SVE"
    monkeypatch.setenv("CC", f"gcc {flag}")
    assert "its own flags turn on __" in opkiln.get_builder("swiglu", "cpu", "baseline").reason


def test_templates_rebuild_when_they_change_but_not_when_they_move(sandbox):
    sandbox.run()
    copy = shutil.copytree(opkiln.templates.__path__[0], sandbox.folder / "copy")
    from_copy = f"import opkiln.templates; opkiln.templates.__path__[:] = [{str(copy)!r}]"
    sandbox.run(before=from_copy)
    assert sandbox.compiles() == 1
    with (copy / "vector" / "maths.h").open("a") as header:
        header.write("/* edited */\n")
    sandbox.run(before=from_copy)
    assert sandbox.compiles() == 2


def test_a_cached_library_serves_without_a_compiler_and_without_jit(sandbox):
    assert "OPKILN_JIT=0 forbids compiling" in sandbox.error(OPKILN_JIT=0)
    assert sandbox.compiles("") == 0
    sandbox.run()
    assert sandbox.run(CC=None, PATH="") == sandbox.run(OPKILN_JIT=0) == ""


def test_damaged_files_are_rebuilt(sandbox):
    sandbox.run()
    damages = [
        ("library.so", lambda data: data[: len(data) // 2]),
        ("library.so", lambda data: b""),
        ("manifest.json", lambda data: data[: len(data) // 2]),
        ("manifest.json", lambda data: b""),
        ("manifest.json", lambda data: data.replace(b"okl_forward0", b"okl_forward1")),
    ]
    for name, damage in damages:
        file = sandbox.entry() / name
        file.write_bytes(damage(file.read_bytes()))
        assert "built twice" in sandbox.run(), name
    [trial] = sandbox.cache.glob("compilers/*")
    trial.write_bytes(b"")
    assert sandbox.run() == ""
    assert sandbox.compiles("trial.c") == 2


def test_a_damaged_library_is_not_loaded_when_it_cannot_be_rebuilt(sandbox):
    sandbox.run()
    os.truncate(sandbox.entry() / "library.so", 5000)
    assert "is not in the cache" in sandbox.error(OPKILN_JIT=0)


@pytest.mark.parametrize("writer", ["python", "compiler"])
@pytest.mark.parametrize("source", ["trial.c", "kernels0.c"])
def test_a_full_disk_gives_a_clear_error_and_leaves_nothing_partial(sandbox, source, writer):
    if source != "trial.c":
        sandbox.run("assert opkiln.get_builder(twice).is_compatible()")
    if writer == "compiler":
        sandbox.before_compiling("ulimit -f 1", matching=f"{source} -o")
    message = sandbox.run(f"""
        import resource
        if {writer == "python"}:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            use()
        except opkiln.BuildError as error:
            print(error)
    """)
    assert f"Check the space and permissions of {sandbox.cache}" in message
    for leftovers in ("building/*", "failed/*", "entries/*/*/kernels0.c"):
        assert not list(sandbox.cache.glob(leftovers))
    sandbox.before_compiling("")
    sandbox.run()


def test_paths_may_hold_spaces_dollars_quotes_and_chinese(tmp_path):
    folder = tmp_path / "a b $HOME 'c' \"d\" e:f 算子"
    folder.mkdir()
    sandbox = Sandbox(folder)
    assert "built twice" in sandbox.run()
    assert sandbox.run(LC_ALL="C") == ""
    assert sandbox.compiles() == 1
    assert (sandbox.entry() / "library.so").exists()
