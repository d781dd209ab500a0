"""opkiln.distributed.load, on ranks that share no folder."""

import json
from pathlib import Path

import pytest
import torch
from opkiln.builders.cpu import targets

import opkiln

pytestmark = pytest.mark.clusters


def test_a_collective_load(cluster):
    cluster.before_compiling("if grep -q 12345 kernels0.c; then echo 'error: planted'; exit 1; fi")
    others = [each for each in targets.runnable() if each != targets.resolve(None)]
    second = (others or targets.runnable())[0]
    cluster.torchrun(Path(__file__).with_name("loading_worker.py"), cluster.folder, second, ranks=4).finish()
    found = [json.loads((cluster.folder / f"rank{rank}.json").read_text()) for rank in range(4)]

    assert [each["one target"] for each in found] == [[2, 2]] * 4
    assert [each["subgroup"] for each in found[2:]] == [[7, 7]] * 2
    assert [each["two targets"][0] for each in found] == [3] * 4
    [failing], [misspelt] = ({each[name] for each in found} for name in ("failing", "misspelt"))
    assert failing.startswith("on rank 1 (") and "failed to build: error: planted" in failing
    assert misspelt.startswith("on rank 3 (") and "'nonsense'" in misspelt
    assert found[0]["no compiler"] == found[3]["no compiler"]
    assert "none of ranks 0 (" in found[0]["no compiler"] and "no working C compiler" in found[0]["no compiler"]
    assert cluster.compiles() == 4 + bool(others)  # one of them the failure


def test_with_no_process_group_it_is_a_plain_load():
    assert opkiln.distributed.load("softmax")(torch.zeros(4)).tolist() == [0.25] * 4
