"""Starts the release's interpreter, which ci/test-release makes, and today's."""

import os
import sys
from pathlib import Path

from processes import Process

TESTS = Path(__file__).parents[1]
RELEASE = TESTS.parent / ".venv-release"
EXAMPLES = RELEASE / "examples"
# zig would be found in site-packages, whatever PATH is.
_WITHOUT_A_COMPILER = """
import sys
sys.modules["ziglang"] = None
import opkiln

@opkiln.op
def never_built(x: opkiln.lang.Tensor):
    return x + 1

assert not opkiln.get_builder(never_built).is_compatible()
"""


def _start(python, words, folder, packages, variables):
    folder.mkdir(exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")} | {
        "OPKILN_BACKEND": "cpu",
        "OPKILN_CACHE_DIR": str(folder / "cache"),
        "OPKILN_FALLBACK": "0",
        "PYTHONPATH": os.pathsep.join(map(str, [TESTS, *packages])),
    }
    log = folder / f"output{len(list(folder.glob('output*')))}"
    return Process([python, *words], environment | variables, log)


def released(*words, folder, packages=()):
    """It runs in the folder, and keeps its cache there."""
    python = RELEASE / "bin/python"
    assert python.exists(), "ci/test-release makes the release's environment"
    return _start(python, words, folder, packages, {})


def current(*words, folder, packages=(), **variables):
    return _start(sys.executable, words, folder, packages, variables)


def current_without_a_compiler(code, *, folder, packages=(), **variables):
    nowhere = str(folder / "no programs")
    return current("-c", _WITHOUT_A_COMPILER + code, folder=folder, packages=packages, PATH=nowhere, **variables)
