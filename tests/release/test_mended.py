"""A stored kernel with a fault that has been mended since: it is built again if possible, and else serves aloud."""

import json
import shutil
import subprocess
import sys

import pytest

import opkiln
from release.environments import current, current_without_a_compiler, released

pytestmark = pytest.mark.release

OPS = """
import opkiln
from opkiln import lang as kl

@opkiln.op
def held(x: kl.Tensor):
    return kl.clamp(x, 0, 1)

@opkiln.op
def unchanged(x: kl.Tensor):
    return kl.clamp(kl.stop_gradient(x), 0, 1) * x
"""
USE = """
import json, sys, warnings
import torch
import opkiln
sys.path.insert(0, ".")

with warnings.catch_warnings(record=True) as heard:
    warnings.simplefilter("always")
    from own_ops import held, unchanged
    from opkiln.ops import cross_entropy, layer_norm

    for _ in range(2):
        x = torch.tensor([float("nan"), 0.5], requires_grad=True)
        held(x).sum().backward()
        unchanged(x).sum().backward(inputs=[x.detach().requires_grad_()])
        flat = layer_norm(torch.full((2, 768), 100.1), torch.ones(768), torch.zeros(768), 1e-12)
        cross_entropy(torch.zeros(2, 3), torch.tensor([0, 1]))
    found = []
    y, weight, bias = torch.randn(3, 9, requires_grad=True), torch.randn(9), torch.randn(9)
    theirs = lambda y, weight, bias: torch.nn.functional.layer_norm(y, (9,), weight, bias)
    for norm in (theirs, layer_norm, torch.compile(lambda *given: layer_norm(*given), backend="aot_eager")):
        found.append(torch.autograd.grad(norm(y, weight, bias).sin().sum(), y))
        torch.testing.assert_close(found[-1], found[0])
said = sorted(str(each.message) for each in heard if "older kernel" in str(each.message))
json.dump({"nan": x.grad[0].item(), "flat": flat.abs().max().item(), "said": said}, open("outcome.json", "w"))
"""


def folder_with_ops(factory):
    folder = factory.mktemp("mended")
    (folder / "own_ops.py").write_text(OPS)
    return folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = folder_with_ops(tmp_path_factory)
    released("-c", USE, folder=folder).finish()
    names = ["layer_norm", "cross_entropy", "own_ops:held", "own_ops:unchanged"]
    target = opkiln.get_builder("softmax", "cpu").target
    released(
        "-m", "opkiln", "wheel", *names, "--name", "own", "--target", target, "--out", "dist", folder=folder
    ).finish()
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target"]
    subprocess.run([*install, folder / "site", *folder.glob("dist/*.whl")], check=True)
    return folder


@pytest.mark.parametrize("compiler", ["working", "missing", "failing"])
@pytest.mark.parametrize("source", ["cache", "wheel"])
def test_an_older_kernel_serves_only_where_no_newer_one_can_be_built(stored, tmp_path_factory, source, compiler):
    before = json.loads((stored / "outcome.json").read_text())
    assert before["nan"] == 1
    folder, settings = folder_with_ops(tmp_path_factory), {"packages": [stored / "site"] * (source == "wheel")}
    if source == "cache":
        shutil.copytree(stored / "cache", folder / "cache")
    if compiler == "failing":
        (folder / "cc").write_text(
            '#!/bin/sh\ncase "$*" in *kernels*) echo "error: no" >&2; exit 1;; esac\nexec gcc "$@"\n'
        )
        (folder / "cc").chmod(0o755)
        settings["CC"] = str(folder / "cc")
    if compiler == "missing":
        current_without_a_compiler(USE, folder=folder, **settings).finish()
    else:
        use = USE.replace("unchanged(x).sum()", "x.sum()") if compiler == "failing" else USE
        current("-c", use, folder=folder, **settings).finish()
    after = json.loads((folder / "outcome.json").read_text())
    if compiler == "working":
        assert after == {"nan": 0, "flat": 0, "said": []}
    else:
        assert (after["nan"], after["flat"]) == (before["nan"], before["flat"])
        assert [each.split()[0] for each in after["said"]] == ["cross_entropy_rows", "held", "layer_norm"]
