"""A float argument that is a tensor on the device is read by the kernel, never by the host."""

import pytest
import torch

from emulators.kernel_support import emulated
from support import assert_matches

pytestmark = [pytest.mark.emulated, pytest.mark.parametrize("backend", ["npu", "cuda"])]


@pytest.fixture
def no_reading(monkeypatch):
    def refuse(tensor):
        raise AssertionError("a tensor's value was read on the host")

    with monkeypatch.context() as patch:
        for name in ("__float__", "item", "__index__"):
            patch.setattr(torch.Tensor, name, refuse)
        yield patch


def test_adam_follows_its_steps_and_rate(backend, no_reading):
    step = emulated("adam_step", backend)
    params = [torch.randn(size) for size in (3000, 7)]
    averages, squares = ([torch.zeros_like(each) for each in params] for _ in range(2))
    counts, rate = torch.zeros(2), torch.tensor(0.25)
    history, before = [], [each.double() for each in params]
    for _ in range(3):
        history.append([torch.randn_like(each) for each in params])
        counts += 1
        rate /= 2
        step(params, history[-1], averages, squares, list(counts.unbind()), rate, 0.5, 0.75)

    no_reading.undo()
    reference = torch.optim.Adam(before, betas=(0.5, 0.75))
    for number, grads in enumerate(history):
        reference.param_groups[0]["lr"] = 0.125 / 2**number
        for param, grad in zip(before, grads, strict=True):
            param.grad = grad.double()
        reference.step()
    for param, expected in zip(params, before, strict=True):
        assert_matches(param, expected)


def test_a_differentiable_op_keeps_its_dtype_and_gradients(backend, no_reading):
    x, weight = torch.randn(5, 70).bfloat16().requires_grad_(), torch.randn(70, requires_grad=True)
    y = emulated("rms_norm", backend)(x, weight, torch.tensor(0.5))
    gradients = torch.autograd.grad(y, [x, weight], torch.ones_like(y))

    no_reading.undo()
    doubles = [each.detach().double().requires_grad_() for each in (x, weight)]
    expected = torch.nn.functional.rms_norm(doubles[0], [70], doubles[1], 0.5)
    assert y.dtype == torch.bfloat16
    for actual, reference in zip(
        [y, *gradients], [expected, *torch.autograd.grad(expected.sum(), doubles)], strict=True
    ):
        assert_matches(actual, reference)
