"""Against DeepSpeed's own cpu_adam, its plain-torch kernels for the NPU, and torch. A fallback would be an error."""

import signal

import pytest
import torch

import opkiln
from drop_in.backends import BACKENDS, on
from intercepting import launching_through
from support import assert_matches

pytestmark = pytest.mark.deepspeed

PAIRS = [(torch.float32,) * 2] + [
    (short, state) for short in (torch.float16, torch.bfloat16) for state in (short, torch.float32)
]
# DeepSpeed takes the betas as float32, and these are the same there.
ADAM = (0.01, 0.875, 1 - 2**-7, 1e-6, 0.1)
NO_FLAG = torch.zeros(1, dtype=torch.int32)


def adam_tensors(size=1003, dtype=torch.float32, state=torch.float32):
    return [
        *(torch.randn(size).to(dtype) for _ in "pg"),
        torch.randn(size).to(state),
        (torch.rand(size) + 0.1).to(state),
    ]


def copies(tensors, dtype=None):
    return [each.detach().to(dtype or each.dtype, copy=True) for each in tensors]


def assert_all_match(tensors, expected):
    for actual, wanted in zip(tensors, expected, strict=True):
        assert_matches(actual, wanted.double())


@pytest.fixture
def adams(stock_adam, builders):
    """Optimizer 900 is Adam in both modules, and 901 is AdamW."""
    modules = builders.CPUAdamBuilder().load(), stock_adam
    assert modules[0] is not modules[1]
    for module in modules:
        for mode in (0, 1):
            module.create_adam(900 + mode, *ADAM, bool(mode), False)
    return modules


def test_cpu_adam_has_every_function_of_deepspeeds(adams):
    ours, stock = adams
    assert [name for name in dir(stock) if not name.startswith("_") and not hasattr(ours, name)] == []
    with pytest.raises(AttributeError, match=r"cpu_adam module has no 'adam_next'.*OPKILN_DEEPSPEED"):
        ours.adam_next()


@pytest.mark.parametrize(("dtype", "state"), PAIRS, ids=str)
@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("optimizer", [900, 901])
def test_cpu_adam_matches_deepspeeds(adams, optimizer, corrected, dtype, state):
    ours, stock = adams
    for step, function, extra in [(1, "adam_update", ()), (7, "adam_update", ()), (3, "adam_update_scaled", (0.25,))]:
        tensors = adam_tensors(dtype=dtype, state=state)
        expected = copies(tensors, torch.float32)
        assert getattr(ours, function)(optimizer, step, *ADAM, corrected, *tensors, *extra) == 0
        getattr(stock, function)(optimizer, step, *ADAM, corrected, *expected, *extra)
        assert_all_match(tensors, expected)


def test_pieces_with_a_copy_give_the_bits_of_one_call(deepspeed, builders):
    params = [each.requires_grad_() for each in copies([torch.randn(1003)] * 2)]
    params[0].grad = params[1].grad = torch.randn(1003)
    whole, in_pieces = (deepspeed.ops.adam.DeepSpeedCPUAdam([each], weight_decay=0.1) for each in params)
    short = torch.full((1003,), torch.nan, dtype=torch.bfloat16)
    for _ in range(2):
        whole.step(grad_scale=0.3)
        in_pieces.step(grad_scale=0.3, bf16_copy=(37, lambda _, at, count: short[at : at + count], lambda *_: None))
    assert torch.equal(*params) and torch.equal(short, params[0].bfloat16())
    assert torch.equal(whole.state[params[0]]["exp_avg_sq"], in_pieces.state[params[1]]["exp_avg_sq"])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("repeats", [False, True])
def test_a_step_of_many_parameters_matches_deepspeeds_and_ends_before_its_hooks(
    deepspeed, stock_adam, builders, launches, repeats
):
    start = [torch.randn(size) for size in (5, 1003, 64, 7, 33)]
    sides = [[each.requires_grad_() for each in copies(start)] for _ in range(2)]
    ours, stock = (
        deepspeed.ops.adam.DeepSpeedCPUAdam(
            [{"params": params[:3] + params[:1] * repeats}, {"params": params[3:], "lr": 0.1}], betas=ADAM[1:3]
        )
        for params in sides
    )
    stock.ds_opt_adam = stock_adam
    stock_adam.create_adam(stock.opt_id, *ADAM, True, False)
    seen = []
    ours.register_step_post_hook(lambda *_: seen.append(copies(sides[0])))
    for step in range(3):
        for number, (mine, theirs) in enumerate(zip(*sides, strict=True)):
            mine.grad = theirs.grad = None if (step, number) == (1, 2) else torch.randn_like(mine)
        stock.step()
        assert ours.step(lambda: 7) == 7
        assert_all_match(seen.pop(), sides[1])
        assert not seen and (len(launches) == 2) == (step > 0 and not repeats)
        launches.clear()


def test_rollback_matches_deepspeeds(adams):
    tensors = adam_tensors()
    tensors[0][5], tensors[3][:100] = torch.inf, 0.001
    expected = copies(tensors)
    for module, each in zip(adams, (tensors, expected), strict=True):
        assert module.adam_rollback(901, 3, *ADAM, True, *each) == 0
    assert_all_match(tensors, expected)
    assert tensors[0][5] == 0 and tensors[3].min() == 0


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("optimizer", [900, 901])
def test_rollback_undoes_the_step_that_was_made(adams, optimizer, corrected):
    tensors = adam_tensors()
    before = copies(tensors)
    adams[1].adam_update(optimizer, 3, *ADAM, corrected, *tensors)
    adams[0].adam_rollback(optimizer, 3, *ADAM, corrected, *tensors)
    assert_all_match(tensors, before)


def test_zenflow_gets_deepspeeds_module_with_the_same_optimizers(stock_adam, builders):
    ours = builders.CPUAdamBuilder.module_class(lambda: builders.CPUAdamBuilder.original().load())
    ours.create_adam(910, *ADAM, False, False)
    assert ours.zenflow_adam_create is stock_adam.zenflow_adam_create
    ours.create_adam(911, *ADAM, True, False)
    for optimizer in (910, 911):
        tensors = adam_tensors()
        expected = copies(tensors)
        ours.adam_update(optimizer, 2, *ADAM, True, *tensors)
        stock_adam.adam_update(optimizer, 2, *ADAM, True, *expected)
        assert_all_match(tensors, expected)


def test_layouts_and_number_types_that_deepspeed_takes(adams):
    ours, stock = adams
    numbers = (torch.tensor(ADAM[0]), *ADAM[1:])
    for arrange in (
        lambda p, g, m, v: (p, g, m, v),
        lambda p, g, m, v: (p.view(6, 10), g, m.view(10, 6), v),
        lambda *tensors: [each.view(6, 10).t() for each in tensors],
        lambda *tensors: [each[::2] for each in tensors],
        lambda p, g, m, v: (torch.nn.Parameter(p), g, m, v),
        lambda *tensors: [each[:0] for each in tensors],
    ):
        for _ in range(2):  # the second call finds a plan
            tensors = adam_tensors(60)
            expected = copies(tensors)
            ours.adam_update(901, torch.tensor(2), *numbers, True, *arrange(*tensors))
            stock.adam_update(901, 2, *ADAM, True, *(each.detach() for each in arrange(*expected)))
            assert_all_match(tensors, expected)


def test_bad_calls_are_refused_even_after_good_ones(adams):
    ours = adams[0]
    param, grad, *state = adam_tensors(64)
    for _ in range(2):
        ours.adam_update(901, 1, *ADAM, True, param, grad, *state)
    before, freed = param.clone(), torch.zeros(64)
    freed.untyped_storage().resize_(0)
    for optimizer, bad, message in [
        (901, param, "shares memory"),
        (901, freed, "no memory behind it"),
        (901, grad[:1], r"shapes \(64,\), \(1,\)"),
        (901, grad.int(), "int32"),
        (77777, grad, "no optimizer 77777"),
    ]:
        with pytest.raises(opkiln.ArgumentError, match=message):
            ours.adam_update(optimizer, 1, *ADAM, True, param, bad, *state)
    assert torch.equal(param, before)


@pytest.mark.parametrize("sparse", [False, True])
def test_cpu_adagrad_matches_torchs(deepspeed, builders, sparse):
    ours, theirs = (torch.nn.Parameter(each) for each in copies([torch.randn(9, 33)] * 2))
    settings = {"lr": 0.1, "eps": 1e-6, "weight_decay": 0 if sparse else 0.1}
    optimizers = (
        deepspeed.ops.adagrad.DeepSpeedCPUAdagrad([ours], **settings),
        torch.optim.Adagrad([theirs], **settings),
    )
    for step in range(3):
        theirs.grad = torch.randn(9, 33) * (torch.arange(9) != step)[:, None]
        ours.grad = theirs.grad.to_sparse(1) if sparse else theirs.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(ours.grad.to_dense(), theirs.grad)
    assert_all_match([ours], [theirs])


def test_ctrl_c_waits_for_a_step_and_the_step_marks_its_state(deepspeed, builders):
    params = [torch.nn.Parameter(torch.zeros(4)) for _ in range(2)]
    params[0].grad = params[1].grad = torch.ones(4)
    optimizer = deepspeed.ops.lion.DeepSpeedCPULion([{"params": params}], lr=0.5)
    optimizer.step()
    state = optimizer.state[params[0]]
    version = state["exp_avg"]._version

    def interrupted(function, *arguments):
        signal.raise_signal(signal.SIGINT)
        return function(*arguments)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with launching_through(interrupted), pytest.raises(KeyboardInterrupt):
        optimizer.step()
    signal.signal(signal.SIGINT, before)
    assert (state["step"], params[0].tolist()) == (2, [-1] * 4)
    assert state["exp_avg"]._version > version


@pytest.mark.parametrize(("dtype", "state"), PAIRS, ids=str)
def test_cpu_lion_matches_deepspeeds_reference(builders, dtype, state):
    from deepspeed.ops.op_builder.npu.fused_lion import NPUFusedLion

    for step in (1, 2):
        param, grad, average, _ = adam_tensors(dtype=dtype, state=state)
        expected = copies([grad, param, average], torch.float32)
        builders.CPULionBuilder().load().lion_update(0, step, 0.1, 0.9, 0.99, 0.1, param, grad, average)
        NPUFusedLion.multi_tensor_lion(0, NO_FLAG, [[each] for each in expected], 0.1, 0.9, 0.99, step, 0.1)
        assert_all_match([grad, param, average], expected)


@pytest.mark.parametrize("name", ["DeepSpeedCPULion", "FusedLion"])
def test_lion_at_exactly_zero_only_decays(deepspeed, builders, name):
    param = torch.nn.Parameter(torch.ones(4))
    param.grad = torch.tensor([0.0, -0.0, 1.0, -1.0])
    optimizer = getattr(deepspeed.ops.lion, name)([param], lr=0.25, betas=(0.25, 0.5), weight_decay=0.5)
    optimizer.step()
    assert param.tolist() == [0.875, 0.875, 0.625, 1.125]
    optimizer.step()
    assert param.tolist() == [0.765625, 0.765625, 0.296875, 1.234375]
    assert optimizer.state[param]["exp_avg"].tolist() == [0, 0, 0.75, -0.75]


@pytest.mark.parametrize("backend", BACKENDS)
def test_fused_adam_matches_deepspeeds_whatever_the_flag(adams, builders, backend):
    module = builders.FusedAdamBuilder().load()
    for mode, corrected, flag in [(0, 1, 0), (1, 0, 0), (1, 1, 1)]:
        items = [adam_tensors(size) for size in (1003, 1, 0, 64)]
        expected = list(map(copies, items))
        params, grads, *states = map(list, zip(*items, strict=True))
        lists = [grads, params, *states]
        on(backend, module.multi_tensor_adam, 2048, NO_FLAG + flag, lists, *ADAM[:4], 5, mode, corrected, ADAM[4])
        for tensors, wanted in zip(items, expected, strict=True):
            adams[1].adam_update(900 + mode, 5, *ADAM, corrected, *wanted)
            assert_all_match(tensors, wanted)


def test_fused_lists_are_checked(builders):
    update, (param, grad, average, _) = builders.FusedLionBuilder().load().multi_tensor_lion, adam_tensors(8)
    for lists, message in [([[grad], [param]], "3 lists"), ([[grad[:1]], [param], [average]], "one shape")]:
        with pytest.raises(opkiln.ArgumentError, match=message):
            update(1, NO_FLAG, lists, 0.1, 0.9, 0.99, 1, 0.0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_fused_lion_matches_deepspeeds_reference(deepspeed, builders, backend):
    from deepspeed.ops.op_builder.npu.fused_lion import NPUFusedLion

    params = [torch.randn(70).to(dtype).requires_grad_() for dtype in (torch.float32, torch.bfloat16)]
    for param in params:
        param.grad = torch.randn_like(param)
    expected = [copies(each, torch.float32) for each in ([p.grad for p in params], params, [torch.zeros(70)] * 2)]
    optimizer = deepspeed.ops.lion.FusedLion(params, lr=0.1, betas=(0.9, 0.99), weight_decay=0.1)
    on(backend, optimizer.step)
    NPUFusedLion.multi_tensor_lion(0, NO_FLAG, expected, 0.1, 0.9, 0.99, 1, 0.1)
    assert_all_match(params + [optimizer.state[p]["exp_avg"] for p in params], expected[1] + expected[2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_fused_lamb_matches_deepspeeds_reference(builders, backend):
    from deepspeed.ops.op_builder.npu.fused_lamb import NPUFusedLamb

    ratios = []
    for size, eps_mode, corrected, has_copy in [
        (1, 1, 1, 0),
        (1, 0, 0, 1),
        (1e3, 1, 1, 0),
        (1e-4, 1, 1, 0),
        (0, 1, 1, 0),
    ]:
        param, grad, *state = adam_tensors()
        copy = torch.zeros(1003).half() if has_copy else torch.tensor([])
        tensors = [param * size, copy, *state, grad.half() if has_copy else grad]
        expected = copies(tensors, torch.float32)
        numbers = (0.01, 0.9, 0.99, 5.0, 0.01, 1e-2, 8.0, 3, eps_mode, corrected, 0.1)
        ratio = on(backend, builders.FusedLambBuilder().load().lamb, *tensors, *numbers)
        assert_all_match([ratio], [NPUFusedLamb.lamb(*expected, *numbers).view(1)])
        assert_all_match(tensors, expected)
        ratios.append(ratio.item())
    assert ratios[2:] == pytest.approx([5, 0.01, 1])


def test_fused_lamb_works_where_deepspeed_has_a_stub(deepspeed, builders):
    param = torch.nn.Parameter(torch.full((4,), 2.0))
    param.grad = torch.ones(4)
    optimizer = deepspeed.ops.lamb.FusedLamb([param], lr=0.1, betas=(0.5, 0.75), eps=0, bias_correction=False)
    optimizer.step()
    assert optimizer.get_lamb_coeffs() == [2] and param.tolist() == pytest.approx([1.8] * 4)
