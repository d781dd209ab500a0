"""What torch saved, with opkiln's operators in it, loads in a new process."""

import io
import zipfile
from pathlib import Path

import pytest
import torch

import opkiln
import saved_programs
from opkiln import lang as kl
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("names", "ways"),
    [
        (["catalogue", "own"], ["export", "trace"]),
        pytest.param(["loaded", "head"], ["export", "trace"], marks=pytest.mark.extensions),
        pytest.param(["catalogue", "own", "head"], ["package"], marks=pytest.mark.extensions),
    ],
)
def test_a_new_process_loads_and_runs_them(tmp_path, names, ways):
    saved_programs.save(tmp_path, names, ways)
    code = f"import saved_programs; saved_programs.load_and_run({str(tmp_path)!r}, {names}, {ways})"
    run_python(code, env={"PYTHONPATH": Path(__file__).parent})
    saved_programs.assert_all_ran_rightly(tmp_path, names, ways)


def traced(function):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, torch.ones(3)), file)
    file.seek(0)
    return file


def naming(operator):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model.json", f'{{"target": "torch.ops.opkiln.{operator}.default"}}')
    return file


def test_an_open_file_is_left_where_it_was():
    file = traced(lambda x: saved_programs.shifted(x, 2.0, 3))
    [name] = opkiln.register_operators(file)
    assert name.startswith("shifted_")
    assert torch.jit.load(file)(torch.zeros(2)).tolist() == [6, 6]
    assert opkiln.register_operators(traced(torch.neg)) == []


def test_an_op_that_is_missing_or_has_changed_is_named():
    @opkiln.op
    def was_edited(x: kl.Tensor, a: float):
        return x * a

    with pytest.raises(opkiln.UnknownNameError, match="the op was_edited here differs from the one that was saved"):
        opkiln.register_operators(naming("was_edited_0123456789ab"))
    with pytest.raises(opkiln.UnknownNameError, match=r"opkiln::never_seen_0123456789ab.*Import the module"):
        opkiln.register_operators(naming("never_seen_0123456789ab"))


def test_what_is_no_saved_program_is_refused(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    for wrong in (tmp_path / "weights.pt", io.BytesIO(b"text"), torch.nn.ReLU()):
        with pytest.raises(opkiln.ArgumentError, match="register_operators: "):
            opkiln.register_operators(wrong)
