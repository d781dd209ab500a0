"""Homes and mounts that cannot hold a cache, and caches that other users could write to."""

import grp
import os
import pwd
import shutil
import stat
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from namespaces import mounting, unshared, without_programs
from opkiln._build import exposure, folders, trials
from opkiln._build.obtain import obtain

KEY = "0" * 32
STRANGER = 54321


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The default cache, in a home of its own, as a new process sees it."""
    (home := tmp_path / "home").mkdir(0o755)
    (tmp_path / "tmp").mkdir(0o755)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(folders, "_exposed", {})
    for name in ("OPKILN_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    folders._stand_in.cache_clear()
    yield home
    folders._stand_in.cache_clear()


@pytest.fixture
def stand_in(home):
    return home.with_name("tmp") / f"opkiln-{os.geteuid()}"


@pytest.mark.parametrize(
    "value", [None, os.devnull, "/proc/self/nowhere", "relative"], ids=["unset", "a file", "read-only", "relative"]
)
def test_an_unusable_home_gives_an_announced_private_folder(stand_in, tiny, monkeypatch, capsys, value):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    monkeypatch.setenv("HOME", value) if value else monkeypatch.delenv("HOME")
    assert obtain(tiny()).folder.is_relative_to(stand_in)
    assert capsys.readouterr().err.count(f"new kernels go to {stand_in}.") == 1
    assert stat.S_IMODE(stand_in.stat().st_mode) == 0o700


@pytest.mark.parametrize("planted", ["open folder", "link", "open parent"])
def test_a_stand_in_that_another_user_could_have_planted_is_not_used(stand_in, monkeypatch, planted):
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setattr(folders, "_OTHER_TEMPORARY_FOLDERS", [stand_in.parents[1]])
    if planted == "link":
        stand_in.symlink_to(stand_in.parent)
    else:
        stand_in.mkdir()
        (stand_in if planted == "open folder" else stand_in.parent).chmod(0o777)
    root = folders.writable_root()
    assert root != stand_in and root.is_relative_to(stand_in.parent) == (planted != "open parent")
    assert stat.S_IMODE(root.lstat().st_mode) == 0o700


def test_a_temporary_folder_that_can_hold_nothing_private_is_passed_over(stand_in, monkeypatch):
    """As on a file server that gives new folders an owner or a mode of its own."""
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setattr(folders, "_OTHER_TEMPORARY_FOLDERS", [stand_in.parents[1]])
    mkdir = os.mkdir

    def opening(path, *arguments):
        mkdir(path, *arguments)
        if (made := Path(path)).parent == stand_in.parent:
            made.chmod(0o777)

    monkeypatch.setattr(os, "mkdir", opening)
    assert folders.writable_root() == stand_in.parents[1] / stand_in.name
    assert list(stand_in.parent.iterdir()) == [stand_in]


@pytest.mark.parametrize("through_link", [False, True])
def test_nothing_that_others_could_write_is_read_unless_the_cache_is_named(
    home, stand_in, tiny, monkeypatch, capsys, through_link
):
    root, recipe = home / ".cache/opkiln", tiny()
    library = obtain(recipe).library
    trials.remembered(KEY, lambda _: "stored")
    note = root / "compilers" / f"{KEY}.json"
    way = [library, library.with_name("manifest.json"), *library.parents[:6], note, note.parent]
    way += [root / name for name in ("parts", "verdicts", "building")]
    if through_link:
        (far := home.with_name("far")).mkdir(0o755)
        library.parents[1].symlink_to(library.parents[1].rename(far / "moved"))
        way = [far, far / "moved"]
    for path in way:
        folders._exposed.clear()
        assert obtain(recipe).library == library
        mode = path.stat().st_mode
        path.chmod(mode | stat.S_IWOTH)
        assert path == note or obtain(recipe).folder.is_relative_to(stand_in), path
        assert trials.remembered(KEY, lambda _: "asked") == "asked"
        assert f"the cache {root} is not used, as any user may write to {path}, so" in capsys.readouterr().err
        with monkeypatch.context() as named:
            named.setenv("OPKILN_CACHE_DIR", str(root))
            assert obtain(recipe).library == library
            assert trials.remembered(KEY, lambda _: "asked") == "stored"
        path.chmod(mode)


def test_another_users_folder_is_exposed(home, monkeypatch):
    assert exposure.of(home) is None
    if os.geteuid() == 0:
        os.chown(home, STRANGER, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
    assert "belongs to user" in exposure.of(home / ".cache")


def test_a_sticky_folder_may_lie_above_the_cache_but_not_be_it(home):
    home.chmod(0o1777)
    assert exposure.of(home / "opkiln") is None
    assert exposure.of(home) == f"any user may write to {home}"


def test_only_a_private_group_may_write(home, monkeypatch):
    home.chmod(0o775)
    monkeypatch.setattr(exposure, "_is_private_group", exposure._is_private_group.__wrapped__)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ada", pw_gid=home.stat().st_gid))
    for name, members, is_safe in [("users", [], False), ("ada", ["bob"], False), ("ada", [], True)]:
        monkeypatch.setattr(grp, "getgrgid", lambda _, n=name, m=members: SimpleNamespace(gr_name=n, gr_mem=m))
        assert (exposure.of(home) is None) == is_safe
    rules = [(1, 7, -1), (2, 7, os.getuid()), (4, 5, -1), (16, 7, -1), (32, 5, -1)]  # one names a user
    try:
        os.setxattr(home, "system.posix_acl_access", b"\2\0\0\0" + b"".join(struct.pack("<HHi", *r) for r in rules))
    except OSError:
        return  # this file system has no access lists
    assert "other users of group" in exposure.of(home)


@pytest.mark.parametrize("umask", [0o002, 0])
def test_any_umask_gives_a_cache_that_serves_and_only_a_named_one_is_shared(home, tiny, monkeypatch, capsys, umask):
    recipe, usual = tiny(), os.umask(umask)
    try:
        entry = obtain(recipe)
        assert obtain(recipe) == entry and entry.folder.is_relative_to(home)
        assert [trials.remembered(KEY, lambda _, n=n: n) for n in (1, 2)] == [1, 1]
        assert not [each for each in home.rglob("*") if each.stat().st_mode & 0o022]
        monkeypatch.setenv("OPKILN_CACHE_DIR", str(home / "shared"))
        assert obtain(recipe).folder.parent.stat().st_mode & stat.S_IWGRP
    finally:
        os.umask(usual)
    assert "new kernels go to" not in capsys.readouterr().err


def test_a_user_with_no_passwd_entry_is_served_by_a_read_only_cache(sandbox):
    sandbox.run()
    sandbox.launcher = unshared(f"--map-user={STRANGER}", f"--map-group={STRANGER}")
    private = sandbox.folder / f"opkiln-{STRANGER}"
    sandbox.environment |= {"HOME": None, "XDG_CACHE_HOME": None, "TMPDIR": sandbox.folder}
    subprocess.run(["chmod", "-R", "a-w", sandbox.cache], check=True)
    assert sandbox.run() == ""
    assert f"cannot be written, so new kernels go to {private}." in sandbox.run("twice(np.ones(1, np.float16))")
    assert f"no home folder, so new kernels go to {private}." in sandbox.run(OPKILN_CACHE_DIR=None)
    subprocess.run(["chmod", "-R", "u+w", sandbox.cache], check=True)


def test_a_compiler_that_may_be_run_but_not_read_builds(sandbox):
    launcher = Path(shutil.copy(shutil.which("env"), sandbox.folder))
    launcher.chmod(0o111)
    if os.access(launcher, os.R_OK):
        sandbox.launcher = unshared(f"--map-user={STRANGER}", f"--map-group={STRANGER}")
    assert "built twice" in sandbox.run(CC=f"'{launcher}' '{sandbox.compiler}'")


def test_a_cache_on_a_noexec_mount_serves_and_new_kernels_go_elsewhere(sandbox):
    sandbox.run()
    sandbox.launcher = without_programs(sandbox.cache)
    output = sandbox.run("use(); print('served'); twice(np.ones(1, np.float16))", TMPDIR=sandbox.folder)
    assert "served\n" in output and f"is mounted noexec, so new kernels go to {sandbox.folder}/opkiln-0." in output
    assert sandbox.compiles() == 2


def test_a_disk_that_is_really_full_gives_a_clear_error_and_can_be_cleared(sandbox):
    sandbox.cache.mkdir()
    sandbox.launcher = mounting("-t", "tmpfs", "-o", "size=2m,nr_inodes=200", "none", sandbox.cache)
    code = """
        import contextlib, glob, itertools, opkiln._cli
        use()
        with contextlib.suppress(OSError):
            for number in itertools.count():
                os.mkdir(f"cache/{number}")
        try:
            twice(np.ones(1, np.float16))
        except opkiln.BuildError as error:
            print(error)
        assert opkiln._cli.main(["cache", "clear"]) == 0 and not glob.glob("cache/*/*")
    """
    assert f"Check the space and permissions of {sandbox.cache}" in sandbox.run(code)
