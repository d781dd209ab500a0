import os

import pytest

# These tests replace torch_npu's operators as they are imported. ci/test-npu fails if it collects none.
collect_ignore_glob = [] if "STAND_IN_CANN" in os.environ else ["test_*.py"]


@pytest.fixture(autouse=True)
def _toolkit(monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", os.environ["STAND_IN_CANN"])


@pytest.fixture
def prefer_generated(monkeypatch):
    monkeypatch.setenv("OPKILN_PREFER_GENERATED", "1")
