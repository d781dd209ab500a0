"""This folder is not called deepspeed, because tests/ is on the path. The quick suite collects it without DeepSpeed."""

import os
from pathlib import Path

import pytest

import opkiln.deepspeed


@pytest.fixture(scope="session")
def deepspeed(_isolated_settings):
    """The real package. Its own builds go to a new folder, unless TORCH_EXTENSIONS_DIR names one to keep."""
    beside_the_cache = Path(os.environ["OPKILN_CACHE_DIR"]).with_name("torch-extensions")  # one for all of the run
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("TORCH_EXTENSIONS_DIR", os.getenv("TORCH_EXTENSIONS_DIR") or str(beside_the_cache))
        import deepspeed

        yield deepspeed


@pytest.fixture(scope="session")
def stock_adam(deepspeed):
    """DeepSpeed's own cpu_adam, built as it is without opkiln."""
    module = deepspeed.ops.op_builder.CPUAdamBuilder().load()
    assert module.__file__.startswith(os.environ["TORCH_EXTENSIONS_DIR"])
    return module


@pytest.fixture
def builders(deepspeed):
    """DeepSpeed's package of builders, with opkiln installed."""
    opkiln.deepspeed.install()
    yield deepspeed.ops.op_builder
    opkiln.deepspeed.uninstall()
