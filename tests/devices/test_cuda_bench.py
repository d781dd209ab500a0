"""The GPU benchmark's own logic, run on the CPU: its events read the host's clock, and its graphs call again."""

import contextlib
import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opkiln
from opkiln import _bench, _registry
from opkiln._bench.cases import cases
from opkiln._bench.devices import Device
from opkiln._cli import main

SMALL = ["--device", "cpu", "--quick", "--shape", "8x64", "--list", "3x50", "--dtype", "bfloat16", "--no-compile"]


@pytest.fixture(scope="module")
def benchmark():
    spec = importlib.util.spec_from_file_location("gpu_benchmark", Path(__file__).parents[2] / "benchmarks/gpu.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def pretend_gpu(clock=None):
    """Its graphs record nothing, as a real one would record nothing of a kernel on another stream."""

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.milliseconds = clock[0]

        def synchronize(self):
            pass

        def elapsed_time(self, end):
            return end.milliseconds - self.milliseconds

    device = Device()
    device.module = SimpleNamespace(
        Event=Event,
        Stream=object,
        CUDAGraph=lambda: SimpleNamespace(replay=lambda: None),
        synchronize=lambda: None,
        stream=contextlib.nullcontext,
        graph=lambda graph, stream: contextlib.nullcontext(),
    )
    return device


def recorded_faithfully(run):
    results = run()

    def replay():
        for old, new in zip(_bench.tensors(results), _bench.tensors(run()), strict=True):
            old.detach().copy_(new)

    return replay, results


def test_events_give_each_rivals_time_for_one_call():
    clock = [0.0]

    def taking(milliseconds):
        return lambda: clock.__setitem__(0, clock[0] + milliseconds)

    device = pretend_gpu(clock)
    assert device.race({"short": taking(0.25), "long": taking(40)}) == pytest.approx({"short": 25e-5, "long": 0.04})
    device.graphs, device.recorded = True, lambda run: (taking(2), None)
    assert device.race({"call": taking(40)}) == pytest.approx({"call": 0.002})
    assert device.race({"call": taking(40)}, recordable=False) == pytest.approx({"call": 0.04})


@pytest.mark.parametrize("name", ["rms_norm", "adam_step"])
def test_the_capture_check_catches_a_kernel_that_is_not_replayed(benchmark, name):
    op, device = _registry.catalogue_op(name), pretend_gpu()
    with pytest.raises(opkiln.CheckError, match=f"{name}, forward: a graph's replay differs from a call"):
        benchmark.check_capture(op, cases(op, 4, 32, torch.bfloat16)[0], device)
    device.recorded = recorded_faithfully
    benchmark.check_capture(op, cases(op, 4, 32, torch.bfloat16)[0], device)


def test_a_fallback_is_never_timed(allow_fallback):
    with pytest.raises(opkiln.FallbackError, match="there is no kernel to time"):
        _bench.measure([opkiln.op(_registry.catalogue_op("swiglu").__wrapped__)], [(2, 8)], ["float64"], False)


def test_one_command_checks_and_then_times(benchmark, capsys, tmp_path):
    assert benchmark.main(["swiglu", "dequantize", "adam_step", *SMALL, "--json", str(tmp_path / "times")]) == 0
    output = capsys.readouterr().out
    assert output.index("3 passed.") < output.index("of copy speed") < output.index("fused ms")
    rows = {(row["op"], row["passes"]): row["traffic"] for row in json.loads((tmp_path / "times").read_text())}
    tensor = 8 * 64 * 2
    assert rows == {
        ("swiglu", "forward"): 3 * tensor,
        ("swiglu", "forward+backward"): 8 * tensor,
        ("dequantize", "forward"): tensor // 2 + tensor + 2 * 8 * 4,
        ("adam_step", "forward"): 7 * tensor,
        ("AdamW", "step"): 7 * 3 * 50 * 2,
    }


def test_the_verdict_names_each_row_that_misses_a_goal(benchmark):
    def row(op, traffic, copy, compiled):
        return _bench.Row(op, "1x1", "float32", "forward", {"opkiln": 1, "copy": copy, "compiled": compiled}, traffic)

    rows = [row("good", 1 << 30, 0.9, 1.1), row("slow", 1 << 30, 0.8, 1.1), row("small", 1 << 20, 0.1, 0.9)]
    assert benchmark.verdict(rows).splitlines() == [
        "85% of copy speed on large inputs: met in 1 of 2 rows.",
        "  slow, 1x1, float32, forward: 80%",
        "Never behind torch.compile: met in 2 of 3 rows.",
        "  small, 1x1, float32, forward: 90%",
    ]


def test_nothing_is_timed_after_the_sanitizer_finds_a_fault(benchmark, capfd, tmp_path, monkeypatch):
    sanitizer = tmp_path / "bin/compute-sanitizer"
    sanitizer.parent.mkdir()
    sanitizer.write_text('#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"\n[ "$2" != racecheck ]\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert benchmark.main(["swiglu", *SMALL, "--sanitize"]) == 1
    output = capfd.readouterr().out
    assert "1 --tool memcheck --error-exitcode 1" in output
    assert output.endswith("-m opkiln selftest swiglu --backend cpu --quick\ncompute-sanitizer: racecheck failed.\n")


def test_a_missing_device_gets_a_message(benchmark, capsys):
    assert benchmark.main(["--device", "cuda:99"]) == main(["bench", "--device", "cuda:99"]) == 1
    assert capsys.readouterr().err.count("torch has no device 'cuda:99' here") == 2


@pytest.mark.parametrize("name", ["lstm_cell", "adam_step"])
def test_a_made_up_peer_does_the_ops_work_in_one_graph(name):
    op = _registry.catalogue_op(name)
    [case] = cases(op, 4, 16, torch.float32)
    ours, theirs = ([each.clone() if torch.is_tensor(each) else each for each in case.args] for _ in range(2))
    peer = torch.compile(case.peer, fullgraph=True, backend="eager")
    expected = _bench.tensors(op(*ours, **case.options)) + _bench.tensors(ours)
    torch.testing.assert_close(_bench.tensors(peer(*theirs, **case.options)) + _bench.tensors(theirs), expected)
