"""Faults of opkiln's own that a chip's maker would be blamed for."""

import os
import sys
import threading

import pytest

import opkiln
from opkiln import _selftest
from opkiln._backend.base import Backend
from opkiln._backend.hooks import DeviceHooks
from opkiln._build import locking, trials
from opkiln._report import packages, probes
from processes import Sandbox, wait_until

# The first thread is held while it fills sysconfig's table, until the second is done or has had to wait for it.
RACE = """
import sysconfig, threading
sys.executable, sysconfig._CONFIG_VARS, sysconfig._CONFIG_VARS_INITIALIZED = "/nowhere/python", None, False
fill, filling, found = sysconfig._init_posix, threading.Event(), []

def slowly(variables):
    filling.set()
    second.join(1)
    fill(variables)

def find():
    from opkiln._build import ninja
    found.append(ninja.executable())

sysconfig._init_posix = slowly
second = threading.Thread(target=lambda: (filling.wait(), find()))
second.start()
find()
second.join()
assert len(found) == 2 and found[0] == found[1]
"""


def test_threads_that_look_for_ninja_together_both_find_it(tmp_path):
    Sandbox(tmp_path).run(RACE)


def test_a_thread_does_not_say_that_it_waits_for_its_own_process(monkeypatch, capsys):
    monkeypatch.setattr(locking, "_ANNOUNCE_AFTER", 0)
    polls = []

    def wait():
        with locking.exclusive("blame", "an op", lambda: polls.append(None)):
            polls.append("held")

    waiter = threading.Thread(target=wait)
    with locking.exclusive("blame", "an op", bool):
        waiter.start()
        wait_until(lambda: len(polls) > 2)
    waiter.join()
    assert polls[-1] == "held" and str(os.getpid()) not in capsys.readouterr().err


def test_an_unexpected_error_in_a_selftest_has_its_traceback(monkeypatch):
    def broken_library(*arguments):
        return "ninja" + None

    monkeypatch.setattr(Backend, "library", broken_library)
    [failure] = _selftest.run(["softmax"], "cpu", quick=True).ops[0].failures
    assert failure.problem.startswith("TypeError: can only concatenate") and "in broken_library" in failure.problem


@pytest.fixture
def hooks(tmp_path, monkeypatch):
    (tmp_path / "maker/chips").mkdir(parents=True)  # a namespace package, in an ordinary one
    (tmp_path / "maker/__init__.py").touch()
    (tmp_path / "maker/chips/plug_in.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda package: type("Hooks", (DeviceHooks,), {"backend": "toy", "torch_package": package})
    for name in [name for name in sys.modules if name.partition(".")[0] == "maker"]:
        del sys.modules[name]


def test_a_dotted_torch_package_is_found_without_an_import(hooks, tmp_path):
    assert packages.origin("maker.chips.plug_in") == tmp_path / "maker/chips/plug_in.py"
    assert probes.vendor_ops(hooks("maker.chips.plug_in"), 120) == {}
    assert "maker" not in sys.modules


@pytest.mark.parametrize("package", ["maker.absent", "absent.plug_in"])
def test_a_dotted_torch_package_that_is_missing_is_called_so(hooks, package):
    with pytest.raises(trials.Unusable, match=f"{package}.* is not installed"):
        probes.vendor_ops(hooks(package), 120)
    with pytest.raises(opkiln.BuildError, match=f"{package}, which is not installed"):
        hooks(package).import_framework()
