"""Entries of other versions, pruning, large caches, and libraries that change under a process."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import opkiln
from opkiln import _cli, _machine
from opkiln._build import cache, folders, obtain, pruning, snapshots
from opkiln._build.plan import key_of
from opkiln._runtime import library
from opkiln._runtime.library import Library

pytestmark = pytest.mark.usefixtures("own_cache")


def test_another_versions_entry_is_passed_over_with_a_reason_and_kept(tiny, monkeypatch, capsys):
    recipe = tiny()
    foreign = obtain.obtain(recipe)
    manifest = {**foreign.manifest, "format": 2}
    (foreign.folder / cache.MANIFEST).write_text(text := json.dumps({**manifest, "checksum": cache.checksum(manifest)}))
    reason = f"its manifest has format 2, and opkiln {opkiln.__version__} reads format 1"
    with monkeypatch.context() as patch, pytest.raises(opkiln.BuildError, match=reason):
        patch.setenv("OPKILN_JIT", "0")
        obtain.obtain(recipe)
    own = obtain.obtain(recipe)
    assert f"{foreign.folder} is passed over: {reason}" in capsys.readouterr().err
    assert own.folder != foreign.folder and obtain.obtain(recipe) == own and capsys.readouterr().err == ""
    _cli.main(["cache", "list"])
    assert reason in capsys.readouterr().out
    assert pruning.prune(0) == 1
    assert (foreign.folder / cache.MANIFEST).read_text() == text
    assert pruning.clear() == 1


def test_a_prune_spares_running_builds_and_what_is_not_the_caches(own_cache):
    own = _machine.own_process()
    with folders.private_folder() as running:
        pid_used_again, elsewhere, long_ago = (
            folders.made("building", f"{folders.unique_name()}-{process}")
            for process in (f"{own}0", "another-1-1", "another-2-2")
        )
        strangers = [folders.made(section, "thesis", "chapter") for section in ("entries", "failed", "building")]
        for folder in (running, long_ago, strangers[-1].parent):
            os.utime(folder, (0, 0))
        pruning.clear()
        assert all(each.exists() for each in (running, elsewhere, *strangers))
        assert not pid_used_again.exists() and not long_ago.exists()


def test_a_warm_load_does_not_grow_with_the_cache_and_the_commands_grow_linearly(tiny, capsys):
    recipe, counts, seen = tiny(), [], []
    entry = obtain.obtain(recipe)

    def calls(work):
        seen.clear()
        sys.setprofile(lambda *_: seen.append(1))
        try:
            work()
        finally:
            sys.setprofile(None)
        return len(seen)

    works = [lambda: obtain.obtain(recipe), lambda: _cli.main(["cache", "list"]), lambda: pruning.prune(3600)]
    for size in (1, 20, 200):
        for number in range(size):
            folder = folders.made("entries", key_of(number), entry.folder.name)
            for file in (entry.library, entry.folder / cache.MANIFEST):
                (folder / file.name).write_bytes(file.read_bytes())
        counts.append(list(map(calls, works)))
    assert "201 entries" in capsys.readouterr().out
    usual, tenfold = counts[1:]
    assert tenfold[0] < 1.5 * usual[0] and tenfold[1] < 11 * usual[1] and tenfold[2] < 11 * usual[2]


@pytest.mark.parametrize("before", ["", "import os; del os.memfd_create"], ids=["in memory", "in a file"])
def test_truncating_a_loaded_library_does_no_harm(sandbox, before):
    code = """
        import glob
        use()
        os.closerange(3, 100)  # as a daemon does, so the next library could get the name of this one
        assert twice(np.ones(2, np.float16)).tolist() == [2, 2]
        for file in glob.glob("cache/entries/*/*/library.so"):
            os.truncate(file, 0)
        use()
        assert twice(np.ones(1 << 20, np.float16)).min() == 2
        assert not glob.glob("cache/building/*") + glob.glob("cache/locks/*")
    """
    sandbox.run(code, before)


@pytest.mark.parametrize("harm", [lambda file: os.truncate(file, 5000), Path.unlink], ids=["truncated", "removed"])
def test_a_library_that_changes_just_after_its_check_is_built_again(tiny, monkeypatch, capsys, harm):
    harms = [harm]

    def obtain_then_harm(*arguments):
        entry = obtain.obtain(*arguments)
        while harms:
            harms.pop()(entry.library)
        return entry

    monkeypatch.setattr(library, "obtain", obtain_then_harm)
    assert Library(recipe := tiny()).handle.answer() == int(recipe.name)
    assert capsys.readouterr().err.count("built") == 2


def test_a_library_is_loaded_once_and_finds_those_that_it_needs(tiny):
    needed = obtain.obtain(tiny("-Wl,-soname,libnearby.so", source="int nearby = 7;"))
    needing = tiny(str(needed.library), "-Wl,-rpath,$ORIGIN", source="extern int nearby; int get() { return nearby; }")
    with pytest.raises(opkiln.BuildError, match=r"cannot be loaded: libnearby\.so"):
        Library(needing)
    (obtain.obtain(needing).folder / "libnearby.so").write_bytes(needed.library.read_bytes())
    assert Library(needing).handle.get() == 7
    assert len({ctypes.cast(snapshots.load(needed).answer, ctypes.c_void_p).value for _ in range(2)}) == 1


def test_a_build_survives_the_removal_of_the_whole_cache(tiny, own_cache, tmp_path):
    plan = (recipe := tiny()).plan()
    remove_once = (
        "sh",
        "-c",
        'if mkdir "$0/removed"; then rm -rf "$1"; fi; shift; "$@"',
        str(tmp_path),
        str(own_cache),
    )
    step = plan.steps[0]._replace(command=remove_once + plan.steps[0].command)
    assert Library(recipe._replace(plan=lambda: plan._replace(steps=[step]))).handle.answer() == int(recipe.name)
    assert (tmp_path / "removed").exists()


def test_a_long_build_tells_how_far_it_is(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(obtain, "_LONG_SILENCE", 0.01)
    monkeypatch.setattr(opkiln._settings, "announce", lambda text: (tmp_path / text).touch())
    plan = (recipe := tiny()).plan()
    said = f"{tmp_path}/building {recipe.title}: 1 of 3 steps are done"
    wait = 'for _ in $(seq 2000); do [ -e "$0" ] && exit; sleep 0.05; done; exit 1'
    first = plan.steps[0]._replace(output="first", command=("true",))
    slow = first._replace(output="slow", inputs=("first",), command=("sh", "-c", wait, said))
    last = plan.steps[0]._replace(inputs=("slow",))
    assert obtain.obtain(recipe._replace(plan=lambda: plan._replace(steps=[first, slow, last]))).library


def test_a_small_soak_finds_no_fault():
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    command = [sys.executable, script, "--processes", "4", "--loads", "24", "--ops", "cube", "source"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("\n0 faults\n"), done.stdout + done.stderr
