"""What torch's optimizers take and one call of an op does not, against those optimizers in double precision."""

import copy

import numpy as np
import pytest
import torch

import opkiln
from opkiln import optim
from support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
CASES = [
    ("AdamW", {"weight_decay": 0.5, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.5, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 0.5, "weight_decay": 0.5}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"weight_decay": 0.5}),
]
SPARSE_CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 0.5}),
]
LISTS = {
    "twice": lambda a, b: [a, b, a, a],
    "empty twice": lambda a, b: [a, *[b[:0]] * 2],
    "one storage": lambda a, b: [a, b, a.detach()],
    "overlapping": lambda a, b: [a[:4], a[2:], b, a.T],
}


def widened(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.to_dense()


def follow(name, options, params, exact, gradient=torch.randn_like):
    """Both are saved and loaded on the way."""
    ours, theirs = (
        getattr(home, name)(each, lr=0.1, **options) for home, each in ((optim, params), (torch.optim, exact))
    )
    for number in range(4):
        for param, twin in zip(params, exact, strict=True):
            param.grad = gradient(param)
            twin.grad = widened(param.grad)
        ours.step()
        theirs.step()
        if number == 1:
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    for param, twin in zip(params, exact, strict=True):
        assert_matches(real(param), real(twin))
        assert ours.state[param].keys() == theirs.state[twin].keys()
        for key, value in ours.state[param].items():
            assert value.layout == theirs.state[twin][key].layout
            assert_matches(real(value), real(theirs.state[twin][key]).double())


@pytest.mark.parametrize("listed", LISTS.values(), ids=LISTS)
@pytest.mark.parametrize(("name", "options"), CASES)
def test_parameters_that_share_memory_are_stepped_in_turn(name, options, listed, launches):
    tensors = torch.randn(6, 5), torch.randn(7)
    follow(name, options, listed(*tensors), listed(*map(widened, tensors)))
    assert launches


@pytest.mark.parametrize("kind", [optim.Lion, optim.Lamb])
def test_a_parameter_that_is_listed_twice_takes_two_steps(kind):
    params = [torch.ones(5), torch.ones(5)]
    params[0].grad = params[1].grad = torch.randn(5)
    kind([params[0]] * 2, lr=0.1).step()
    once = kind([params[1]], lr=0.1)
    once.step()
    once.step()
    assert torch.equal(*params)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_parameter_that_was_put_in_a_second_group(name, options):
    found, grad = [], torch.randn(5)
    for home, dtype in ((optim, torch.float32), (torch.optim, torch.float64)):
        found.append(param := torch.ones(5, dtype=dtype))
        param.grad = grad.to(dtype)
        optimizer = getattr(home, name)([param], lr=0.1, **options)
        optimizer.param_groups.append({**optimizer.param_groups[0], "lr": 0.03})
        for _ in range(3):
            optimizer.step()
    assert_matches(*found, scale=1)


def test_a_gradient_may_be_its_own_parameter():
    params = [torch.full((5,), 8.0), torch.ones(3)]
    params[0].grad, params[1].grad = params[0].detach(), torch.ones(3)
    optimizer = optim.SGD(params, lr=0.5)
    optimizer.step()
    optimizer.step()
    assert [each.tolist() for each in params] == [[2] * 5, [0] * 3]


def test_a_group_is_one_launch_again_once_nothing_is_shared(launches):
    params = [torch.ones(3), torch.ones(3)]
    params[1].data = params[0].data
    params[0].grad = params[1].grad = torch.ones(3)
    optimizer = optim.AdamW(params)
    optimizer.step()
    params[1].data = params[1].clone()
    optimizer.step()
    assert launches == [1, 1, 2]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_complex_parameters_take_the_kernel(name, options, launches):
    params = [torch.randn(3, 4, dtype=torch.complex64), torch.randn(5), torch.randn((), dtype=torch.complex64)]
    follow(name, options, params, list(map(widened, params)), lambda param: torch.randn_like(param).conj())
    assert launches == [3] * 4


def sparse_rows(param):
    """As an embedding's, with a row that comes twice."""
    if param.ndim == 1:
        return torch.randn_like(param)
    rows = torch.randint(len(param), (2,))[[0, 1, 0]]
    values = torch.randn(3, param.shape[1]).to(param.dtype)
    return torch.sparse_coo_tensor(rows[None], values, param.shape, check_invariants=True)


@pytest.mark.parametrize(("name", "options"), SPARSE_CASES)
def test_sparse_gradients_beside_dense_ones(name, options, launches):
    params = [torch.randn(9, 4), torch.randn(5), torch.randn(3)]
    with torch.sparse.check_sparse_tensor_invariants():
        follow(name, options, params, list(map(widened, params)), sparse_rows)
    assert launches == [2] * 4


@pytest.mark.parametrize("option", ["master_weights", "fp32_state"])
@pytest.mark.parametrize(("name", "options"), SPARSE_CASES)
def test_sparse_gradients_with_wider_state_and_clipping(name, options, option):
    param = torch.randn(9, 4).bfloat16()
    ours = getattr(optim, name)([param], lr=0.1, max_grad_norm=0.5, **options, **{option: True})
    exact = widened(param)
    theirs = getattr(torch.optim, name)([exact], lr=0.1, **options)
    for _ in range(3 if option == "master_weights" else 1):
        param[0] = exact[0] = 3.0
        param.grad = sparse_rows(param).coalesce()
        norm = float(param.grad.to_dense().double().norm())
        exact.grad = widened(param.grad) * (0.5 / (norm + 1e-6))
        with torch.sparse.check_sparse_tensor_invariants():
            ours.step()
            theirs.step()
        assert ours.grad_norm == pytest.approx(norm)
    assert_matches(ours.state[param].get("master", param), exact)
    assert_matches(param, exact)
    assert all(value.dtype == torch.float32 for value in ours.state[param].values())


def test_clipping_takes_the_norm_of_complex_gradients():
    param = torch.zeros(1, dtype=torch.complex64)
    param.grad = torch.tensor([3 + 4j])
    optim.SGD([param], lr=1.0, max_grad_norm=1.0).step()
    assert param.item() == pytest.approx(-0.6 - 0.8j)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
def test_a_sparse_step_that_torch_refuses_changes_nothing(name):
    params = [torch.ones(3), torch.ones(3)]
    params[0].grad, params[1].grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="sparse") as caught:
        getattr(optim, name)(params, weight_decay=0.1).step()
    assert isinstance(caught.value, opkiln.ArgumentError)
    assert [each.tolist() for each in params] == [[1] * 3] * 2


def test_parameters_on_the_meta_device_do_not_stop_the_others():
    params = [torch.ones(3), torch.ones(3, device="meta"), torch.ones(3)]
    for param in params:
        param.grad = torch.ones_like(param)
    optim.SGD(params, lr=0.5).step()
    assert params[0].tolist() == params[2].tolist() == [0.5] * 3


def test_two_parameters_may_have_one_state():
    found, grad = [], torch.randn(5)
    for home, dtype in ((optim, torch.float32), (torch.optim, torch.float64)):
        params = [torch.ones(5, dtype=dtype) for _ in range(2)]
        params[0].grad, params[1].grad = grad.to(dtype), grad.to(dtype) * 2
        optimizer = home.Adam(params, lr=0.1)
        optimizer.step()
        optimizer.state[params[1]] = optimizer.state[params[0]]
        optimizer.step()
        optimizer.step()
        found.append(torch.stack(params))
    assert_matches(*found)


def test_a_rate_from_numpy_and_a_flag_of_none():
    param = torch.ones(3)
    param.grad = torch.ones(3)
    optim.SGD([param], lr=np.array(0.5), maximize=None).step()
    assert param.tolist() == [0.5] * 3


def test_a_momentum_of_none_has_not_begun():
    param = torch.ones(3)
    param.grad = torch.ones(3)
    optimizer = optim.SGD([param], lr=0.5, momentum=0.9, dampening=0.5)
    optimizer.state[param]["momentum_buffer"] = None
    optimizer.step()
    assert param.tolist() == [0.5] * 3


@pytest.mark.parametrize(("name", "options"), [*CASES[:3], CASES[4]])
def test_a_differentiable_step_is_torchs_own(name, options):
    start, found = torch.randn(5), []
    for home in (torch.optim, optim):  # torch's first, which puts hooks around its step
        grad, hooks = torch.linspace(1, 2, 5).requires_grad_(), []
        param = start.clone().requires_grad_().clone()
        param.retain_grad()
        param.grad = grad
        optimizer = getattr(home, name)([param], lr=0.1, differentiable=True, **options)
        optimizer.register_step_post_hook(lambda *_, hooks=hooks: hooks.append(1))
        optimizer.step()
        found.append((param, torch.autograd.grad(param.sum(), grad), hooks))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    with pytest.raises(opkiln.ArgumentError, match="has no 'max_grad_norm'"):
        getattr(optim, name)([start], differentiable=True, max_grad_norm=1.0)
