import copy
import inspect
import io
import mmap
import pickle
import tracemalloc

import pytest
import torch

import opkiln
from opkiln import lang as kl
from opkiln import optim
from support import assert_matches, run_python

LENGTHS = [1, 7, 8, 9, 1023, 1025, 40000, 0]


class PlainLion(torch.optim.Optimizer):
    """The paper's algorithm."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                p -= group["lr"] * (p.grad.lerp(momentum, group["betas"][0]).sign() + group["weight_decay"] * p)
                momentum.lerp_(p.grad, 1 - group["betas"][1])


class PlainLamb(torch.optim.Optimizer):
    """The paper's algorithm."""

    def __init__(self, params, lr=1e-3, weight_decay=0.0, max_trust=float("inf"), bias_correction=True):
        super().__init__(params, {"lr": lr, "decay": weight_decay, "top": max_trust, "correct": bias_correction})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                t = state["step"] = state.get("step", 0) + 1
                m = state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * p.grad
                v = state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * p.grad**2
                if group["correct"]:
                    m, v = m / (1 - 0.9**t), v / (1 - 0.999**t)
                update = m / (v.sqrt() + 1e-6) + group["decay"] * p
                trust = min(p.norm() / update.norm(), group["top"]) if p.norm() and update.norm() else 1
                p -= group["lr"] * trust * update


CASES = [
    (optim.AdamW, torch.optim.AdamW, {}),
    (optim.AdamW, torch.optim.AdamW, {"amsgrad": True, "maximize": True, "betas": (0.8, 0.5)}),
    (optim.Adam, torch.optim.Adam, {"weight_decay": 0.1, "eps": 1e-3}),
    (optim.Adam, torch.optim.Adam, {"weight_decay": 0.1, "maximize": True, "decoupled_weight_decay": True}),
    (
        optim.Adagrad,
        torch.optim.Adagrad,
        {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5},
    ),
    (optim.Adagrad, torch.optim.Adagrad, {"maximize": True}),
    (optim.SGD, torch.optim.SGD, {"weight_decay": 0.1}),
    (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    # Betas that are exact in binary, so that a blend that is zero has no sign in any precision.
    (optim.Lion, PlainLion, {"weight_decay": 0.1, "betas": (0.75, 0.875)}),
    (optim.Lamb, PlainLamb, {"weight_decay": 0.1}),
    (optim.Lamb, PlainLamb, {"max_trust": 0.2, "bias_correction": False}),
]
TORCH_CASES = [case for case in CASES if case[1].__module__.startswith("torch.")]
ALL = [optim.AdamW, optim.Adam, optim.Adagrad, optim.SGD, optim.Lion, optim.Lamb]


def parameters(dtype=torch.float32, lengths=LENGTHS):
    ours = [torch.randn(length).to(dtype).requires_grad_() for length in lengths]
    return ours, [p.detach().double().requires_grad_() for p in ours]


def set_gradients(*models, missing=lambda position: False):
    for position, versions in enumerate(zip(*models, strict=True)):
        grad = torch.randn_like(versions[0])
        for p in versions:
            p.grad = None if missing(position) else grad.to(p.dtype, copy=True)


def snapshot(optimizer):
    params = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    return params, copy.deepcopy(optimizer.state_dict()["state"])


@pytest.mark.parametrize(("ours", "theirs", "options"), CASES)
def test_follows_the_reference_with_groups_a_scheduler_and_missing_gradients(ours, theirs, options):
    models = parameters()
    optimizers = [
        kind([{"params": params[:3]}, {"params": params[3:], "lr": 0.03}], lr=0.01, **options)
        for kind, params in zip((ours, theirs), models, strict=True)
    ]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 10) for each in optimizers]
    for step in range(8):
        set_gradients(*models, missing=lambda position, step=step: (position + step) % 3 == 0)
        for each in (*optimizers, *schedulers):
            each.step()
    for mine, reference in zip(*models, strict=True):
        assert_matches(mine, reference)
        state, expected = optimizers[0].state[mine], optimizers[1].state[reference]
        assert state.keys() == expected.keys()
        for name in state:
            if name == "step":
                assert float(state[name]) == float(expected[name])
            else:
                assert_matches(state[name], expected[name], scale=1)  # the size of a gradient


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("ours", "theirs", "options"), [CASES[0], CASES[4], CASES[8], CASES[9], CASES[10]])
def test_master_weights_follow_float64(ours, theirs, options, dtype):
    models = parameters(dtype)
    for model, extra in zip(models, parameters(lengths=[50]), strict=True):
        model += extra  # a float32 parameter in the same group needs no master
    mine, reference = ours(models[0], master_weights=True, **options), theirs(models[1], **options)
    for _ in range(5):
        set_gradients(*models)
        mine.step()
        reference.step()
    assert "master" not in mine.state[models[0][-1]]
    for p, expected in zip(*models, strict=True):
        assert_matches(mine.state[p].get("master", p), expected)
        assert torch.equal(p, mine.state[p].get("master", p).to(p.dtype))


@pytest.mark.parametrize("fp32_state", [False, True])
def test_mixed_dtypes_round_once_per_step(fp32_state):
    ours = [torch.randn(1025).to(dtype).requires_grad_() for dtype in (torch.bfloat16, torch.float32, torch.float16)]
    exact = [p.detach().double().requires_grad_() for p in ours]
    mine, reference = optim.AdamW(ours, lr=0.1, fp32_state=fp32_state), torch.optim.AdamW(exact, lr=0.1)
    set_gradients(ours, exact)
    mine.step()
    reference.step()
    for p, expected in zip(ours, exact, strict=True):
        assert_matches(p, expected)
        assert mine.state[p]["exp_avg"].dtype == (torch.float32 if fp32_state else p.dtype)
        assert_matches(mine.state[p]["exp_avg"], reference.state[expected]["exp_avg"])


@pytest.mark.parametrize(("ours", "theirs", "options"), TORCH_CASES)
def test_state_dicts_load_in_both_directions(ours, theirs, options):
    params, exact = parameters()
    reference = theirs(exact, **options)
    optimizer = ours(params, **options)
    assert optimizer.state_dict()["param_groups"] == reference.state_dict()["param_groups"]
    for kind in (theirs, ours, theirs, ours):
        for step in range(2):
            set_gradients(params, exact, missing=lambda position, step=step: position == step)
            optimizer.step()
            reference.step()
        stored = io.BytesIO()
        torch.save(optimizer.state_dict(), stored)
        stored.seek(0)
        optimizer = kind(params, lr=123.0)
        optimizer.load_state_dict(torch.load(stored))
    for p, expected in zip(params, exact, strict=True):
        assert_matches(p, expected)


@pytest.mark.parametrize("options", [{}, {"fp32_state": True}, {"master_weights": True}])
@pytest.mark.parametrize("resume", ["state_dict", "deepcopy", "pickle"])
def test_resuming_keeps_dtypes_and_bits(options, resume):
    params, _ = parameters(torch.bfloat16)
    first = optim.AdamW(params, lr=0.01, **options)
    set_gradients(params)
    first.step()
    if resume == "state_dict":
        second = optim.AdamW([p.detach().clone().requires_grad_() for p in params])
        second.load_state_dict(first.state_dict())
    else:
        second = copy.deepcopy(first) if resume == "deepcopy" else pickle.loads(pickle.dumps(first))
    for _ in range(2):
        set_gradients(params, second.param_groups[0]["params"])
        first.step()
        second.step()
    torch.testing.assert_close(snapshot(second), snapshot(first), rtol=0, atol=0)


def test_a_master_copy_that_torch_rounded_is_made_again():
    params, _ = parameters(torch.bfloat16, [9])
    ours, theirs = optim.AdamW(params, master_weights=True), torch.optim.AdamW(params, lr=0.5)
    set_gradients(params)
    ours.step()
    theirs.load_state_dict(ours.state_dict())
    params[0].data += 1
    ours.load_state_dict(theirs.state_dict())
    before = params[0].detach().float()
    ours.step()
    assert (ours.state[params[0]]["master"] - before).abs().max() < 0.01


def test_state_that_the_user_replaces_is_the_state_that_is_used():
    params, exact = parameters(lengths=[9, 9])
    optimizers = optim.AdamW(params), torch.optim.AdamW(exact)
    for step in range(4):
        set_gradients(params, exact)
        for optimizer, model in zip(optimizers, (params, exact), strict=True):
            optimizer.step()
            state = optimizer.state[model[0]]
            if step == 0:
                state["exp_avg"], state["step"] = state["exp_avg"] * 3, torch.tensor(40.0)
            elif step == 1:
                state["exp_avg_sq"].data = state["exp_avg_sq"] * 2
                model[1].data = model[1].data + 1
            elif step == 2:
                del optimizer.state[model[1]]
    for p, expected in zip(params, exact, strict=True):
        assert_matches(p, expected)


@pytest.mark.parametrize("case", [CASES[0], CASES[10]], ids=["AdamW", "Lamb"])
def test_parameters_and_gradients_in_awkward_and_far_layouts(case):
    layouts = [((1, 3), 0), ((20, 2), 100), ((9, 1), 201), ((2**30, 1), 300), ((5, 1), 2**31 + 401)]
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)  # untouched pages cost no memory
    memories = [torch.frombuffer(mmap.mmap(-1, 4 * (2**31 + 500), flags), dtype=torch.float32) for _ in range(2)]
    params, grads = ([memory.as_strided((3, 5), *layout) for layout in layouts] for memory in memories)
    exact = [p.normal_().double() for p in params]
    ours, theirs = case[0](params, **case[2]), case[1](exact, **case[2])
    for _ in range(3):
        given = [torch.randn(5).expand(3, 5), *(grad.normal_() for grad in grads[:0:-1])]
        for p, reference, grad in zip(params, exact, given, strict=True):
            p.grad = grad
            reference.grad = p.grad.double()
        ours.step()
        theirs.step()
    for p, expected in zip(params, exact, strict=True):
        assert_matches(p, expected)
        p.zero_()
    assert not any(memories[0][start : start + 500].any() for start in (0, 2**30, 2**31))


def test_closure_tensor_rate_added_group_and_channels_last():
    model = torch.nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
    exact = copy.deepcopy(model).double()
    x = torch.randn(2, 3, 6, 6)
    losses = []
    for kind, net in ((optim.AdamW, model), (torch.optim.AdamW, exact)):
        optimizer = kind([net.weight], lr=torch.tensor([2.0**-7]))
        optimizer.add_param_group({"params": [net.bias], "lr": 0.1})

        def closure(net=net, optimizer=optimizer):
            optimizer.zero_grad()
            loss = net(x.to(net.weight.dtype)).square().mean()
            loss.backward()
            return loss

        losses.append(torch.stack([optimizer.step(closure) for _ in range(4)]))
    assert_matches(*losses)
    assert losses[0][-1] < losses[0][0]


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.Adagrad, optim.SGD])
def test_takes_torchs_arguments_and_defaults(kind):
    theirs = getattr(torch.optim, kind.__name__)
    expected = inspect.signature(theirs).parameters
    assert list(inspect.signature(kind).parameters)[: len(expected)] == list(expected)
    params, _ = parameters()
    assert kind(params, 0.5).defaults == theirs(params, 0.5).defaults
    assert isinstance(kind(params), theirs)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize(("option", "value"), [("lr", -1.0), ("weight_decay", -1.0), ("max_grad_norm", 0)])
def test_bad_settings_are_refused(kind, option, value):
    with pytest.raises(ValueError, match=f"{option}|learning rate"):
        kind(parameters()[0], **{option: value})


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("fault", ["sparse", "shape", "rate", "freed", "shrunk", "expanded"])
def test_a_refused_step_changes_nothing(fault, steps_before):
    params, _ = parameters(lengths=[5, 6, 7, 7])
    optimizer = optim.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    set_gradients(params)
    for _ in range(steps_before):
        optimizer.step()
    if fault == "sparse":
        params[3].grad = params[3].grad.to_sparse()
    elif fault == "shape":
        params[3].grad.data = torch.zeros(8)
    elif fault == "rate":
        optimizer.param_groups[1]["lr"] = "fast"
    elif fault in ("freed", "shrunk"):
        params[3].grad.untyped_storage().resize_(0 if fault == "freed" else 24)
    else:
        params[3].data = torch.ones(1).expand(7)
    before = snapshot(optimizer)
    with pytest.raises(opkiln.ArgumentError, match=r"group 1.*'(grad|lr|param)'"):
        optimizer.step()
    torch.testing.assert_close(snapshot(optimizer), before, rtol=0, atol=0)


def test_a_failed_build_changes_nothing(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/sh\ngrep -qs "master=" kernels0.c && { echo "error: no" >&2; exit 1; }\nexec gcc "$@"\n'
    )
    compiler.chmod(0o755)
    code = """
        import pytest, torch, opkiln
        params = [torch.ones(3, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.bfloat16)]
        optimizer = opkiln.optim.AdamW([{"params": [p]} for p in params], lr=0.5, master_weights=True)
        sum(p.sum() for p in params).backward()
        with pytest.raises(opkiln.BuildError, match="master=float32"):
            optimizer.step()
        print([p.tolist() for p in params], len(optimizer.state))
    """
    assert run_python(code, env={"CC": compiler}).stdout.strip() == "[[1.0, 1.0, 1.0], [1.0, 1.0, 1.0]] 0"


def test_a_step_invalidates_graphs_that_saved_the_parameter():
    [p], _ = parameters(lengths=[5])
    loss = (p * p).sum()
    set_gradients([p])
    optim.AdamW([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("ours", "theirs", "options"), [CASES[2], CASES[4], CASES[8], CASES[9], CASES[10]])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_with_clipping_folded_in(ours, theirs, options, unscale_first):
    params, exact = parameters(lengths=[9, 1025])
    optimizer, reference = ours(params, max_grad_norm=20.0, **options), theirs(exact, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for factor in (1.0, float("inf"), 0.01, 3.0):
        optimizer.zero_grad()
        scaler.scale(sum((factor * p**2).sum() for p in params)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if factor != float("inf"):
            reference.zero_grad()
            sum((factor * p**2).sum() for p in exact).backward()
            assert optimizer.grad_norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(exact, 20.0)), rel=1e-5)
            reference.step()
    assert scaler.get_scale() == 512
    for p, expected in zip(params, exact, strict=True):
        assert_matches(p, expected)


def test_step_can_scale_gradients_without_writing_them():
    p = torch.zeros(3, requires_grad=True)
    p.grad = torch.ones(3)
    optim.SGD([p], lr=1.0).step(grad_scale=0.25)
    assert p.tolist() == [-0.25] * 3
    assert p.grad.tolist() == [1] * 3


def test_a_users_op_becomes_an_optimizer():
    @opkiln.op
    def rmsprop_step(param: kl.InOut, grad: kl.Tensor, square_avg: kl.InOut, lr: float, alpha: float) -> None:
        square_avg[...] = alpha * square_avg + (1 - alpha) * grad * grad
        param -= lr * grad / (kl.sqrt(square_avg) + 1e-8)

    class RMSprop(optim.FusedOptimizer):
        update = rmsprop_step

    params, exact = parameters()
    ours, theirs = RMSprop(params, {"lr": 0.01, "alpha": 0.9}), torch.optim.RMSprop(exact, lr=0.01, alpha=0.9)
    for _ in range(3):
        set_gradients(params, exact)
        ours.step()
        theirs.step()
    for p, expected in zip(params, exact, strict=True):
        assert_matches(p, expected)
    with pytest.raises(opkiln.ArgumentError, match="max_grad_norm needs the op 'rmsprop_step' to take"):
        RMSprop(params, {}, max_grad_norm=1)


def test_float64_parameters_fall_back(allow_fallback):
    _, ours = parameters(lengths=[5, 0, 9])
    exact = copy.deepcopy(ours)
    set_gradients(ours, exact)
    with pytest.warns(opkiln.FallbackWarning, match="float64"):
        optim.AdamW(ours).step()
    torch.optim.AdamW(exact).step()
    for p, expected in zip(ours, exact, strict=True):
        assert_matches(p, expected)


def test_a_compiled_step_matches():
    params, exact = parameters(lengths=[9])
    ours, theirs = optim.AdamW(params), torch.optim.AdamW(exact)
    step = torch.compile(ours.step, backend="aot_eager")
    for _ in range(3):
        set_gradients(params, exact)
        step()
        theirs.step()
    assert_matches(params[0], exact[0])


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Lamb])
def test_a_step_allocates_nothing_that_grows_with_the_parameters(kind):
    [p], _ = parameters(torch.bfloat16, [1 << 22])
    set_gradients([p])
    optimizer = kind([p], max_grad_norm=1.0)
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # sees NumPy, which holds the kernels' workspace
        optimizer.step()
        numpy_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert numpy_peak + sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < p.nbytes / 100


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda value: setattr(value, "data", value.clone())])
def test_state_may_be_moved_to_other_memory(move):
    params, exact = parameters(lengths=[4, 5])
    ours, theirs = optim.Adam(params, lr=0.1), torch.optim.Adam(exact, lr=0.1)
    for _ in range(3):
        set_gradients(params, exact)
        ours.step()
        theirs.step()
        for value in ours.state[params[1]].values():
            move(value)
    assert ours.state[params[1]]["step"] == 3
    assert_matches(params[1], exact[1])


def test_foreign_state_is_neither_a_master_copy_nor_momentum():
    [p], _ = parameters(lengths=[3])
    p.data.fill_(1)
    p.grad = torch.ones(3)
    optimizer = optim.SGD([p], lr=0.5, momentum=0.9, dampening=0.5)
    stored = optimizer.state_dict()
    optimizer.load_state_dict({**stored, "state": {0: {"master": torch.zeros(3), "note": "mine"}}})
    optimizer.step()
    assert p.tolist() == [0.5] * 3


@pytest.mark.parametrize("master_weights", [False, True])
def test_experts_that_skip_steps_keep_their_own_counts_in_one_buffer(master_weights):
    dtypes = [torch.float32, torch.bfloat16 if master_weights else torch.float32] * 15
    ours = [torch.randn(5).to(dtype).requires_grad_() for dtype in dtypes]
    theirs = [param.detach().float().clone().requires_grad_() for param in ours]
    optimizer, reference = optim.AdamW(ours, master_weights=master_weights), torch.optim.AdamW(theirs)
    buffers = []
    for _ in range(30):
        for param, twin in zip(ours, theirs, strict=True):
            param.grad = None if torch.rand(()) < 0.3 else torch.randn_like(param)
            twin.grad = None if param.grad is None else param.grad.float()
        optimizer.step()
        reference.step()
        buffers.append({id(counts) for counts in optimizer._step_counts.values()})
    assert all(held == buffers[-1] for held in buffers[10:])
    for param, twin in zip(ours, theirs, strict=True):
        assert optimizer.state[param]["step"] == reference.state[twin]["step"]
        torch.testing.assert_close(optimizer.state[param].get("master", param), twin)


def test_a_step_count_that_two_parameters_share_is_parted():
    params = [torch.ones(3, requires_grad=True) for _ in range(2)]
    optimizer = optim.AdamW(params)
    for param in params:
        param.grad = torch.ones(3)
    optimizer.step()
    optimizer.state[params[1]]["step"] = optimizer.state[params[0]]["step"]
    optimizer.step()
    params[1].grad = None
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [3, 2]
