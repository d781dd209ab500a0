import os
import shutil
import signal
import subprocess

import pytest

import opkiln
from opkiln import _cli
from processes import wait_until

LOAD = """
sources, folders = ["project/src/a.c", "project/src/b.c"], ["project/early", "project/late"]
library = opkiln.load_sources("ab", sources, include_dirs=folders)
print("value", library.a() + library.b())
"""


@pytest.fixture
def project(tree):
    tree.write("src/a.c", '#include "outer.h"\nint a(void) { return INNER; }')
    tree.write("src/b.c", "#include <stdint.h>\nint b(void) { return 100; }")
    tree.write("late/outer.h", '#include "deep/middle.h"')
    tree.write("late/deep/middle.h", '#include "inner.h"')
    tree.write("late/inner.h", "#define INNER 1")
    (tree.folder / "early").mkdir()
    return tree


def builder(**options):
    return opkiln.SourceBuilder("ab", ["src/a.c", "src/b.c"], include_dirs=["early", "late"], **options)


def value(**options):
    library = builder(**options).load()
    return library.a() + library.b()


@pytest.fixture
def built(project):
    assert (value(), project.compiled()) == (101, ["a.c", "b.c"])
    return project


def test_only_the_changed_file_compiles_and_an_undone_change_costs_nothing(built):
    before = (built.folder / "src/b.c").read_text()
    built.write("src/b.c", "int b(void) { return 200; }")
    assert (value(), built.compiled()) == (201, ["b.c"])
    built.write("src/b.c", before)
    assert (value(), built.calls()) == (101, [])


def test_a_nested_header_edited_with_its_size_and_time_kept(built):
    header = built.folder / "late/inner.h"
    status = header.stat()
    header.write_text("#define INNER 2")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (value(), built.compiled()) == (102, ["a.c"])
    header.write_text("#define INNER 1")
    assert (value(), built.calls()) == (101, [])


@pytest.mark.parametrize("name", ["early/inner.h", "src/outer.h", "late/deep/inner.h"])
def test_a_new_header_earlier_on_the_path(built, name):
    built.write(name, "#define INNER 3")
    assert (value(), built.compiled()) == (103, ["a.c"])


def test_a_new_header_before_a_system_one(built):
    built.write("early/stdint.h", "#error hidden")
    with pytest.raises(opkiln.BuildError, match="#error hidden"):
        value()


def test_a_system_header_and_one_that_is_only_asked_about(tree, monkeypatch):
    monkeypatch.setenv("C_INCLUDE_PATH", str(tree.write("../system/n.h", "#define N 1").parent))
    tree.write("a.c", '#include <n.h>\n#if __has_include("m.h")\n#define N 9\n#endif\nint a(void) { return N; }')
    assert opkiln.load_sources("a", "a.c").a() == 1
    tree.write("../system/n.h", "#define N 2")
    assert opkiln.load_sources("a", "a.c").a() == 2
    tree.write("m.h", "")
    assert opkiln.load_sources("a", "a.c").a() == 9


def test_a_replaced_compiler_and_changed_flags(built):
    with built.sandbox.compiler.open("a") as script:
        script.write("# another release\n")
    assert (value(), built.compiled()) == (101, ["a.c", "b.c"])
    assert (value(cflags=["-O1"]), built.compiled()) == (101, ["a.c", "b.c"])


def test_a_changed_archive_is_linked_again(tree):
    tree.write("a.c", "int n(void);\nint a(void) { return n(); }")
    for n in (1, 2):
        tree.write("n.c", f"int n(void) {{ return {n}; }}")
        subprocess.run("gcc -fPIC -c n.c && ar rc libn.a n.o", shell=True, check=True)
        assert opkiln.load_sources("a", "a.c", ldflags=["-L.", "-ln"]).a() == n
    assert tree.compiled() == ["a.c"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("late/inner.h", "#define INNER 5"),
        ("early/inner.h", "#define INNER 5"),
        ("src/a.c", "int a(void) { return 5; }"),
    ],
)
def test_an_edit_during_the_build(project, name, text):
    file, once = project.folder / name, project.folder / "../once"
    project.sandbox.before_compiling(f"[ -e {once} ] || {{ touch {once}; echo '{text}' > {file}; }}", "-o library.so")
    assert value() == 105
    project.calls()
    assert (value(), project.calls()) == (105, [])


def test_endless_edits_end_in_an_error(project):
    project.sandbox.before_compiling(f"echo >> {project.folder}/late/inner.h", "-o library.so")
    with pytest.raises(opkiln.BuildError, match=r"inner\.h changed while ab was being built"):
        value()
    assert not list(project.sandbox.cache.glob("entries/*/*"))


def test_touching_and_moving_rebuild_nothing_and_start_no_process(built, tmp_path, monkeypatch):
    moved = shutil.copytree(built.folder, tmp_path / "else/where", copy_function=shutil.copyfile)
    monkeypatch.chdir(moved)
    shutil.rmtree(built.folder)
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(built.sandbox.cache.rename(tmp_path / "other-cache")))
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", None)
        assert builder().build().is_relative_to(tmp_path / "other-cache")
    (moved / "src/b.c").write_text("int b(void) { return 300; }")
    assert (value(), built.compiled()) == (301, ["b.c"])


def test_with_no_compiler_a_cached_library_serves_unless_a_header_has_changed(built, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert value() == 101
    built.write("late/inner.h", "#define INNER 2")
    with pytest.raises(opkiln.BuildError, match="no working C compiler"):
        value()


def test_a_failed_build_keeps_the_objects_that_compiled(project, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    project.write("src/b.c", "int b(void) { return oops; }")
    with pytest.raises(opkiln.BuildError, match=r"ab for cpu \(.*src/b\.c:1:.*oops.*\nThe log is /"):
        value()
    project.write("src/b.c", "int b(void) { return 0; }")
    project.calls()
    assert (value(), project.compiled()) == (1, ["b.c"])


def test_a_damaged_object_is_compiled_again_and_objects_are_pruned(built):
    for part in built.sandbox.cache.glob("parts/*/*/part"):
        part.write_bytes(bytes(part.stat().st_size))
    built.write("src/b.c", "int b(void) { return 0; }")
    assert (value(), built.compiled()) == (1, ["a.c", "b.c"])
    old, *recent = built.sandbox.cache.glob("parts/*/*")
    os.utime(old, (0, 0))
    assert _cli.main(["cache", "prune"]) == 0
    assert sorted(built.sandbox.cache.glob("parts/*/*")) == sorted(recent)
    assert _cli.main(["cache", "clear"]) == 0
    assert not list(built.sandbox.cache.glob("parts/*"))


def test_native_code_is_keyed_on_the_processor(project, monkeypatch):
    keys = set()
    for model in ("old", "new"):
        monkeypatch.setattr("opkiln._sources.tools._processor", lambda model=model: [model])
        keys |= {(flag, builder(cflags=[flag])._recipe().op_key) for flag in ("-march=native", "-O3")}
    assert sorted(flag for flag, _ in keys) == ["-O3", "-march=native", "-march=native"]


def test_four_processes_get_one_error_and_then_share_one_compile(project):
    project.write("late/inner.h", "#define INNER oops")
    retrying = f"""
import time
try:
    exec({LOAD!r})
except opkiln.BuildError as error:
    print(repr(error), flush=True)
while not os.path.exists("mended"):
    time.sleep(0.02)
{LOAD}"""
    processes = [project.sandbox.start(retrying, PYTHONHASHSEED=seed) for seed in range(4)]

    def error_of(process):
        return wait_until(lambda: [line for line in process.output.splitlines() if line.startswith("BuildError")])[0]

    [error] = set(map(error_of, processes))
    assert "inner.h:1:15: error: 'oops' undeclared" in error
    project.write("late/inner.h", "#define INNER 7")
    project.calls()
    project.write("../mended", "")
    assert all("value 107" in each.finish() for each in processes)
    assert project.compiled().count("a.c") == 1


def test_a_build_killed_while_it_writes_an_object_leaves_nothing_harmful(project):
    started = project.folder / "../started"
    project.sandbox.before_compiling(f"echo half > object0.o; touch {started}; sleep 60", "a.c -o")
    process = project.sandbox.start(LOAD)
    wait_until(started.exists)
    process.popen.send_signal(signal.SIGKILL)
    process.finish(-signal.SIGKILL)
    project.sandbox.before_compiling("")
    assert value() == 101


def archive(folder, number):
    (folder / "g.c").write_text(f"int g(void) {{ return {number}; }}")
    subprocess.run("gcc -fPIC -c g.c && ar rcs libg.a g.o", shell=True, cwd=folder, check=True)
    return folder / "libg.a"


@pytest.mark.parametrize("flag", ["{}", "-Wl,--whole-archive,{},--no-whole-archive"])
def test_a_changed_archive_is_never_served_stale(tree, monkeypatch, flag):
    tree.write("h.c", "int g(void); int h(void) { return g(); }")

    def load(number):
        return opkiln.load_sources("h", ["h.c"], ldflags=[flag.format(archive(tree.folder, number))])

    assert [load(1).h(), load(2).h()] == [1, 2]
    monkeypatch.setenv("OPKILN_JIT", "0")
    with pytest.raises(opkiln.BuildError, match="OPKILN_JIT=0"):
        load(3)


def test_a_response_file_and_a_header_named_by_its_full_path_are_tracked(tree, tmp_path_factory, monkeypatch):
    header = tmp_path_factory.mktemp("outside") / "far.h"
    header.write_text("#define FAR 10")
    tree.write("v.c", f'#include "{header}"\nint v(void) {{ return FAR + NEAR; }}')
    for number in (1, 2):
        tree.write("options", f"-DNEAR={number}")
        assert opkiln.load_sources("v", ["v.c"], cflags=["@options"]).v() == 10 + number
    header.write_text("#define FAR 20")
    monkeypatch.setenv("OPKILN_JIT", "0")
    with pytest.raises(opkiln.BuildError, match="OPKILN_JIT=0"):
        opkiln.load_sources("v", ["v.c"], cflags=["@options"])


def test_the_report_knows_of_a_failed_build(tree, capsys):
    tree.write("bad.c", "int x(void) { return oops; }")
    tree.write("broken_package.py", "import opkiln\nbad = opkiln.SourceBuilder('bad', ['bad.c'])")
    assert _cli.main(["build", "broken_package:bad"]) == 1
    assert _cli.main(["report", "--backend", "cpu", "--require", "broken_package:bad"]) == 1
    assert "its last build failed" in capsys.readouterr().out
