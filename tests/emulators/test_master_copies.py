"""A device's kernel tells a master copy that rounds to its parameter from one that does not."""

import pytest
import torch

from emulators.kernel_support import emulated
from opkiln import ops
from opkiln._master_copies import refreshing

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["npu", "cuda", "sdaa", "mlu"])
def test_only_the_written_elements_are_taken(backend, dtype):
    master = torch.randn(3001)
    param, expected = master.to(dtype), master.clone()
    param[::3] = expected[::3] = 3.0
    emulated(refreshing(ops.sgd_step._definition), backend)(param, torch.ones_like(param), None, 0.0, master=master)
    assert torch.equal(master, expected)
    assert torch.equal(param, expected.to(dtype))
