"""Thread counts, as /proc shows them, and forks."""

import pytest

from support import run_python

HELPERS = """
import os, signal, sys, threading, traceback
import numpy as np

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(60)  # a child that hangs must not outlive the test
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

x = np.random.default_rng(0).standard_normal((512, 1001), np.float32)
weight = x[0].copy()
exact = x / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + 1e-6) * weight

def normalise(convert=np.asarray):
    from opkiln.ops import rms_norm
    y = np.asarray(rms_norm(convert(x), convert(weight)))
    np.testing.assert_allclose(y, exact, rtol=2e-6)
    return y

def threads_started_by(function, *args):
    before = threads()
    function(*args)
    return threads() - before
"""


def run(code, threads):
    return run_python(HELPERS + code, env={"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": 1}).stdout.split()


@pytest.fixture(scope="module", autouse=True)
def _built():
    """A build has a thread of its own, which would upset the counts."""
    run("normalise()", 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_own_pool_follows_the_setting_before_and_after_a_fork(threads):
    code = """
report = lambda: print(threads_started_by(normalise), threads_started_by(normalise), flush=True)
in_child(report)  # opkiln is first imported in the child
report()
in_child(report)
"""
    assert run(code, threads) == [str(threads - 1), "0"] * 3


def test_by_default_the_own_pool_follows_cpu_affinity():
    code = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(threads_started_by(normalise))"
    assert run(code, None) == ["0"]


def test_torchs_pool_is_shared_and_survives_a_fork():
    code = """
import torch
report = lambda: print(threads_started_by(normalise, torch.from_numpy), flush=True)
torch.set_num_threads(3)
torch.from_numpy(x).exp()  # after this, OpenMP hangs in a child
in_child(report)  # opkiln is first imported in the child
report()
in_child(report)
torch.set_num_threads(1)
in_child(report)
torch.set_num_threads(5)
report()
"""
    assert run(code, None) == ["2", "0", "2", "0", "2"]


@pytest.mark.parametrize("convert", ["np.asarray", "__import__('torch').from_numpy"], ids=["numpy", "torch"])
def test_many_python_threads_share_one_pool(convert):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
convert = {convert}
if "torch" in sys.modules:
    sys.modules["torch"].set_num_threads(3)
before, together = threads(), threading.Barrier(8)

def work(_):
    together.wait()
    return {{normalise(convert).tobytes() for _ in range(4)}}

with ThreadPoolExecutor(8) as executor:
    results = executor.map(work, range(8))
    print(len(set().union(*results)), threads() - before - 8)
"""
    assert run(code, 3) == ["1", "2"]


def test_results_and_gradients_are_the_same_for_any_thread_count_and_pool():
    code = """
import hashlib, torch
from opkiln.ops import rms_norm

def report():
    for count in (1, 2, 3, 7):
        torch.set_num_threads(count)
        inputs = [torch.from_numpy(each).requires_grad_() for each in (x, weight)]
        y = rms_norm(*inputs)
        results = [y.detach(), *torch.autograd.grad(y, inputs, torch.from_numpy(x))]
        print(hashlib.sha256(b"".join(each.numpy().tobytes() for each in results)).hexdigest(), flush=True)

in_child(report)
report()
"""
    digests = run(code, None)
    assert digests == digests[:1] * 8
