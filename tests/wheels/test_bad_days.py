"""`opkiln wheel` and `opkiln export` when they are killed, run out of room, or meet odd folders."""

import json
import os
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from opkiln._build import output
from opkiln._errors import BuildError
from processes import PRELUDE, Sandbox, is_running, wait_until

COMMANDS = ("wheel", "export")


@pytest.fixture
def sandbox(tmp_path):
    made = Sandbox(tmp_path)
    (tmp_path / "tmp").mkdir()
    made.environment["TMPDIR"] = tmp_path / "tmp"
    yield made
    made.close()


def script(command, out="out"):
    arguments = [command, "__main__:twice", "--backend", "cpu", "--target", "baseline", "--out", out]
    return f"from opkiln._cli import main\nsys.exit(main({arguments!a}))"


def contents(folder):
    return {str(each.relative_to(folder)): each.is_file() and each.read_bytes() for each in folder.rglob("*")}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_killed_or_failed_command_keeps_the_earlier_result(sandbox, command):
    out, marker = sandbox.folder / "out", sandbox.folder / "compiling"
    for rival in [sandbox.start(script(command)) for _ in range(2)]:
        rival.finish()
    earlier = contents(out)
    assert earlier and not [name for name in earlier if "partial" in name]

    sandbox.before_compiling(f"echo $$ >{marker}.new; mv {marker}.new {marker}; exec sleep 1000")
    for kind in (signal.SIGINT, signal.SIGKILL):
        process = sandbox.start(script(command), "import signal; signal.signal(2, signal.default_int_handler)")
        wait_until(marker.exists)
        compiler = int(marker.read_text())
        marker.unlink()
        os.kill(process.pid, kind)
        assert process.popen.wait() != 0
        if kind == signal.SIGINT:
            wait_until(lambda compiler=compiler: not is_running(compiler))
            assert not list(sandbox.cache.glob("building/*"))
        elif is_running(compiler):
            os.kill(compiler, signal.SIGKILL)

    for fault, words in ("ulimit -f 1", "There was no room to write"), ("exit 137", "the compiler was killed"):
        sandbox.before_compiling(fault)
        assert words in sandbox.start(script(command)).finish(1)
    assert contents(out) == earlier
    assert not list((sandbox.folder / "tmp").iterdir())


def test_files_that_cannot_all_be_written_replace_none(tmp_path):
    output.write(tmp_path, {"lib/a.so": b"old", "include/a.h": b"old"})
    (tmp_path / "in the way").mkdir()
    earlier, limit = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(BuildError, match="Is a directory"):
        output.write(tmp_path, {"lib/a.so": b"new", "in the way": b""})
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
    try:
        with pytest.raises(BuildError, match="File too large"):
            output.write(tmp_path, {"lib/a.so": b"new", "share/deep/a.c": b"new", "include/a.h": bytes(2000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert contents(tmp_path) == earlier


def test_what_a_kill_leaves_while_writing_is_hidden_and_later_removed(tmp_path):
    code = """
import os, pathlib, sys
from opkiln._build import output
sys.addaudithook(lambda event, arguments: event == "os.rename" and os.kill(os.getpid(), 9))
output.write(pathlib.Path(sys.argv[1]), {"a.whl": b"new"})
"""
    (tmp_path / "a.whl").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-Bc", code, tmp_path]).returncode == -9
    [left] = tmp_path.glob(".*")
    assert (tmp_path / "a.whl").read_bytes() == b"old"
    output.write(tmp_path, {"b.whl": b""})
    assert left.exists()  # it could be another command's
    os.utime(left, (0, 0))
    output.write(tmp_path, {"a.whl": b"new"})
    assert contents(tmp_path) == {"a.whl": b"new", "b.whl": b""}


def test_odd_folders_and_names_and_no_home(sandbox):
    odd = sandbox.folder / "工具 a=$b 'c\":d"
    odd.mkdir()
    (odd / "cc").symlink_to(sandbox.compiler)
    names = ["缩放", "偏移", '../../a*/"\n[b]']
    code = f"""
        from opkiln._cli import main
        for number, name in enumerate({names!a}):
            def function(x: kl.Tensor):
                return kl.stop_gradient(x * (number + 2))
            function.__name__ = name
            op = globals()[f"op{{number}}"] = opkiln.op(standard=[{{"x": kl.float32}}])(function)
            op.explain(np.ones(1, np.float32))
        ops = ["__main__:op0", "__main__:op1", "__main__:op2"]
    """
    building = f"""
        assert main(["wheel", *ops, "--target", "baseline", "--out", {str(odd)!a}]) == 0
        assert main(["export", ops[0], "--backend", "cpu", "--target", "baseline", "--out", {str(odd)!a}]) == 0
    """
    homeless = {"HOME": "/dev/null", "OPKILN_CACHE_DIR": None, "XDG_CACHE_HOME": None, "LC_ALL": "C"}
    sandbox.run(code + building, CC=odd / "cc", **homeless)
    subprocess.run(["sh", "-n", odd / "share/opkiln/opkiln_cpu/build.sh"], check=True)
    [wheel] = odd.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.isascii() and ".." not in name and "\n" not in name for name in archive.namelist())
        archive.extractall(odd / "site")
    manifest = json.loads(Path(odd, "site/opkiln_prebuilt/opkiln_prebuilt_cpu/manifest.json").read_bytes())
    assert [each["op"] for each in manifest["libraries"]][:3] == names
    using = """
        assert [op(np.ones(1, np.float32)) for op in (op0, op1, op2)] == [2, 3, 4]
        assert "libstdc++" not in subprocess.getoutput(f"ldd {shlex.quote(str(opkiln.get_builder(op0).build()))}")
    """
    before = f"import shlex, subprocess, sys; sys.path.append({str(odd / 'site')!a})"
    sandbox.run(code + using, before, OPKILN_JIT=0, **homeless)


@pytest.mark.wheels
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="aarch64 has one tier")
def test_a_wheel_runs_on_a_processor_older_than_its_builders(sandbox):
    sandbox.run('from opkiln._cli import main\nsys.exit(main(["wheel", "__main__:twice", "--out", "out"]))')
    with zipfile.ZipFile(next(sandbox.folder.glob("out/*.whl"))) as archive:
        archive.extractall(sandbox.folder / "site")
    code = f"{PRELUDE}\nuse()\nprint(opkiln.get_builder(twice).build())"
    # OpenBLAS would obey its variable, and not ask the processor.
    variables = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    variables |= {"PYTHONPATH": str(sandbox.folder / "site"), "OPKILN_JIT": "0"}
    said = subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", code], env=variables)
    assert said.endswith(b"/cpu/x86-64/twice.so\n")
