"""The real ccache, distcc and sccache. The two servers are the tests' own, on the loopback interface."""

import contextlib
import os
import shutil
import socket
import subprocess

import numpy as np
import pytest

import opkiln
from opkiln import lang as kl
from processes import wait_until

pytestmark = pytest.mark.extensions


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def build(tree, monkeypatch):
    """Builds a C and a C++ file through a launcher, each time with an empty opkiln cache."""
    tree.write("late/n.h", "#define N 1")
    tree.write("a.c", "#include <n.h>\nint a(void) { return N; }")
    tree.write("b.cpp", 'extern "C" int b() { return 10; }')
    (tree.folder / "early").mkdir()

    def run(launcher, is_cold=True):
        monkeypatch.setenv("CC", f"{launcher} gcc")
        monkeypatch.setenv("CXX", f"{launcher} g++")
        if is_cold:
            shutil.rmtree(tree.sandbox.cache, ignore_errors=True)
        library = opkiln.load_sources("ab", ["a.c", "b.cpp"], include_dirs=["early", "late"])
        return library.a() + library.b()

    return run


def follows_headers(tree, build, launcher):
    tree.write("late/n.h", "#define N 2")
    assert build(launcher, is_cold=False) == 12
    tree.write("early/n.h", "#define N 3")
    assert build(launcher, is_cold=False) == 13


@pytest.mark.parametrize("has_base_dir", [False, True])
def test_ccache(tree, build, monkeypatch, has_base_dir):
    def counts():
        found = dict(line.split("\t") for line in output("ccache", "--print-stats").splitlines())
        return int(found["direct_cache_hit"]) + int(found["preprocessed_cache_hit"]), int(found["cache_miss"])

    monkeypatch.setenv("CCACHE_DIR", str(tree.folder / "../ccache"))
    if has_base_dir:
        monkeypatch.setenv("CCACHE_BASEDIR", str(tree.folder))
    monkeypatch.setenv("CCACHE_SLOPPINESS", "include_file_ctime,include_file_mtime")  # it distrusts new files
    assert (build("ccache"), counts()) == (11, (0, 2))
    assert (build("ccache"), counts()) == (11, (2, 2))
    follows_headers(tree, build, "ccache")
    entries = sorted(tree.sandbox.cache.glob("entries/*/*"))
    assert build("", is_cold=False) == 13
    assert sorted(tree.sandbox.cache.glob("entries/*/*")) == entries


def test_a_missing_launcher_is_named(build):
    with pytest.raises(opkiln.SettingError, match="begins with /no/ccache, which was not found"):
        build("/no/ccache")


def test_distcc(tree, build, monkeypatch):
    port, log = free_port(), tree.write("../distccd.log", "")
    allowed = tree.write("../compilers", "".join(f"{shutil.which(name)}\n" for name in ("gcc", "g++")))
    options = f"--daemon --no-detach --log-stderr --log-level info --listen 127.0.0.1 --allow 127.0.0.1 --port {port}"
    with log.open("w") as errors, allowed.open() as listed:
        # Run as root, it becomes another user, who cannot reach the test's folders.
        environment = os.environ | {"DISTCC_CMDLIST": "/dev/stdin", "TMPDIR": "/tmp"}
        server = subprocess.Popen(["distccd", *options.split()], stdin=listed, stderr=errors, env=environment)
    try:
        wait_until(lambda: "listening on" in log.read_text() or server.poll() is not None)
        for name, value in {"HOSTS": f"127.0.0.1:{port}", "FALLBACK": "0", "DIR": str(tree.folder)}.items():
            monkeypatch.setenv(f"DISTCC_{name}", value)
        assert build("distcc") == 11
        wait_until(lambda: log.read_text().count("COMPILE_OK") == 2)
        follows_headers(tree, build, "distcc")
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def sccache(tree, monkeypatch):
    """The first compile starts its server."""
    monkeypatch.setenv("SCCACHE_SERVER_PORT", str(free_port()))
    monkeypatch.setenv("SCCACHE_DIR", str(tree.folder / "../sccache"))
    monkeypatch.setenv("SCCACHE_IDLE_TIMEOUT", "120")
    yield
    with contextlib.suppress(subprocess.CalledProcessError):
        output("sccache", "--stop-server")


def test_sccache(tree, build, sccache):
    def hits():
        return next(int(line.split()[-1]) for line in output("sccache", "-s").splitlines() if "Cache hits" in line)

    assert (build("sccache"), hits()) == (11, 0)
    assert (build("sccache"), hits()) == (11, 2)
    follows_headers(tree, build, "sccache")


@pytest.mark.parametrize("launcher", ["ccache", "sccache"])
def test_generated_ops_build_through_a_launcher_too(tree, sccache, monkeypatch, launcher):
    @opkiln.op(standard=[{"x": kl.float32}])
    def twice(x: kl.Tensor):
        return kl.stop_gradient(x + x)

    monkeypatch.setenv("CCACHE_DIR", str(tree.folder / "../ccache"))
    monkeypatch.setenv("CC", f"{launcher} gcc")
    assert twice(np.ones(2, np.float32)).tolist() == [2, 2]
