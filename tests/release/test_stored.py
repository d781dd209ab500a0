"""What the release stored serves today's code, with no compiler and no fallback."""

import shutil
import subprocess
import sys

import pytest
import torch

import opkiln
from release import program
from release.catalogue_calls import CALLS, DATA, outcome
from release.environments import current_without_a_compiler, released
from support import assert_matches

pytestmark = pytest.mark.release
PICKLES = {"cache": [*program.CATALOGUE_PICKLES, *program.OWN_PICKLES], "wheel": [*program.CATALOGUE_PICKLES]}
from_both = pytest.mark.parametrize("source", PICKLES)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    released("-c", "from release import program; program.store()", folder=folder).finish()
    return folder


@pytest.fixture(scope="module")
def installed_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    target = opkiln.get_builder("softmax", "cpu").target
    released("-m", "opkiln", "wheel", "--target", target, "--out", "dist", folder=folder).finish()
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--target",
        folder / "site",
    ]
    subprocess.run([*install, *folder.glob("dist/*.whl")], check=True)
    return folder / "site"


@pytest.fixture(scope="module")
def used(stored, installed_wheel, tmp_path_factory):
    """Gives what today's code made of one thing, with kernels from one source alone."""
    folders = {source: tmp_path_factory.mktemp(source) for source in PICKLES}
    shutil.copytree(stored / "cache", folders["cache"] / "cache")
    settings = {"cache": {}, "wheel": {"packages": [installed_wheel], "OPKILN_JIT": "0"}}
    outcomes = {}
    for source, folder in folders.items():
        code = f"from release import program; program.use({str(stored)!r}, {PICKLES[source]})"
        current_without_a_compiler(code, folder=folder, **settings[source]).finish()
        outcomes[source] = torch.load(folder / "outcomes.pt")

    def look_up(source, key):
        found = outcomes[source][key]
        assert not isinstance(found, str), found
        return found

    return look_up


def assert_all_match(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        if found.is_floating_point():
            assert_matches(found, wanted)
        else:
            assert torch.equal(found.double(), wanted)


@from_both
@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name in CALLS for dtype in CALLS[name].dtypes], ids=str)
def test_an_op_and_its_gradients_match_torch(used, source, name, dtype):
    call = CALLS[name]
    expected = outcome(call.reference, call.shapes, dtype, True, call.has_gradients)
    assert_all_match(used(source, (name, str(dtype))), expected)


@pytest.mark.parametrize(("source", "way"), [(source, way) for source in PICKLES for way in PICKLES[source]])
def test_a_pickled_op_runs(used, source, way):
    assert_all_match(used(source, way), outcome(CALLS["swiglu"].reference, [DATA, DATA], torch.float32, True))


@from_both
def test_a_pickled_model_runs(used, source):
    assert_all_match(used(source, "model"), program.model_outcome(program.model(torch.nn).double(), True))


@from_both
@pytest.mark.parametrize("way", ["checkpoint", "pickle"])
@pytest.mark.parametrize("precision", program.PRECISIONS)
@pytest.mark.parametrize("name", program.OPTIMIZERS)
def test_an_optimizer_resumes_to_the_same_bits(used, stored, source, name, precision, way):
    resumed, expected = used(source, (name, precision, way)), torch.load(stored / f"{name} {precision} end.pt")
    state = resumed["optimizer"]["state"]
    assert ("master" in state[0]) == (precision == "master_weights")
    torch.testing.assert_close(resumed["parameters"], expected["parameters"], rtol=0, atol=0)
    torch.testing.assert_close(state, expected["optimizer"]["state"], rtol=0, atol=0)
