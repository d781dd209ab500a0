import shlex
import subprocess
from pathlib import Path

import pytest
from opkiln.builders.cpu import targets

from opkiln._build import templates
from remote_kernels import remote_builder

ON_ARM = targets.machine() == "aarch64"
ARM_GCC = "gcc" if ON_ARM else "aarch64-linux-gnu-gcc"
TIERS = {
    "baseline-gcc": ("x86-64", "gcc"),
    "baseline-clang": ("x86-64", "clang"),
    "avx2-gcc": ("avx2", "gcc"),
    "avx2-clang": ("avx2", "clang"),
    "16-lanes-gcc": ("neon" if ON_ARM else "avx2", "gcc -DOKL_LANES=16"),
    "16-lanes-clang": ("neon" if ON_ARM else "avx2", "clang -DOKL_LANES=16"),
    "avx512-gcc": ("avx512", "gcc"),
    "avx512-clang": ("avx512", "clang"),
    "neon-gcc": ("neon", ARM_GCC),
    "neon-clang": ("neon", "clang --target=aarch64-linux-gnu"),
}


@pytest.fixture(scope="module", params=TIERS)
def tier(request):
    """A target, with CC set to one of its compilers. Warnings fail the build."""
    target, compiler = TIERS[request.param]
    if ON_ARM and target != "neon":
        pytest.skip("x86-64 code is built on x86-64 hosts")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"{compiler} -Wall -Wextra -Werror")
        yield target, shlex.split(compiler)


def _emulator(target):
    if target == "x86-64":
        return ["qemu-x86_64", "-cpu", "qemu64"]  # it traps on whatever is newer than SSE3
    if target in targets.runnable():
        return []
    if target == "avx512":
        pytest.skip("this CPU has no AVX-512, and qemu does not emulate it")
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] if target == "neon" else ["qemu-x86_64", "-cpu", "max"]


@pytest.fixture(scope="module")
def server_command(tier, tmp_path_factory):
    target, compiler = tier
    emulator, folder = _emulator(target), tmp_path_factory.mktemp("server")
    (folder / "abi.h").write_text(templates.text("abi.h"))
    source = Path(__file__).with_name("server.c")
    subprocess.run([*compiler, "-I", folder, source, "-o", folder / "server", "-ldl"], check=True)
    return [*emulator, folder / "server"]


@pytest.fixture
def load(tier, server_command):
    """Turns an op, or its name, into a callable that runs the tier's kernels."""
    with subprocess.Popen(server_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield lambda op: remote_builder(op, tier[0], server).load()
