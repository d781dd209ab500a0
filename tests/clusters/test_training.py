"""Ops and optimizers under DDP and FSDP2, and with DTensors."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.clusters


def test_two_ranks_match_one_process_and_compile_each_library_once(cluster):
    output = cluster.torchrun(Path(__file__).with_name("training_worker.py")).finish()
    assert "rank 0 is done" in output and "rank 1 is done" in output
    assert cluster.compiles() == len(list(cluster.cache.glob("entries/*/*/kernels0.c"))) >= 5
