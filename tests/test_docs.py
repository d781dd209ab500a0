import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CONTRIBUTING.md"]
OWN_SUITE = {"paddle", "mindspore", "jax"}  # tests/frameworks runs their samples


def samples(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if "transformers" not in block]  # tests/models covers those calls


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page) and page.stem not in OWN_SUITE], ids=lambda page: page.name
)
def test_a_pages_samples_run_in_order(page, tmp_path):
    script = tmp_path / "samples.py"
    script.write_text("\n".join(samples(page)))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
