"""The losses, and the fallback, on DTensors."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.clusters


def test_ops_on_shards_match_those_on_whole_tensors(cluster):
    output = cluster.torchrun(Path(__file__).with_name("sharded_worker.py")).finish()
    assert "rank 0 is done" in output and "rank 1 is done" in output
