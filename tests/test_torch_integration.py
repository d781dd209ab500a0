import copy
import pickle
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opkiln
from opkiln import lang as kl
from opkiln import ops
from support import assert_matches, run_python


def leaf(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype).requires_grad_()


def exact(*tensors):
    return [t.detach().double().requires_grad_() for t in tensors]


def plain_norm(x, w):
    return F.rms_norm(x, x.shape[-1:], w, 1e-6)


def assert_same_values_and_gradients(ours, theirs, *tensors):
    doubles = exact(*tensors)
    actual, expected = ours(*tensors), theirs(*doubles)
    assert_matches(actual, expected)
    cotangent = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, tensors, cotangent)
    for pair in zip(gradients, torch.autograd.grad(expected, doubles, cotangent.double()), strict=True):
        assert_matches(*pair)


@opkiln.op
def scaled(x: kl.Tensor, factor: float, shift: int = 0, negate: kl.Flag = False) -> kl.Tensor:
    return kl.where(negate, -x, x) * x * factor + shift


@opkiln.op
def ema(avg: kl.InOut, x: kl.Tensor, decay: float) -> None:
    avg[...] = decay * avg + (1 - decay) * x


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(12))
        self.norm = ops.rms_norm
        self.scale = scaled
        self.loss = ops.cross_entropy

    def forward(self, x):
        return self.scale(self.norm(x, self.weight), 2.0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_compiles_cold_and_warm_with_inductor():
    code = """
        import opkiln
        from opkiln import lang as kl

        @opkiln.op
        def gated(x: kl.Tensor, w: kl.Tensor, eps: float = 1e-3) -> kl.Tensor:
            return x * kl.rsqrt(kl.mean(x * x) + eps) * w

        import torch
        compiled = torch.compile(lambda x, w: gated(x.t() + 1, w).sin(), fullgraph=True)
        for rows in (4, 6, 9):
            x, w = torch.randn(8, rows, requires_grad=True), torch.randn(8, requires_grad=True)
            y, expected = compiled(x, w), torch.nn.functional.rms_norm(x.t() + 1, (8,), w, 1e-3).sin()
            torch.testing.assert_close(y, expected)
            torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, w)) for each in (y, expected)))
        assert "a fused cpu kernel" in gated.explain(x.t(), w)
        print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])
    """
    misses = [int(run_python(code, timeout=400).stdout) for _ in range(2)]
    assert misses[0] > 0 == misses[1]


@pytest.mark.parametrize("name", ["1st", "归一", "if", "Tensor"])
def test_any_name_can_be_an_operator(name):
    def product(int: kl.Tensor, 重量: kl.Tensor, Tensor: float):
        return int * 重量 * Tensor

    product.__name__ = name
    op, x = opkiln.op(standard=[{"int": kl.float32, "重量": kl.float32}])(product), leaf(3)
    compiled = torch.compile(lambda x: op(x, 重量=x, Tensor=2.0), fullgraph=True, backend="aot_eager")
    assert_same_values_and_gradients(compiled, lambda x: 2 * x * x, x)


def test_a_hand_written_kernel_compiles_and_passes_opcheck_after_its_op_is_redefined():
    def update(op, memory, x):
        op(memory[::2], x, 0.5)
        op([memory[1::2]], [x], 0.75)

    compiled = torch.compile(update, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        again, decays, memory = opkiln.op(ema.__wrapped__), [], torch.zeros(6)

        @again.kernel("cpu")
        def by_hand(avg, x, decay, decays=decays):
            decays.append(decay)
            avg.lerp_(x, 1 - decay)

        for op in (again, ema):
            compiled(op, memory, torch.ones(3))
        assert (memory.tolist(), decays) == ([0.75, 0.4375] * 3, [0.5, 0.75])
    with Recorder() as recorder:
        again(memory, torch.ones(6), 0.5)
    assert set(torch.library.opcheck(*recorder.calls[0]).values()) == {"SUCCESS"}
    assert len(decays) > 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_catalogue_compiles_without_a_graph_break(dynamic):
    target = torch.tensor([0, 3, -100, 5])

    def model(x, w, head):
        y, total = ops.add_rms_norm(x, ops.rms_norm(x, w), w)
        y = ops.rope(ops.layer_norm(y, w, None), x.cos(), x.sin(), interleaved=True)
        y = ops.swiglu(y, total) + ops.geglu(y, total, approximate="tanh") + ops.bias_gelu(y, w)
        hidden, _ = ops.lstm_cell(y, None, x[:, :3])
        y = y + ops.gru_cell(y, total, x[:, :4]).sum() + hidden.sum() + ops.dequantize(*ops.quantize(x, bits=4), bits=4)
        return ops.cross_entropy(ops.softmax(y), target) + ops.linear_cross_entropy(y, head, target, chunk_size=3)

    tensors = leaf(4, 12), leaf(12), leaf(7, 12)
    expected = model(*tensors)
    actual = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*tensors)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, tensors), torch.autograd.grad(expected, tensors))


def test_compiled_scalars_lists_and_mutation():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def update(averages, xs, decay, step):
        ema(averages, scaled(xs, decay, step, True), decay)
        ema(averages[0], xs[0], torch.full((), 0.5))
        return averages[0] + 1

    for decay, step in ((0.25, 1), (0.75, 2), (0.5, 3)):
        averages, xs = [torch.randn(3), torch.randn(5)], [torch.randn(3), torch.randn(5)]
        expected = [decay * a + (1 - decay) * (step - x * x * decay) for a, x in zip(averages, xs, strict=True)]
        expected[0] = (expected[0] + xs[0]) / 2
        torch.testing.assert_close(update(averages, xs, decay, step), expected[0] + 1)
        torch.testing.assert_close(averages, expected)


def test_a_redefined_op_is_compiled_anew():
    for factor in (2, 3):

        @opkiln.op
        def times(x: kl.Tensor) -> kl.Tensor:
            return x * factor  # noqa: B023

        compiled = torch.compile(lambda op, x: op(x), fullgraph=True, backend="aot_eager")
        assert compiled(times, torch.ones(2)).tolist() == [factor] * 2


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "opkiln":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


OPCHECK_CALLS = {
    "rms_norm": lambda: ops.rms_norm(leaf(3, 8), leaf(8)),
    "add_rms_norm": lambda: ops.add_rms_norm(leaf(3, 8), leaf(3, 8), None),
    "softmax": lambda: ops.softmax(leaf(8, 3).t()),
    "rope": lambda: ops.rope(leaf(2, 3, 8), torch.randn(3, 8), torch.randn(3, 8)),
    "cross_entropy": lambda: ops.cross_entropy(leaf(3, 8), torch.tensor([1, 0, 1])),
    "quantize": lambda: ops.quantize(torch.randn(3, 8)),
    "tensor scalar": lambda: scaled(leaf(3), torch.tensor(2.0)),
    "in place": lambda: ema(torch.randn(3), torch.randn(3), 0.5),
    "adam_step": lambda: ops.adam_step(*([torch.rand(3), torch.rand(2)] for _ in range(4)), [1.0, 2.0]),
}


@pytest.mark.parametrize("name", OPCHECK_CALLS)
def test_opcheck(name):
    with Recorder() as recorder:
        OPCHECK_CALLS[name]()
    [(operator, args)] = recorder.calls
    args = [a.detach().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a for a in args]
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, x = Block(), torch.randn(3, 12)
    exported = torch.export.export(block, (x,), strict=strict)
    assert "opkiln.rms_norm" in str(exported.graph)
    torch.testing.assert_close(exported.module()(x + 1), 2 * plain_norm(x + 1, block.weight) ** 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_jit_trace_records_the_op_and_not_its_result():
    traced = torch.jit.trace(lambda x, w: ops.rms_norm(x, w), (torch.randn(3, 8), torch.randn(8)))
    assert_same_values_and_gradients(traced, plain_norm, leaf(3, 8), leaf(8))


def test_meta_tensors_give_shapes_and_gradients():
    x = torch.empty(5, 1, 8, device="meta", dtype=torch.bfloat16, requires_grad=True)
    y, total = ops.add_rms_norm(x, torch.empty(3, 8, device="meta"), torch.empty(8, device="meta"))
    assert (y.shape, y.dtype, y.device.type, total.shape) == ((5, 3, 8), torch.bfloat16, "meta", (5, 3, 8))
    y.sum().backward()
    assert x.grad.shape == x.shape
    with pytest.raises(opkiln.ArgumentError, match="'weight' has shape"):
        ops.rms_norm(x, torch.empty(7, device="meta"))
    with pytest.raises(opkiln.ArgumentError, match="'weight' is on meta, but 'x' is on cpu"):
        ops.rms_norm(torch.ones(7), torch.empty(7, device="meta"))


def test_the_default_device_and_dtype_do_not_leak_in():
    x = torch.randn(2, 8)
    with torch.device("meta"):
        y = ops.rms_norm(x, None)
    assert_matches(y, plain_norm(x.double(), None))


def test_grad_modes():
    x, w = leaf(3, 8), leaf(8)
    for _ in range(2):  # planned, then from the remembered plan
        assert ops.rms_norm(x, w).grad_fn is not None
        with torch.no_grad():
            assert not ops.rms_norm(x, w).requires_grad
        with torch.inference_mode():
            y = ops.rms_norm(x, w)
            ema(y, y + 1, 1.0)
        assert y.is_inference()
        assert_matches(y, plain_norm(*exact(x, w)))


def test_autocast():
    layer, x, w, target = torch.nn.Linear(8, 8), torch.randn(3, 8), leaf(8), torch.tensor([0, 1, 2])
    with torch.autocast("cpu", torch.bfloat16):
        hidden = layer(x)
        y = ops.rms_norm(hidden, w)
        loss = ops.cross_entropy(y, target)
        fused = ops.linear_cross_entropy(x, layer.weight, target, layer.bias)
        assert (loss.dtype, fused.dtype) == (F.cross_entropy(y, target).dtype,) * 2
    assert_matches(y, plain_norm(*exact(hidden, w)))
    assert_matches(loss, F.cross_entropy(y.double(), target))
    assert_matches(fused, F.cross_entropy(hidden.double(), target))
    (loss + fused).backward()
    assert w.grad.dtype == layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    x, w = leaf(3, 8), leaf(8)
    doubles = exact(x, w)
    checkpoint(lambda x, w: ops.softmax(ops.rms_norm(x, w)), x, w, use_reentrant=reentrant).square().sum().backward()
    plain_norm(*doubles).softmax(-1).square().sum().backward()
    for ours, theirs in zip((x, w), doubles, strict=True):
        assert_matches(ours.grad, theirs.grad)


def test_saved_tensors_may_come_back_in_another_layout():
    def run(x, w):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
            return ops.rms_norm(x.t(), w)

    assert_same_values_and_gradients(run, lambda x, w: plain_norm(x.t(), w), leaf(8, 5), leaf(8))


def test_only_what_the_backward_pass_reads_is_kept():
    x, cos = leaf(3, 8), torch.randn(3, 8)
    y = ops.rope(x, cos, cos)
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [cos.data_ptr()] * 2
    y = ops.softmax(x)
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [y.data_ptr()]


def test_a_tensor_changed_before_the_backward_pass_is_noticed():
    x, w = leaf(3, 8), torch.randn(8)
    y = ops.rms_norm(x, w)
    ema(w, torch.ones(8), 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = ops.rms_norm(x, w)
    w.data = torch.ones(2)
    with pytest.raises(opkiln.ArgumentError, match="'weight'"):
        y.sum().backward()


@pytest.mark.parametrize("watched", [False, True])
def test_second_derivatives(watched):
    def penalty(norm, softmax):
        def function(x, w):
            [slope] = torch.autograd.grad(softmax(norm(x, w)).square().sum(), x, create_graph=True)
            return slope

        return function

    with Recorder() if watched else torch.enable_grad():
        assert_same_values_and_gradients(
            penalty(ops.rms_norm, ops.softmax),
            penalty(plain_norm, lambda x: x.softmax(-1)),
            leaf(3, 8),
            leaf(8),
        )


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
def test_function_transforms_and_forward_mode_take_the_fallback(allow_fallback):
    x, w, tangent = torch.randn(5, 3, 8), torch.randn(8), torch.randn(5, 3, 8)

    def results(norm):
        yield torch.vmap(torch.func.grad(lambda w, x: norm(x, w).sin().sum()), (None, 0))(w, x)
        yield torch.func.jvp(lambda x: norm(x, w), (x,), (tangent,))[1]
        yield torch.autograd.functional.jacobian(lambda w: norm(x, w), w, vectorize=True)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, tangent)
            yield torch.autograd.forward_ad.unpack_dual(norm(dual, w)).tangent

    ops.rms_norm(x, w)  # a remembered plan must not catch these calls
    torch.testing.assert_close(list(results(ops.rms_norm)), list(results(plain_norm)))


def test_a_gradient_is_never_lost_silently():
    with pytest.raises(opkiln.ArgumentError, match="'factor' needs a gradient"):
        scaled(torch.ones(3), torch.tensor(2.0, requires_grad=True))
    for avg, x in ((leaf(3), torch.ones(3)), (torch.ones(3), leaf(3))):
        for wrap in (lambda t: t, lambda t: [t]):
            with torch.no_grad():
                ema(wrap(avg), wrap(x), 0.5)
            with pytest.raises(opkiln.ArgumentError, match="needs a gradient, but an op that writes in place"):
                ema(wrap(avg), wrap(x), 0.5)
    xs = [leaf(2), leaf(3)]
    with torch.no_grad():
        scaled(xs, 1.0)
    sum(y.sum() for y in scaled(xs, [1.0, 2.0])).backward()
    torch.testing.assert_close([x.grad for x in xs], [2 * xs[0].detach(), 4 * xs[1].detach()])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_module_that_holds_ops_can_be_copied(clone, monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(**globals()))
    block, x = Block(), torch.randn(3, 12)
    twin = clone(block)
    assert (twin.norm, twin.scale, twin.loss) == (block.norm, block.scale, block.loss)
    assert twin.weight is not block.weight
    assert torch.equal(twin(x), block(x))


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
def test_remembered_plans_pass_over_tensors_without_plain_memory(allow_fallback):
    x = leaf(4)
    optimizer = opkiln.optim.Adam([x])
    (ops.swiglu(x, x) * 2).sum().backward()
    optimizer.step()
    x.grad = None
    ops.swiglu(x, x).sgn().sum().backward()  # sgn's gradient is a symbolic zero
    assert not x.grad.any()
    x.grad = None
    x.sgn().sum().backward()
    optimizer.step()
    assert optimizer.state[x]["step"] == 2
    jacobians = [torch.autograd.functional.jacobian(ops.softmax, x, vectorize=batched) for batched in (False, True)]
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("route", ["kernel", "operator", "plain"])
def test_an_unused_result_adds_nothing_to_a_gradient(route):
    @opkiln.op(weights=[])
    def with_norm(x: kl.Tensor):
        return x * 2, kl.sqrt(kl.sum(x * x))

    x = torch.zeros(3, requires_grad=True)
    with Recorder() if route == "operator" else torch.enable_grad():
        [slope] = torch.autograd.grad(with_norm(x)[0].sum(), x, create_graph=route == "plain")
    assert slope.tolist() == [2, 2, 2]


def test_a_gradient_survives_another_argument_being_empty():
    @opkiln.op
    def with_penalty(x: kl.Tensor, w: kl.Tensor):
        return x * w, kl.sum(w * w)

    w = torch.ones(3, requires_grad=True)
    assert torch.autograd.grad(with_penalty(torch.ones(0, 3), w)[1], w)[0].tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
def test_linear_cross_entropy_with_tied_weights_and_byte_labels(allow_fallback):
    tokens, target, w = torch.tensor([0, 3, 2, 1]), torch.tensor([156, 156, 1, 2], dtype=torch.uint8), leaf(256, 4)

    def loss(w):
        return ops.linear_cross_entropy(w[tokens], w, target)

    [expected] = torch.autograd.grad(F.cross_entropy(w[tokens] @ w.T, target), w)
    torch.testing.assert_close(torch.autograd.grad(loss(w), w, create_graph=True)[0], expected)
    torch.testing.assert_close(torch.func.grad(loss)(w), expected)
    assert "a fused cpu kernel" in ops.linear_cross_entropy.explain(w[tokens], w, target)
    with pytest.raises(opkiln.DataError):
        torch.func.grad(ops.cross_entropy)(torch.randn(2, 4), torch.tensor([1, 9]))


def test_a_loaded_op_compiles_whole_and_keeps_its_builder(allow_fallback):
    loaded = opkiln.get_builder("swiglu").load()
    compiled = torch.compile(lambda x: loaded(x, x), fullgraph=True, backend="aot_eager")
    x = leaf(3, 5)
    expected = torch.nn.functional.silu(x) * x
    torch.testing.assert_close(compiled(x), expected)
    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x), torch.autograd.grad(expected.sum(), x))
    with pytest.raises(opkiln.FallbackError, match="a loaded op never falls back"):
        compiled(x.detach().double())


def test_a_loaded_op_follows_a_gradient_that_is_added_later():
    @opkiln.op(weights=[])
    def rounded(x: kl.Tensor):
        return kl.round(x)

    loaded, x = opkiln.get_builder(rounded).load(), leaf(2)
    assert not torch.autograd.grad(loaded(x).sum(), x)[0].any()
    rounded.gradient(lambda grad, result: grad)
    assert torch.autograd.grad(loaded(x).sum(), x)[0].tolist() == [1, 1]


def test_arguments_are_checked_alike_under_a_dispatch_mode():
    with Recorder():
        assert scaled(torch.ones(1), np.float32(0.5)).item() == 0.5
        with pytest.raises(opkiln.ArgumentError, match="'weight' must be a torch tensor"):
            ops.rms_norm(torch.ones(3), 1.0)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="compiled autograd is started another way")
@pytest.mark.parametrize("is_forward_compiled", [True, False])
def test_compiled_autograd(is_forward_compiled, recwarn):
    torch._dynamo.reset()
    function = torch.compile(lambda x, w: ops.rms_norm(x, w), backend="eager") if is_forward_compiled else ops.rms_norm
    for rows in (3, 4, 5):
        x, w = tensors = leaf(rows, 8), leaf(8)
        loss = function(x, w).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=is_forward_compiled)):
            loss.backward()
        doubles = exact(x, w)
        for tensor, expected in zip(tensors, torch.autograd.grad(plain_norm(*doubles).sum(), doubles), strict=True):
            assert_matches(tensor.grad, expected, scale=4)
    assert not [warning for warning in recwarn if "_binder" in str(warning.message)]
