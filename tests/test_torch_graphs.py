"""Modules and ops in torch's graphs: fx, TorchScript, ONNX, exports with no opkiln operator, and floats that change."""

import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import opkiln
from opkiln import lang as kl
from opkiln import nn, ops
from saved_programs import Catalogue, Head, Loaded, Own, accumulate, data, expected, shifted
from support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
ANY_ROWS = ({0: torch.export.Dim("rows", min=2)},)


class Direct(torch.nn.Module):
    """Ops with no module around them: sizes as values, a `require`, parts, integers and a write to a list."""

    def forward(self, x):
        totals = [x.clone()]
        accumulate(totals, [x], [x[0, 0]])
        q, scale, _ = ops.quantize(x)
        loss = ops.cross_entropy(x, x.argmax(-1), label_smoothing=0.25)
        return ops.rope(x, x, x), loss, totals[0], shifted(x, 0.5, x.shape[0]), scale, q.abs().amax(-1).float()

    @staticmethod
    def expected(x):
        x, scale = x.double(), x.double().abs().amax(-1, keepdim=True) / 127
        rotated = x * x + torch.cat([-x[:, 4:], x[:, :4]], -1) * x
        loss = F.cross_entropy(x, x.argmax(-1), label_smoothing=0.25)
        return rotated, loss, x + x[0, 0] * x, x + len(x) / 2, scale, torch.full_like(x[:, 0], 127)


def assert_all_match(results, wanted):
    for result, each in zip(results, wanted, strict=True):
        assert_matches(result, each)


def assert_like_torchs(function):
    x = torch.randn(7, 8)
    assert_all_match(function(x), Catalogue(torch.nn).double()(x.double()))


def saved_and_loaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    assert opkiln.register_operators(file) == []
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "convert", [torch.fx.symbolic_trace, lambda model: saved_and_loaded(torch.jit.script(model))], ids=["fx", "script"]
)
def test_modules_are_their_parents_and_the_original_stays_fused(convert, launches):
    model = Catalogue(nn)
    assert_like_torchs(convert(model))
    assert not launches
    assert_like_torchs(model)
    assert len(launches) == 4


@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, torch.jit.script])
@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("RMSNorm", {"normalized_shape": (3, 4), "elementwise_affine": False}, None),
        ("LayerNorm", {"normalized_shape": (3, 4), "bias": False, "eps": 0.5}, None),
        ("Softmax", {"dim": 1}, None),
        ("CrossEntropyLoss", {"ignore_index": 1, "reduction": "none"}, torch.arange(8).view(2, 4) % 3),
        ("CrossEntropyLoss", {"weight": torch.tensor([1.0, 2, 3])}, torch.full((2, 3, 4), 1 / 3)),
    ],
)
def test_each_option_is_kept(convert, name, options, target):
    inputs = [torch.randn(2, 3, 4)] + ([] if target is None else [target])
    assert torch.equal(convert(getattr(nn, name)(**options))(*inputs), getattr(torch.nn, name)(**options)(*inputs))


def test_fx_with_an_input_that_it_does_not_trace():
    class Constant(torch.nn.Sequential):
        def forward(self, x):
            return x + self[0](torch.arange(4.0))

    traced = torch.fx.symbolic_trace(Constant(nn.LayerNorm(4)))
    assert torch.equal(traced(torch.zeros(4)), F.layer_norm(torch.arange(4.0), (4,)))


def through_onnx(model, dynamo):
    import onnxruntime

    if dynamo:
        program = torch.onnx.export(model, (data(0),), dynamo=True, dynamic_shapes=ANY_ROWS, verbose=False)
        saved = program.model_proto.SerializeToString()
    else:
        torch.onnx.export(
            model, (data(0),), file := io.BytesIO(), dynamo=False, input_names=["x"], dynamic_axes={"x": [0]}
        )
        saved = file.getvalue()
    session = onnxruntime.InferenceSession(saved)
    return lambda x: [*map(torch.from_numpy, session.run(None, {"x": x.numpy()}))]


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.extensions)])
def test_onnx(dynamo):
    model, x = Catalogue(nn).eval(), torch.randn(7, 8)
    if not dynamo:  # this exporter refuses torch's own RMSNorm
        model.layers[0] = torch.nn.Identity()
    reference = Catalogue(torch.nn).double()
    reference.layers[0] = reference.layers[0] if dynamo else model.layers[0]
    assert_all_match(through_onnx(model, dynamo)(x), reference(x.double()))
    assert_all_match(through_onnx(Direct().eval(), dynamo)(x), Direct.expected(x))


@pytest.mark.extensions
def test_onnx_from_a_program_that_holds_operators():
    assert_like_torchs(through_onnx(torch.export.export(Catalogue(nn), (data(0),), dynamic_shapes=ANY_ROWS), True))


def exported(model, strict=False):
    return torch.export.export(model, (data(0),), strict=strict, dynamic_shapes=ANY_ROWS)


@pytest.mark.parametrize("way", ["export", "trace", pytest.param("strict", marks=pytest.mark.extensions)])
def test_unfused_leaves_no_operator(way, launches):
    with opkiln.unfused():
        if way == "trace":
            modules, direct = (saved_and_loaded(torch.jit.trace(each, data(0))) for each in (Catalogue(nn), Direct()))
        else:
            modules, direct = (exported(each, way == "strict").module() for each in (Catalogue(nn), Direct()))
            assert "aten.layer_norm" in modules.code
            assert "opkiln" not in modules.code + direct.code
    launches.clear()  # torch.jit.trace checks its graph against an eager call
    assert_like_torchs(modules)
    assert_all_match(direct(x := torch.randn(7, 8)), Direct.expected(x))
    assert not launches


def test_unfused_decomposes_a_program_that_was_exported_before():
    program = exported(Own())
    assert "ops.opkiln" in program.graph_module.code
    with opkiln.unfused():
        program = program.run_decompositions()
    assert "opkiln" not in program.graph_module.code
    assert_all_match(program.module()(data(1)), expected("own"))


@pytest.mark.parametrize(
    "way",
    [
        "export",
        "decompose",
        pytest.param("decompose twice", marks=pytest.mark.extensions),
        pytest.param("onnx", marks=pytest.mark.extensions),
    ],
)
def test_linear_cross_entropy_can_be_unfused(way):
    program = None if way == "export" else exported(Head())
    if way == "decompose twice":
        with torch.no_grad():
            program = program.run_decompositions()
    if way == "onnx":
        loss = through_onnx(Head(), True)
    else:
        with opkiln.unfused():
            loss = (program.run_decompositions() if program else exported(Head())).module()
        assert "opkiln" not in loss.code
    x, weight = torch.randn(7, 8), Head().weight.double()
    assert_all_match(loss(x), [F.cross_entropy(x.double() @ weight.T, x.argmax(-1), label_smoothing=0.25)])


def test_an_unfused_program_still_checks_its_data():
    class Loss(torch.nn.Module):
        def forward(self, x, target):
            return ops.cross_entropy(x, target)

    with opkiln.unfused():
        loss = torch.export.export(Loss(), (torch.ones(2, 3), torch.tensor([0, 1]))).module()
    with pytest.raises(RuntimeError, match="out of range"):
        loss(torch.ones(2, 3), torch.tensor([0, 3]))


def test_unfused_says_that_a_hand_written_gradient_is_lost():
    @opkiln.op
    def rounded(x: kl.Tensor):
        return kl.round(x)

    rounded.gradient(lambda cotangent, result: cotangent)
    with opkiln.unfused(), pytest.warns(opkiln.FallbackWarning, match="rounded .* lacks its hand-written gradient"):
        make_fx(lambda x: rounded(x))(torch.ones(2, requires_grad=True))


def test_unfused_changes_neither_eager_calls_nor_what_is_compiled_later(launches):
    compiled = torch.compile(norm := nn.RMSNorm(8), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        with opkiln.unfused():
            compiled(data(0))
            assert not launches
            norm(data(0))
        compiled(data(0))
    assert len(launches) == 2


@pytest.mark.parametrize("trace", [torch.jit.trace, lambda model, x: make_fx(model)(x)], ids=["jit", "make_fx"])
@pytest.mark.parametrize(("name", "model"), [("loaded", Loaded), ("own", Own)])
def test_a_trace_records_loaded_ops_and_writes_to_lists(trace, name, model):
    assert_all_match(trace(model(), data(0))(data(1)), expected(name))


@pytest.mark.parametrize(
    ("call", "also"),
    [
        (lambda nn: nn.RMSNorm(4)(torch.ones(2, 3)), RuntimeError),
        (lambda nn: nn.LayerNorm((2, 4))(torch.ones(4)), RuntimeError),
        (lambda nn: nn.LayerNorm(4)(torch.ones(4, dtype=torch.int64)), RuntimeError),
        (lambda nn: nn.Softmax(2)(torch.ones(2, 3)), IndexError),
        (lambda nn: nn.CrossEntropyLoss()(torch.ones(2, 3, 4), torch.zeros(2, 5, dtype=torch.int64)), RuntimeError),
        (lambda nn: nn.CrossEntropyLoss(label_smoothing=2.0)(torch.ones(2, 3), torch.tensor([0, 1])), RuntimeError),
    ],
)
def test_errors_are_caught_as_torchs_are_and_as_opkilns(call, also):
    with pytest.raises(also):
        call(torch.nn)
    with pytest.raises(opkiln.ArgumentError) as caught:
        call(nn)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert all(isinstance(error, kind) for kind in (also, RuntimeError, ValueError, TypeError))


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [("aot_eager", None), ("aot_eager", True), pytest.param("inductor", None, marks=pytest.mark.extensions)],
)
def test_a_float_that_changes_needs_no_new_graph(backend, dynamic, launches):
    def step(x, totals, number):
        accumulate(totals, [x.detach()] * 2, [0.5, 1 - number])
        return ops.rms_norm(x, None, number)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=dynamic)
    for number in (0.1, 0.7, 0.0, 1.0, 1e-30, 3.0, 0.3):
        x, totals = torch.randn(3, 8, requires_grad=True), [torch.zeros(3, 8), torch.zeros(3, 8)]
        launches.clear()
        result, wide = compiled(x, totals, number), x.detach().double().requires_grad_()
        wanted = F.rms_norm(wide, (8,), None, number)
        assert_all_match([result, *totals], [wanted, wide / 2, (1 - number) * wide])
        assert_matches(*torch.autograd.grad(result[0, 0], x), *torch.autograd.grad(wanted[0, 0], wide))
        assert len(launches) == 3
    assert counter.frame_count == (1 if dynamic else 2)  # torch takes a number for a constant until it changes
    if not dynamic:
        assert "ones" not in counter.graphs[0].code  # a constant costs no tensor
