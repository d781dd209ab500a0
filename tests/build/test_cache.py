"""What rebuilds and what does not, damaged entries, and unusual places for the cache."""

import os
import shutil
import stat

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


NO_PASSWD_ENTRY = "import pwd; pwd.getpwuid = lambda uid: {}[uid]"


@pytest.mark.parametrize(
    "home",
    [None, os.devnull, "/proc/self/nowhere", "relative"],
    ids=["unset", "a file", "read-only", "relative"],
)
def test_an_unusable_home_gives_an_announced_private_folder(sandbox, home):
    settings = {"HOME": home, "XDG_CACHE_HOME": None, "OPKILN_CACHE_DIR": None, "TMPDIR": sandbox.folder}
    output = sandbox.run(before=NO_PASSWD_ENTRY, **settings)
    private = sandbox.folder / f"opkiln-{os.getuid()}"
    assert output.count(f"new kernels go to {private}.") == 1
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    assert list(private.glob("entries/*/*/kernels0.c"))


def test_a_stand_in_folder_that_others_can_write_is_not_used(sandbox):
    open_to_all = sandbox.folder / f"opkiln-{os.getuid()}"
    open_to_all.mkdir()
    open_to_all.chmod(0o777)
    sandbox.run(HOME=os.devnull, XDG_CACHE_HOME=None, OPKILN_CACHE_DIR=None, TMPDIR=sandbox.folder)
    assert not list(open_to_all.iterdir())


def test_paths_may_hold_spaces_dollars_quotes_and_chinese(tmp_path):
    folder = tmp_path / "a b $HOME 'c' \"d\" e:f 算子"
    folder.mkdir()
    sandbox = Sandbox(folder)
    assert "built twice" in sandbox.run()
    assert sandbox.run(LC_ALL="C") == ""
    assert sandbox.compiles() == 1
    assert (sandbox.entry() / "library.so").exists()
