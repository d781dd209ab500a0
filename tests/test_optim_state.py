"""What others can see of an optimizer's state, and write to its parameters, between steps and during one."""

import copy
import faulthandler
import io
import signal
import threading

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import opkiln
from intercepting import launching_through
from opkiln import lang as kl
from opkiln import optim
from opkiln._dispatch.routes import Router
from support import assert_matches


@opkiln.op
def decay_step(param: kl.InOut, grad: kl.Tensor, total: kl.InOut, lr: float, master: kl.InOut | None = None) -> None:
    total += grad
    value = (param if master is None else master) - lr * total
    param[...] = value
    if master is not None:
        master[...] = value


class Own(optim.FusedOptimizer):
    update = decay_step

    def __init__(self, params, lr=0.01, **options):
        super().__init__(params, {"lr": lr}, **options)


def momentum_sgd(params, **options):
    return optim.SGD(params, momentum=0.9, **options)


KINDS = [optim.AdamW, optim.Adagrad, momentum_sgd, optim.Lion, optim.Lamb, Own]


def parameters(dtype=torch.float32, lengths=(37, 5)):
    params = [torch.randn(length).to(dtype).requires_grad_() for length in lengths]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def without_the_refreshing_kernel(monkeypatch):
    kernel = Router.kernel
    monkeypatch.setattr(
        Router,
        "kernel",
        lambda self, arguments: "none is stored." if "master" in self._op.__name__ else kernel(self, arguments),
    )
    opkiln._master_copies._dispatcher.cache_clear()


@pytest.mark.parametrize(
    ("kind", "dtype", "has_kernel"),
    [
        *((kind, torch.bfloat16, True) for kind in KINDS),
        (optim.AdamW, torch.float16, True),
        (optim.AdamW, torch.bfloat16, False),
    ],
)
def test_a_master_copy_takes_the_elements_that_were_written(kind, dtype, has_kernel, monkeypatch, launches, capsys):
    if not has_kernel:
        without_the_refreshing_kernel(monkeypatch)
    params = parameters(dtype)
    optimizer = kind(params, lr=0.01, master_weights=True)
    optimizer.step()
    master = optimizer.state[params[0]]["master"]
    expected = master.clone()
    assert not torch.equal(expected, params[0].float())
    params[0].data[::3] = expected[::3] = 3.0
    master[1], expected[1] = float("nan"), params[0][1].item()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert torch.equal(master, expected)
    assert torch.equal(params[0], expected.to(dtype))
    assert launches == [2, 2]
    assert capsys.readouterr().err.count("in a pass of its own") == (not has_kernel)


def test_weights_that_are_loaded_after_torch_has_made_the_state_stay():
    model = torch.nn.Linear(4, 4).bfloat16()
    optimizer = optim.AdamW(model.parameters(), weight_decay=0.0, master_weights=True)
    get_optimizer_state_dict(model, optimizer)
    model.load_state_dict({name: torch.full_like(value, 3.0) for name, value in model.state_dict().items()})
    model(torch.ones(4).bfloat16()).sum().backward()
    optimizer.step()
    assert (model.weight == 3).all()
    assert (optimizer.state[model.weight]["master"] < 3).all()


@pytest.mark.parametrize("model_first", [True, False])
def test_resuming_keeps_the_bits_in_either_order(model_first):
    params, others = parameters(torch.bfloat16), parameters(torch.bfloat16)
    first, second = (optim.AdamW(each, master_weights=True) for each in (params, others))
    first.step()
    second.step()
    loads = [lambda: torch._foreach_copy_(others, params), lambda: second.load_state_dict(first.state_dict())]
    with torch.no_grad():
        for load in loads if model_first else loads[::-1]:
            load()
    for param, other in zip(params, others, strict=True):
        other.grad = param.grad
    first.step()
    second.step()
    torch.testing.assert_close(
        (others, second.state_dict()["state"]), (params, first.state_dict()["state"]), rtol=0, atol=0
    )
    assert first.state[params[0]]["step"] == 2


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adagrad, optim.Lamb])
@pytest.mark.parametrize("origin", ["new", "loaded", "copied"])
def test_a_held_state_dict_is_live_throughout(kind, origin):
    params = parameters()
    late, params[1].grad = params[1].grad, None
    optimizer = kind(params)
    optimizer.step()
    if origin == "loaded":
        optimizer.load_state_dict(optimizer.state_dict())
    elif origin == "copied":
        optimizer = copy.deepcopy(optimizer)
    held = dict(optimizer.state_dict()["state"][0])
    params = optimizer.param_groups[0]["params"]
    params[0].grad, params[1].grad = torch.ones(37), late
    optimizer.step()
    params += parameters(lengths=[3] * 9)  # more than there was room for
    optimizer.step()
    assert held["step"] == 3
    assert all(value is optimizer.state[params[0]][name] for name, value in held.items())


def test_each_tensor_of_a_state_dict_is_saved_alone():
    optimizer = optim.AdamW(parameters())
    optimizer.step()
    torch.save(optimizer.state_dict(), stored := io.BytesIO())
    stored.seek(0)
    for states in (optimizer.state_dict()["state"], torch.load(stored)["state"]):
        tensors = [value for state in states.values() for value in state.values()]
        assert [each.untyped_storage().nbytes() for each in tensors] == [each.nbytes for each in tensors]
        assert len({each.untyped_storage().data_ptr() for each in tensors}) == 6


def test_a_count_in_shared_memory_stays_there():
    [param] = parameters(lengths=[3])
    optimizer, exact = optim.Adam([param]), param.detach().double()
    reference, exact.grad = torch.optim.Adam([exact]), param.grad.double()
    for number in range(3):
        optimizer.step()
        reference.step()
        count = optimizer.state[param]["step"]
        assert (count.is_shared(), count.item()) == (number > 0, number + 1)
        count.share_memory_()
    assert_matches(param, exact)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_step_invalidates_graphs_that_saved_its_state(kind, is_replaced):
    params = parameters(torch.bfloat16)
    optimizer = kind(params, master_weights=True)
    optimizer.step()
    state, weight = optimizer.state[params[0]], torch.ones((), requires_grad=True)
    if is_replaced:
        state.update({name: value.clone() for name, value in state.items()})
    for _ in range(2):
        losses = [(weight * value).sum() for value in state.values()]
        optimizer.step()
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_tensors_with_no_version_are_stepped():
    with torch.inference_mode():
        params = [torch.ones(3), torch.ones(3)]
    params[1].data = torch.ones(3)  # no longer an inference tensor, and still without a version
    params[0].grad = params[1].grad = torch.ones(3)
    optimizer = optim.SGD(params, lr=0.25)
    with torch.inference_mode():
        optimizer.step()
    optimizer.step()
    assert [each.tolist() for each in params] == [[0.5] * 3] * 2


def test_the_moments_of_a_parameter_with_no_gradient_stay_valid():
    params, weight = parameters(), torch.ones((), requires_grad=True)
    optimizer = optim.AdamW(params)
    optimizer.step()
    params[0].grad, moment = None, optimizer.state[params[0]]["exp_avg"]
    loss = (weight * moment).sum()
    optimizer.step()
    loss.backward()
    assert weight.grad == moment.sum()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_signal_waits_for_the_whole_step(number, steps_before):
    params = parameters()
    twins = copy.deepcopy(params)
    ours, undisturbed = (optim.AdamW([{"params": [param]} for param in each]) for each in (params, twins))
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad
    for _ in range(steps_before):
        ours.step()
        undisturbed.step()
    undisturbed.step()

    def interrupted(function, *arguments):
        signal.raise_signal(number)
        return function(*arguments)

    before = signal.signal(number, signal.default_int_handler)
    try:
        with launching_through(interrupted), pytest.raises(KeyboardInterrupt):
            ours.step()
    finally:
        assert signal.signal(number, before) is signal.default_int_handler
    torch.testing.assert_close(
        (params, ours.state_dict()["state"]), (twins, undisturbed.state_dict()["state"]), rtol=0, atol=0
    )


def test_a_launch_that_fails_is_not_counted():
    params = parameters()
    optimizer = optim.AdamW(params)
    optimizer.step()
    with launching_through(lambda *_: 1 / 0), pytest.raises(opkiln.OpkilnError, match="ZeroDivisionError"):
        optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1


def test_a_step_leaves_a_c_librarys_signal_handler_in_place(tmp_path):

    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    with (tmp_path / "stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks, chain=True)
        try:
            optim.AdamW(parameters()).step()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, before)
    assert seen == [1]
    assert "most recent call first" in (tmp_path / "stacks").read_text()


def test_another_thread_may_step():
    params = parameters()
    optimizer = optim.AdamW(params)
    thread = threading.Thread(target=optimizer.step)
    thread.start()
    thread.join()
    assert optimizer.state[params[0]]["step"] == 1
