"""Bad days: broken compilers, signals, full disks, and a cache that changes under a build."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

import opkiln
from namespaces import without_programs
from processes import is_running, wait_until

LOAD = """
def load():
    library = opkiln.load_sources("ab", ["project/a.c", "project/b.c"])
    assert library.a() + library.b() == 3
"""


@pytest.fixture
def builder(tree):
    tree.write("a.h", "#include <stdint.h>\n#define A 1")
    tree.write("a.c", '#include "a.h"\nint a(void) { return A; }')
    tree.write("b.c", "int b(void) { return 2; }")
    return opkiln.SourceBuilder("ab", ["a.c", "b.c"])


def value(builder):
    library = builder.load()
    return library.a() + library.b()


def leftovers(tree):
    return list(tree.sandbox.cache.glob("building/*"))


@pytest.mark.parametrize("fault", ["works", "does nothing", "ENOLCK", "ESTALE"])
def test_eight_cold_loads(tree, builder, fault):
    assert builder.is_compatible()
    if fault != "works":  # nobody finishes before a second build has begun
        calls = tree.sandbox.folder / "calls"
        tree.sandbox.before_compiling(f"until [ $(grep -c 'a.c -o' {calls}) -gt 1 ]; do sleep 0.05; done", "a.c -o")
    forking = f"""{LOAD}
import errno, fcntl, multiprocessing
import opkiln._build.locking, opkiln._sources.builder
def flock(*_):
    if {fault!r} != "does nothing":
        raise OSError(getattr(errno, {fault!r}), "no locks here")
if {fault!r} != "works":
    fcntl.flock = flock
children = [multiprocessing.get_context("fork").Process(target=load) for _ in range(8)]
for each in children:
    each.start()
for each in children:
    each.join()
assert [each.exitcode for each in children] == [0] * 8
"""
    said = tree.sandbox.run(forking)
    assert (tree.compiled().count("a.c") == 1) == (fault == "works")
    assert ("building again" in said, leftovers(tree)) == (False, [])


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_waiter_names_the_holder_and_goes_on_after_its_stop_or_ctrl_c(tree, builder, is_stopped):
    held = tree.sandbox.folder / "held"
    waiting = f"for _ in $(seq 2400); do [ -e {held} ] && sleep 0.1 || break; done"
    tree.sandbox.before_compiling(f"[ -e {held} ] || {{ echo $$ > {held}; {waiting}; }}", "a.c -o")
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    holder = tree.sandbox.start(f"{LOAD}\nload()", heeding)
    compiler = int(wait_until(lambda: held.exists() and held.read_text()))
    waiter = tree.sandbox.start(f"{LOAD}\nload()")
    wait_until(lambda: f"waiting for process {holder.pid} " in waiter.output)
    if is_stopped:
        holder.popen.send_signal(signal.SIGSTOP)
        assert re.search(f"process {holder.pid} on .* seems stuck on ab .*built ab", waiter.finish(), re.DOTALL)
        held.unlink()
        holder.popen.send_signal(signal.SIGCONT)
        holder.finish()
    else:
        holder.popen.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in holder.finish(-signal.SIGINT)
        waiter.finish()
    wait_until(lambda: not is_running(compiler))
    assert leftovers(tree) == []


@pytest.mark.parametrize(
    ("shell", "matching", "words"),
    [
        ("echo 'gcc: fatal error: cannot execute cc1' >&2; exit 1", "trial.so", "cannot execute cc1"),
        ("printf '\\377\\376 ld: cannot find crti.o\\n' >&2; exit 1", "-shared", "cannot find crti.o"),
        ("exit 0", "-shared", "writes no library"),
    ],
)
def test_a_compiler_that_only_answers_is_refused_alike_by_reason_and_load(tree, builder, shell, matching, words):
    tree.sandbox.before_compiling(shell, matching)
    with pytest.raises(opkiln.SettingError, match=words) as raised:
        builder.load()
    assert (builder.is_compatible(), builder.reason) == (False, str(raised.value))


@pytest.mark.parametrize("death", ["kill -9 $$", "exit 137"])
def test_a_killed_compiler_is_recognised_and_its_half_object_is_not_kept(tree, builder, monkeypatch, death):
    tree.sandbox.before_compiling(f"echo half > object0.o; {death}", "a.c -o")
    with pytest.raises(opkiln.BuildError, match=r"killed .*MAX_JOBS=1"):
        builder.load()
    tree.sandbox.before_compiling("")
    for jobs in ("0", "many"):
        monkeypatch.setenv("MAX_JOBS", jobs)
        with pytest.raises(opkiln.SettingError, match="MAX_JOBS") as raised:
            builder.load()
        assert builder.reason == str(raised.value)
    monkeypatch.setenv("MAX_JOBS", "")
    assert value(builder) == 3


def test_a_build_log_that_the_disk_cut_short(tree, builder):
    cut = "printf '1\\t2' >> .ninja_log; echo 'ld: No space left on device' >&2; exit 1"
    tree.sandbox.before_compiling(cut, "-o library.so")
    with pytest.raises(opkiln.BuildError, match="no room to write"):
        builder.load()


def test_a_full_disk_leaves_nothing_partial(tree, builder):
    assert builder.is_compatible()
    limited = f"""{LOAD}
import resource
hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
for limit in (0, 100, 1000, 4000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    try:
        load()
    except opkiln.BuildError as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        print(repr(error), flush=True)
"""
    assert tree.sandbox.run(limited).count("Check the space") == 4
    assert leftovers(tree) + list(tree.sandbox.cache.glob("entries/*/*")) == []
    assert value(builder) == 3


@pytest.mark.parametrize("pattern", ["entries/*/*/library.so", "entries/*/*/manifest.json", "parts/*/*/part.json"])
def test_a_truncated_file_is_made_again(tree, builder, pattern):
    builder.build()
    for file in tree.sandbox.cache.glob(pattern):
        file.chmod(0o644)
        os.truncate(file, file.stat().st_size // 2)
    if pattern.startswith("parts"):
        shutil.rmtree(tree.sandbox.cache / "entries")
    tree.calls()
    assert value(builder) == 3
    assert sum("-o library.so" in line for line in tree.calls()) == 1


@pytest.mark.parametrize(
    "harm",
    [
        "for part in $OPKILN_CACHE_DIR/parts/*/*/part; do [ ! -e $part ] || : > $part; done",
        "rm -rf $OPKILN_CACHE_DIR/parts",
        f"{shlex.quote(sys.executable)} -m opkiln cache clear",
    ],
    ids=["emptied", "removed", "cleared"],
)
def test_objects_that_are_harmed_at_every_link(tree, builder, harm):
    """A linker takes an empty object for a script that asks for nothing, and succeeds."""
    builder.build()
    tree.write("b.c", "int b(void) { return 20; }")
    tree.sandbox.before_compiling(harm, "-o library.so")
    assert value(builder) == 21
    assert leftovers(tree) == []


def test_a_cache_that_cannot_be_written_still_serves(tree, builder, monkeypatch):
    tree.write("n.c", "int n;")
    subprocess.run(["gcc", "-fPIC", "-c", "n.c"], check=True)
    linking = opkiln.SourceBuilder("ab", ["a.c", "b.c"], ldflags=["n.o"])
    library = linking.build()
    (tree.folder / "n.o").touch()

    def nowhere():
        raise opkiln.BuildError("there is no folder to build in.")

    monkeypatch.setattr("opkiln._build.folders.private_folder", nowhere)
    assert linking.build() == library


def test_a_cache_on_a_noexec_mount_serves_and_new_libraries_go_elsewhere(tree, builder):
    tree.write("lib/used.c", "int used(void) { return 2; }")
    subprocess.run(["gcc", "-shared", "used.c", "-o", "libused.so", "-Wl,-soname,libused.so"], cwd="lib", check=True)
    tree.write("c.c", "int used(void);\nint c(void) { return used(); }")
    opkiln.SourceBuilder("c", "c.c", ldflags=["-Llib", "-lused"]).build()
    tree.calls()
    tree.sandbox.launcher = without_programs(tree.sandbox.cache)
    needing = 'assert opkiln.load_sources("c", "project/c.c", ldflags=["-Lproject/lib", "-lused"]).c() == 2'
    said = tree.sandbox.run(f"{LOAD}\n{needing}\nload()", TMPDIR=tree.sandbox.folder)
    assert f"is mounted noexec, so new kernels go to {tree.sandbox.folder}/opkiln-0." in said
    assert tree.compiled() == ["a.c", "b.c"]


def test_a_bare_environment_builds_with_one_line_said(tree, builder):
    """No PATH, so no activated environment; no UTF-8; and a folder that ASCII cannot name."""
    folder = shutil.copytree(tree.folder, tree.sandbox.folder / "内 核/project").parent
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0, "PATH": "", "FOLDER": folder}
    said = tree.sandbox.run(f"{LOAD}\nos.chdir(os.environ['FOLDER'])\nload()\nload()", **ascii_only)
    assert re.fullmatch(r"opkiln: built ab for cpu .*\n", said)
    tree.calls()
    assert (value(builder), tree.calls()) == (3, [])


def test_a_users_fast_maths_leaves_the_processs_subnormals_alone(tree, builder):
    """Given that flag when it links, gcc before 13 adds code that flushes them to zero."""
    loading = 'opkiln.load_sources("b", "project/b.c", cflags=["-ffast-math"])'
    assert tree.sandbox.run(f"{loading}\nprint(float('5e-324') * float('1'))").endswith("\n5e-324\n")


def test_a_library_from_a_newer_processor_is_never_loaded(tree, builder, monkeypatch):
    from opkiln.builders.cpu import targets

    monkeypatch.setenv("CC", f"{tree.sandbox.compiler} -march=native")
    builder.build()
    monkeypatch.setattr("opkiln._sources.tools._processor", lambda: ["an older one"])
    monkeypatch.setenv("OPKILN_JIT", "0")
    assert "OPKILN_JIT=0" in builder.reason
    monkeypatch.setenv("CC", str(tree.sandbox.compiler))
    monkeypatch.delenv("OPKILN_JIT")
    best = opkiln.SourceBuilder("ab", ["a.c", "b.c"], target=builder.target)
    best.build()
    monkeypatch.setattr(targets, "runnable", lambda: ["an older one"])
    with pytest.raises(opkiln.BuildError, match="this CPU cannot run"):
        best.load()


def test_with_no_compiler_a_library_for_an_older_processor_serves(tree, builder, monkeypatch):
    library = opkiln.SourceBuilder("ab", ["a.c", "b.c"], target="baseline").build()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert (value(builder), builder.build()) == (3, library)


def test_a_compiler_that_is_replaced_behind_its_wrapper(tree, builder, monkeypatch):
    monkeypatch.setenv("CC", str(tree.script("../outer", f'exec {tree.sandbox.compiler} "$@"')))
    builder.build()
    tree.calls()
    with tree.sandbox.compiler.open("a") as script:
        script.write("# another release\n")
    assert (value(builder), tree.compiled()) == (3, ["a.c", "b.c"])


def test_a_loaded_library_outlives_the_truncation_of_its_file(tree, builder):
    loading = 'library = opkiln.load_sources("ab", ["project/a.c", "project/b.c"])'
    assert tree.sandbox.run(f"{loading}\nos.truncate(library.__file__, 0)\nprint(library.b())").endswith("\n2\n")


def test_a_part_that_others_could_have_written_is_not_linked(tree, builder, monkeypatch):
    monkeypatch.delenv("OPKILN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tree.sandbox.folder / "home"))
    monkeypatch.setenv("TMPDIR", str(tree.sandbox.folder))
    builder.build()
    for part in tree.sandbox.folder.glob("home/opkiln/parts/*/*/part"):
        part.chmod(0o666)
    shutil.rmtree(tree.sandbox.folder / "home/opkiln/entries")
    tree.calls()
    assert "new kernels go to" in tree.sandbox.run(f"{LOAD}\nload()", OPKILN_CACHE_DIR=None)
    assert tree.compiled() == ["a.c", "b.c"]


def test_a_search_folder_that_appears_later(tree, builder, monkeypatch):
    monkeypatch.setenv("CPATH", str(tree.sandbox.folder / "later"))
    assert value(builder) == 3
    tree.write("../later/stdint.h", "#include_next <stdint.h>")
    tree.calls()
    assert (value(builder), tree.compiled().count("a.c")) == (3, 1)


def test_a_link_to_a_header_that_is_turned_during_the_build(tree, builder):
    header = tree.folder / "a.h"
    header.rename("one.h")
    header.symlink_to("one.h")
    tree.write("five.h", "#define A 5")
    turn = f"[ $(readlink {header}) = five.h ] || ln -sf five.h {header}"
    tree.sandbox.before_compiling(turn, "-o library.so")
    assert value(builder) == 7


def test_a_library_with_only_a_versioned_name_is_found_and_an_unused_one_is_left_out(tree, monkeypatch):
    for name in ("used", "unused"):
        tree.write(f"lib64/{name}.c", f"int {name}(void) {{ return 7; }}")
        link = f"gcc -shared -fPIC {name}.c -o lib{name}.so.3 -Wl,-soname,lib{name}.so.3"
        subprocess.run(link.split(), cwd="lib64", check=True)
    tree.write("a.c", "int used(void);\nint a(void) { return used(); }")
    monkeypatch.setenv("CC", f"{tree.sandbox.compiler} -Wl,--no-as-needed")  # as clang and some gccs have it
    builder = opkiln.SourceBuilder("a", "a.c", ldflags=["-Llib64", "-lused", "-lunused"])
    assert b"libunused" not in builder.build().read_bytes()
    assert builder.load().a() == 7


def test_a_library_uses_its_own_functions_and_data(tree):
    """The C library has a function `nice`, and by default g++ shares `table` among all libraries of a process."""
    tree.write("nice.c", "int nice(int x) { return x + 100; }")
    for number in (1, 2):
        tree.write(
            "a.cpp",
            f"""
            inline volatile int table[] = {{{number}}};
            extern "C" int nice(int);
            extern "C" int first() {{ return table[0]; }}
            extern "C" int second() {{ return nice(0); }}
            """,
        )
        library = opkiln.load_sources("own", ["a.cpp", "nice.c"])
        assert (library.first(), library.second()) == (number, 100)
