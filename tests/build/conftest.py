import itertools
import shutil
from pathlib import Path

import pytest

from opkiln._build.plan import BuildPlan, Recipe, Step, key_of
from processes import Sandbox

_answers = itertools.count(1)


@pytest.fixture
def sandbox(tmp_path):
    made = Sandbox(tmp_path)
    yield made
    made.close()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tiny():
    """Makes recipes for libraries that build at once. `answer()` returns the recipe's name, a new number."""

    def recipe(*flags, source=""):
        name, gcc = str(next(_answers)), shutil.which("gcc")
        step = Step("library.so", ("a.c",), (gcc, "-shared", "-fPIC", "a.c", "-o", "library.so", *flags))
        plan = BuildPlan({"a.c": f"{source}\nint answer(void) {{ return {name}; }}"}, [step], {}, Path(gcc).parent)
        return Recipe(name, "cpu", "any", key_of(name), lambda: key_of("build"), lambda: plan)

    return recipe
