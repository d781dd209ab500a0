"""That each target's library holds its own instructions, and that an old CPU is given the right one."""

import json
import re
import subprocess
import sys

import pytest
from opkiln.builders.cpu import targets

import opkiln
from opkiln import lang as kl
from support import run_python

pytestmark = [
    pytest.mark.toolchains,
    pytest.mark.skipif(targets.machine() != "x86_64", reason="x86-64 code is built on x86-64 hosts"),
]

SWIGLU = """
import json
import numpy as np
import opkiln
from opkiln.ops import swiglu

x = np.linspace(-20, 20, 100_003, dtype=np.float32)
exact = x.astype(float) ** 2 / (1 + np.exp(-x.astype(float)))
np.testing.assert_allclose(swiglu(x, x), exact, rtol=1e-6)
print(json.dumps(opkiln.get_builder(swiglu).target))
"""


def on_nehalem():
    # NumPy's OpenBLAS may have been told of the real processor.
    command = ["qemu-x86_64", "-cpu", "Nehalem", "-E", "OPENBLAS_CORETYPE=Nehalem", sys.executable, "-c", SWIGLU]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def test_an_old_cpu_takes_the_baseline_from_a_cache_filled_on_a_newer_one(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    run_python(SWIGLU)
    opkiln.get_builder("swiglu", target="avx2").build()
    done = on_nehalem()
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == "x86-64"


def test_an_old_cpu_refuses_a_newer_target_instead_of_trapping(monkeypatch):
    monkeypatch.setenv("OPKILN_CPU_TARGET", "avx2")
    done = on_nehalem()
    assert done.returncode == 1
    assert "this CPU cannot run avx2 code, only: x86-64. Change OPKILN_CPU_TARGET" in done.stderr


def disassembly(library):
    return subprocess.run(["objdump", "-d", library], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(("target", "widest"), [("x86-64", "x"), ("avx2", "y"), ("avx512", "z")])
def test_the_widest_register_is_the_targets_own(monkeypatch, compiler, target, widest):
    monkeypatch.setenv("CC", f"{compiler} -Wall -Wextra -Werror")
    code = disassembly(opkiln.get_builder("swiglu", target=target).build())
    assert max(re.findall(r"%([xyz])mm\d", code)) == widest


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_each_line_of_avx512_assembly_is_assembled_at_full_width(monkeypatch, compiler):
    @opkiln.op(standard=[{"x": "float16", "y": "bfloat16", "signed": "int8", "unsigned": "uint8"}])
    def every_line(x: kl.Tensor, y: kl.Tensor, signed: kl.IntTensor, unsigned: kl.IntTensor):
        return kl.sqrt(x) + kl.floor(y) + kl.round(x) + kl.sigmoid(y) + signed + unsigned

    monkeypatch.setenv("CC", f"{compiler} -Wall -Wextra -Werror")
    code = disassembly(opkiln.get_builder(every_line, target="avx512").build())
    for instruction in (
        r"vcvtph2ps %ymm\d+,%zmm", r"vcvtps2ph \$0x0,%zmm\d+,%ymm", r"vpmovzxwd %ymm\d+,%zmm",
        r"vpmovsxbd \S+\),%zmm", r"vpmovzxbd \S+\),%zmm", r"vrndscaleps \$0x8,%zmm",
        r"vrndscaleps \$0x9,%zmm", r"vsqrtps %zmm", r"vmaxps %zmm", r"vminps %zmm", r"vfmadd\d+ps \S*%zmm",
    ):  # fmt: skip
        assert re.search(instruction, re.sub(" +", " ", code)), instruction
