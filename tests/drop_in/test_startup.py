"""The start-up hook. These need no DeepSpeed, and run in the quick suite."""

import pytest

from support import run_python

LOADED = "import sys; print(*sorted({name.split('.')[0] for name in sys.modules}))"


@pytest.mark.parametrize("value", [None, "", "0", " Off "])
def test_while_the_setting_is_off_python_starts_without_opkiln(value):
    assert "opkiln" not in run_python(LOADED, env={"OPKILN_DEEPSPEED": value}).stdout.split()


def test_while_it_is_on_python_starts_without_a_framework():
    done = run_python(LOADED, env={"OPKILN_DEEPSPEED": "1"})
    assert {"opkiln", "torch", "deepspeed", "numpy"} & set(done.stdout.split()) == {"opkiln"}
    assert done.stderr == ""


def test_a_bad_value_is_an_error_when_deepspeed_is_imported(tmp_path):
    (tmp_path / "deepspeed.py").touch()
    environment = {"OPKILN_DEEPSPEED": "maybe", "PYTHONPATH": tmp_path}
    done = run_python("print('started'); import deepspeed", env=environment, check=False)
    assert done.stdout == "started\n"
    assert "SettingError: OPKILN_DEEPSPEED='maybe' is not a switch" in done.stderr


def test_install_says_when_deepspeed_is_missing():
    script = "import sys, opkiln; sys.modules['deepspeed'] = None; opkiln.deepspeed.install()"
    assert "OpkilnError: DeepSpeed is not installed" in run_python(script, check=False).stderr
