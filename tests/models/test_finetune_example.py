"""examples/finetune.py, on the real distilgpt2."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.models

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


@pytest.mark.parametrize("flags", [[], ["--no-patch"]], ids=["patched", "optimizer only"])
def test_the_losses_agree_and_fall(flags):
    command = [sys.executable, EXAMPLE, "--steps=4", "--batches=1", "--length=32", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("6 x bias_gelu" in done.stdout) == (not flags)
    rows = [map(float, line.split()) for line in done.stdout.splitlines()[-4:]]
    steps, stock, fused = zip(*rows, strict=True)
    assert steps == (1, 2, 3, 4)
    assert fused == pytest.approx(stock, abs=1e-3)
    assert fused[-1] < fused[0] - 0.5
