import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opkiln.deepspeed
from support import run_python

pytestmark = pytest.mark.deepspeed

NAMES = {
    "CPUAdamBuilder": "cpu_adam",
    "CPUAdagradBuilder": "cpu_adagrad",
    "CPULionBuilder": "cpu_lion",
    "FusedAdamBuilder": "fused_adam",
    "FusedLionBuilder": "fused_lion",
    "FusedLambBuilder": "fused_lamb",
    "QuantizerBuilder": "quantizer",
}


def is_ours(value):
    return (value if isinstance(value, type) else type(value)).__module__.startswith("opkiln.")


def everything(deepspeed):
    """Each global of each DeepSpeed module, each attribute of its classes, and what its tables hold."""
    found = {}
    for title, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if title.partition(".")[0] == "deepspeed" else ():
            found[title, name] = value
            if isinstance(value, type) and value.__module__ == title:
                found |= {(title, name, key): each for key, each in vars(value).items()}
    found |= {("accelerator", key): each for key, each in vars(deepspeed.get_accelerator()).items()}
    found |= {("op", key): each for key, each in deepspeed.ops.op_builder.all_ops.ALL_OPS.items()}
    return found | {("zero", each): each for each in deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS}


def changed(before, after):
    return [key for key in before.keys() | after.keys() if before.get(key, 0) is not after.get(key, 1)]


@pytest.mark.parametrize("name", NAMES)
def test_every_way_to_a_builder_leads_to_ours(deepspeed, builders, name):
    accelerator = deepspeed.get_accelerator()
    kind = getattr(builders, name)
    made = [kind(), accelerator.create_op_builder(name), builders.all_ops.ALL_OPS[NAMES[name]]]
    assert is_ours(kind) and accelerator.get_op_builder(name) is kind
    for builder in made:
        assert type(builder) is kind and builder.name == builder.NAME == NAMES[name]
        assert builder.is_compatible(False) and builder.absolute_name().endswith(f".{NAMES[name]}_op")
        assert is_ours(builder.load(verbose=False)) and builder.load() is made[0].load()


def test_install_is_idempotent_and_uninstall_restores_everything(deepspeed):
    opkiln.deepspeed.install()  # so that whatever it imports is there
    opkiln.deepspeed.uninstall()
    before = everything(deepspeed)
    opkiln.deepspeed.install()
    once = everything(deepspeed)
    assert ("deepspeed.ops.lamb.fused_lamb", "FusedLambBuilder") in changed(before, once)
    opkiln.deepspeed.install()
    assert changed(once, everything(deepspeed)) == []
    opkiln.deepspeed.uninstall()
    assert changed(before, everything(deepspeed)) == []
    opkiln.deepspeed.uninstall()
    assert changed(before, everything(deepspeed)) == []


def test_uninstall_reaches_copies_that_were_made_meanwhile(deepspeed, builders, monkeypatch):
    monkeypatch.delitem(sys.modules, "deepspeed.ops.lamb.fused_lamb")
    monkeypatch.delattr(deepspeed.ops.lamb, "fused_lamb")
    late = importlib.import_module("deepspeed.ops.lamb.fused_lamb")
    weights = importlib.import_module("deepspeed.runtime.zero.weight_quantizer")
    existing = weights.get_weight_quantizer()
    assert is_ours(late.FusedLambBuilder) and is_ours(existing.backend_module)
    opkiln.deepspeed.uninstall()
    assert late.FusedLambBuilder is builders.FusedLambBuilder and not is_ours(late.FusedLambBuilder)
    assert is_ours(existing.backend_module)
    with pytest.raises(ValueError, match="not been implemented on CPU"):
        weights.get_weight_quantizer()


def test_the_table_of_compatible_ops_follows(deepspeed):
    opkiln.deepspeed.install()
    assert deepspeed.ops.__compatible_ops__["fused_lamb"]  # first read while installed
    opkiln.deepspeed.uninstall()
    table = deepspeed.ops.__compatible_ops__
    assert "fused_lamb" not in table
    opkiln.deepspeed.install()
    assert table["fused_lamb"]
    opkiln.deepspeed.uninstall()
    assert "fused_lamb" not in table and deepspeed.ops.__compatible_ops__ is table


@pytest.mark.parametrize("kind", ["cuda", "npu", "mlu"])
def test_builders_are_replaced_on_other_accelerators(deepspeed, monkeypatch, kind):
    """These are DeepSpeed's real accelerator classes, with no device behind them."""
    module = importlib.import_module(f"deepspeed.accelerator.{kind}_accelerator")
    accelerator = getattr(module, f"{kind.upper()}_Accelerator")()
    monkeypatch.setattr(deepspeed.accelerator.real_accelerator, "ds_accelerator", accelerator)
    before = [accelerator.get_op_builder(name) for name in NAMES]
    opkiln.deepspeed.install()
    try:
        assert all(is_ours(accelerator.create_op_builder(name)) for name in NAMES)
        assert not is_ours(accelerator.get_op_builder("AsyncIOBuilder"))
    finally:
        opkiln.deepspeed.uninstall()
    assert [accelerator.get_op_builder(name) for name in NAMES] == before


def test_without_a_compiler_a_builder_tells_the_truth(deepspeed, tmp_path):
    script = """
        import os, pytest, torch, opkiln
        opkiln.deepspeed.install()
        from deepspeed.ops.op_builder import FusedLionBuilder
        builder = FusedLionBuilder()
        assert not builder.is_compatible() and "OPKILN_JIT=0" in builder.error_log
        del os.environ["OPKILN_FALLBACK"]
        assert builder.is_compatible()
        grad, param, average = torch.ones(3), torch.ones(3), torch.zeros(3)
        with pytest.warns(opkiln.FallbackWarning):
            builder.load().multi_tensor_lion(1, None, [[grad], [param], [average]], 0.25, 0.9, 0.99, 1, 0)
        assert param.tolist() == [0.75] * 3
    """
    run_python(script, env={"OPKILN_JIT": 0, "OPKILN_CACHE_DIR": tmp_path})


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("ops/adam/cpu_adam.py", ".adam_rollback(", ".adam_rewind(", "uses cpu_adam.adam_rewind, which opkiln lacks"),
        ("ops/lion/cpu_lion.py", "lion_update(", "lion_update(0, ", "lion_update with 10 arguments, and .* takes 9"),
        ("ops/adam/fused_adam.py", "self.adam_w_mode,", "", "multi_tensor_adam with 10 arguments, and .* takes 11"),
        ("ops/lamb/fused_lamb.py", "fused_lamb_cuda", "kernels", "does not call fused_lamb"),
    ],
)
def test_another_interface_is_refused_and_nothing_changes(deepspeed, tmp_path, monkeypatch, file, old, new, message):
    from opkiln.deepspeed import _install, _interface  # noqa: F401

    for caller in (name for files in _interface._CALLERS.values() for name in files):
        (tmp_path / caller).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(deepspeed.__path__[0], caller), tmp_path / caller)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    importlib.import_module("deepspeed.ops.op_builder.all_ops")
    monkeypatch.setattr(deepspeed, "__path__", [str(tmp_path)])
    monkeypatch.setattr(deepspeed, "__version__", "9.9.9")
    before = everything(deepspeed)
    with pytest.raises(opkiln.OpkilnError, match=f"(?s)DeepSpeed 9.9.9 .*{message}.*deepspeed==0.20.3"):
        opkiln.deepspeed.install()
    assert changed(before, everything(deepspeed)) == []


def test_a_missing_hook_is_named(deepspeed, monkeypatch):
    monkeypatch.delattr(sys.modules["deepspeed.comm.torch"], "build_shm_op")
    with pytest.raises(opkiln.OpkilnError, match=r"it has no deepspeed\.comm\.torch\.build_shm_op"):
        opkiln.deepspeed.install()


def test_the_setting_reaches_an_unchanged_script_and_its_workers(deepspeed, tmp_path):
    (tmp_path / "script.py").write_text(
        """
import importlib.util, multiprocessing

def report(who):
    assert importlib.util.find_spec("deepspeed")  # as transformers asks, without importing it
    from deepspeed.ops.adam.fused_adam import FusedAdamBuilder
    print(who, FusedAdamBuilder.__module__.split(".")[0], flush=True)

if __name__ == "__main__":
    workers = [multiprocessing.get_context(how).Process(target=report, args=[how]) for how in ("spawn", "forkserver")]
    [worker.start() for worker in workers]
    report("script")
    [worker.join() for worker in workers]
"""
    )
    environment = {**os.environ, "OPKILN_DEEPSPEED": "1"}
    done = subprocess.run([sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True)
    assert {"script opkiln", "spawn opkiln", "forkserver opkiln"} <= set(done.stdout.splitlines()), done.stderr


def test_the_launcher_sends_the_setting_to_other_nodes(deepspeed, tmp_path):
    """pdsh is a stand-in that writes down the command for the nodes."""
    (tmp_path / "hosts").write_text("localhost slots=1\n")
    (tmp_path / "pdsh").write_text(f'#!/bin/sh\necho "$*" > {tmp_path}/command\n')
    (tmp_path / "pdsh").chmod(0o755)
    run_python(
        "from deepspeed.launcher.runner import main; main()",
        *("--hostfile", tmp_path / "hosts", "--force_multi", "--no_ssh_check", "--master_addr", "127.0.0.1", "job.py"),
        env={"OPKILN_DEEPSPEED": 1, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    command = (tmp_path / "command").read_text().replace('"', "")
    assert "export OPKILN_DEEPSPEED=1;" in command
    assert f"export OPKILN_CACHE_DIR={os.environ['OPKILN_CACHE_DIR']};" in command
