"""opkiln.nn against torch's own modules in float64."""

import copy
import pickle

import pytest
import torch

import opkiln
from opkiln import nn
from support import FLOATS, assert_matches, run_python

NORMS = [
    ("RMSNorm", 24, {}),
    ("RMSNorm", (5, 24), {"eps": 0.1}),
    ("RMSNorm", (3, 5, 24), {"elementwise_affine": False}),
    ("LayerNorm", 24, {}),
    ("LayerNorm", (5, 24), {"eps": 0.1}),
    ("LayerNorm", [24], {"bias": False}),
    ("LayerNorm", (3, 5, 24), {"elementwise_affine": False}),
]


def assert_same_pass(ours, theirs, x, *rest):
    x, wide = x.detach().requires_grad_(), x.detach().double().requires_grad_()
    y, expected = ours(x, *rest), theirs(wide, *rest)
    assert y.dtype == x.dtype and y.is_contiguous()
    assert_matches(y, expected)
    cotangent = torch.randn_like(y)
    found = torch.autograd.grad(y, [x, *ours.parameters()], cotangent)
    wanted = torch.autograd.grad(expected, [wide, *theirs.parameters()], cotangent.double())
    for gradient, reference in zip(found, wanted, strict=True):
        assert_matches(gradient, reference)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "shape", "options"), NORMS)
def test_norms_match_torch(name, shape, options, dtype):
    ours = getattr(nn, name)(shape, **options, dtype=dtype)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter)
    theirs = getattr(torch.nn, name)(shape, **options, dtype=torch.float64)
    theirs.load_state_dict(ours.state_dict())
    assert_same_pass(ours, theirs, torch.randn(5, 3, 24, dtype=dtype).transpose(0, 1))


@pytest.mark.parametrize(("name", "shape", "options"), NORMS)
def test_state_dicts_are_torchs(name, shape, options):
    ours, theirs = (getattr(library, name)(shape, **options) for library in (nn, torch.nn))
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_default_eps_is_torchs(dtype):
    x = (torch.randn(4, 16) * 3e-4).to(dtype)  # small enough for eps to decide the result
    torch.testing.assert_close(nn.RMSNorm(16, dtype=dtype)(x), torch.nn.RMSNorm(16, dtype=dtype)(x))


@pytest.mark.parametrize("module", [nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize(("shape", "given"), [(8, (4, 1)), (1, (4, 8)), ((2, 4), (4, 2)), ((1, 4), (4,)), (1, ())])
def test_norms_refuse_other_shapes(module, shape, given):
    with pytest.raises(opkiln.ArgumentError, match="must end in normalized_shape"):
        module(shape)(torch.ones(given))


def test_norms_refuse_a_weight_that_would_broadcast():
    norm = nn.LayerNorm(8)
    norm.bias = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(opkiln.ArgumentError, match="'bias' has shape"):
        norm(torch.ones(2, 8))


@pytest.mark.parametrize("module", [nn.RMSNorm((2, 4)), nn.LayerNorm((2, 4)), nn.Softmax(0), nn.Softmax(-1)])
def test_empty_batches(module):
    assert module(torch.ones(0, 2, 4)).shape == (0, 2, 4)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_softmax_matches_torch(dim):
    assert_same_pass(nn.Softmax(dim), torch.nn.Softmax(dim), torch.randn(3, 5, 20))


def test_softmax_edges():
    x = torch.randn(2, 3, 4)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        assert torch.equal(nn.Softmax()(x), x.softmax(0))
    assert nn.Softmax(0)(torch.tensor(3.0)) == 1
    with pytest.raises(opkiln.ArgumentError, match="'dim' is 3"):
        nn.Softmax(3)(x)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 2, "label_smoothing": 0.1}])
@pytest.mark.parametrize(
    ("shape", "target_shape"),
    [((7,), ()), ((9, 7), (9,)), ((3, 7, 7), (3, 7)), ((2, 7, 3, 4), (2, 3, 4))],
)
def test_cross_entropy_matches_torch(shape, target_shape, options, reduction):
    target = torch.arange(torch.Size(target_shape).numel()).view(target_shape) % 7
    ours, theirs = (library.CrossEntropyLoss(reduction=reduction, **options) for library in (nn, torch.nn))
    assert_same_pass(ours, theirs, torch.randn(shape), target)


def test_class_weights_and_probabilities_go_to_torch():
    x, weight, target = torch.randn(6, 4), torch.rand(4), torch.randint(4, (6,))
    ours, theirs = nn.CrossEntropyLoss(weight), torch.nn.CrossEntropyLoss(weight)
    assert list(ours.state_dict()) == ["weight"]
    assert torch.equal(ours(x, target), theirs(x, target))
    soft = torch.rand(6, 4).softmax(1)
    assert torch.equal(nn.CrossEntropyLoss()(x, soft), torch.nn.CrossEntropyLoss()(x, soft))


@pytest.mark.parametrize(
    ("shape", "target"), [((4,), (1,)), ((6, 4), (1,)), ((6, 4), ()), ((6, 4), (6, 1)), ((2, 4, 3), (2, 4))]
)
def test_cross_entropy_refuses_other_shapes(shape, target):
    with pytest.raises(opkiln.ArgumentError, match="the target has shape"):
        nn.CrossEntropyLoss()(torch.ones(shape), torch.zeros(target, dtype=torch.long))


def test_cross_entropy_refuses_an_unknown_class():
    with pytest.raises(opkiln.DataError, match="out of range"):
        nn.CrossEntropyLoss()(torch.ones(2, 4), torch.tensor([0, 4]))


def test_copies_work():
    model, x = torch.nn.Sequential(nn.RMSNorm(8), nn.LayerNorm(8), nn.Softmax(-1)), torch.randn(3, 8)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(x), model(x))


def test_import_builds_nothing_and_a_cold_compiled_call_works(tmp_path):
    run_python(
        """
        import pathlib, sys, torch
        from opkiln import nn

        assert not list(pathlib.Path(sys.argv[1]).rglob("*.so"))

        def run(library, wrap):
            layers = torch.nn.Sequential(library.RMSNorm((2, 8)), library.LayerNorm(8), library.Softmax(1))
            criterion = library.CrossEntropyLoss()
            loss = wrap(lambda x: criterion(layers(x), target))(x)
            return loss, torch.autograd.grad(loss, [x, *layers.parameters()])

        x, target = torch.randn(3, 2, 8, requires_grad=True), torch.randint(2, (3, 8))
        found = run(nn, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
        torch.testing.assert_close(found, run(torch.nn, lambda f: f))
        assert list(pathlib.Path(sys.argv[1]).rglob("*.so"))
        """,
        tmp_path,
        env={"OPKILN_CACHE_DIR": tmp_path},
    )
