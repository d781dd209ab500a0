"""Each catalogue op, and its gradients, against torch's own function in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opkiln
from opkiln import ops
from support import FLOATS, assert_matches


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def torch_lstm(input_gates, hidden_gates, cell):
    """torch's whole cell, with weights that pass the gates through."""
    width = cell.shape[-1]
    eye, zero = torch.eye(4 * width).double(), torch.zeros(4 * width, width).double()
    gates = (input_gates + hidden_gates).flatten(0, -2)
    state = (torch.zeros_like(cell).flatten(0, -2), cell.flatten(0, -2))
    return tuple(each.view(cell.shape) for each in torch.lstm_cell(gates, state, eye, zero))


def torch_gru(input_gates, hidden_gates, hidden):
    width = hidden.shape[-1]
    eye, zero = torch.eye(3 * width).double(), torch.zeros(3 * width, width).double()
    rows = zip(*(each.flatten(0, -2) for each in (input_gates, hidden_gates, hidden)), strict=True)
    return torch.cat([torch.gru_cell(x[None], h[None], eye, zero, None, b) for x, b, h in rows]).view(hidden.shape)


def rms(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


# Each argument is data ("x"), a weight ("w") or a table per position ("t"), with its width as a factor.
CASES = {
    "rms_norm": ("rms_norm", {}, rms, "x1 w1"),
    "add_rms_norm": ("add_rms_norm", {}, lambda x, r, w: (rms(x + r, w), x + r), "x1 x1 w1"),
    "layer_norm": ("layer_norm", {}, lambda x, w, b: F.layer_norm(x, w.shape, w, b), "x1 w1 w1"),
    "swiglu": ("swiglu", {}, lambda g, u: F.silu(g) * u, "x1 x1"),
    "geglu": ("geglu", {}, lambda g, u: F.gelu(g) * u, "x1 x1"),
    "geglu tanh": ("geglu", {"approximate": "tanh"}, lambda g, u: F.gelu(g, approximate="tanh") * u, "x1 x1"),
    "bias_gelu": ("bias_gelu", {}, lambda x, b: F.gelu(x + b), "x1 w1"),
    "bias_gelu tanh": (
        "bias_gelu",
        {"approximate": "tanh"},
        lambda x, b: F.gelu(x + b, approximate="tanh"),
        "x1 w1",
    ),
    "rope": ("rope", {}, rotate_half, "x2 t2 t2"),
    "rope interleaved": ("rope", {"interleaved": True}, rotate_pairs, "x2 t2 t2"),
    "lstm_cell": ("lstm_cell", {}, torch_lstm, "x4 x4 x1"),
    "gru_cell": ("gru_cell", {}, torch_gru, "x3 x3 x1"),
}


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def compare(ours, theirs, tensors):
    tensors = [t.requires_grad_() for t in tensors]
    doubles = [t.detach().double().requires_grad_() for t in tensors]
    actual, expected = as_tuple(ours(*tensors)), as_tuple(theirs(*doubles))
    for pair in zip(actual, expected, strict=True):
        assert pair[0].dtype == tensors[0].dtype
        assert pair[0].is_contiguous()
        assert_matches(*pair)
    cotangents = [torch.randn_like(each) for each in actual]
    gradients = torch.autograd.grad(actual, tensors, cotangents)
    references = torch.autograd.grad(expected, doubles, [each.double() for each in cotangents])
    for tensor, gradient, reference in zip(tensors, gradients, references, strict=True):
        assert gradient.dtype == tensor.dtype
        assert_matches(gradient, reference)


def arguments(spec, rows, width, dtype, weight_dtype=None):
    leading = {"x": rows, "w": (), "t": rows[-1:]}
    return [
        torch.randn(*leading[role], width * int(factor)).to(dtype if role == "x" else weight_dtype or dtype)
        for role, factor in spec.split()
    ]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, dtype):
    name, options, reference, spec = CASES[case]
    op = getattr(ops, name)
    sizes = [((2, 3), 37), ((1,), 16), ((5, 41), 203)]
    for rows, width in sizes:
        for weight_dtype in {dtype, torch.float32}:
            compare(lambda *t: op(*t, **options), reference, arguments(spec, rows, width, dtype, weight_dtype))


@pytest.mark.parametrize("case", CASES)
def test_every_tail_length(case):
    name, options, reference, spec = CASES[case]
    for width in range(3, 36):
        compare(
            lambda *t: getattr(ops, name)(*t, **options),
            reference,
            arguments(spec, (3,), width, torch.float32),
        )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "numpy_dtype"), [(torch.float16, np.float16), (torch.bfloat16, ml_dtypes.bfloat16)])
def test_numpy_gives_the_same_bits_as_torch(case, dtype, numpy_dtype):
    name, options, _, spec = CASES[case]
    tensors = arguments(spec, (300,), 130, dtype)
    arrays = [t.float().numpy().astype(numpy_dtype) for t in tensors]
    op = getattr(ops, name)
    for array, tensor in zip(as_tuple(op(*arrays, **options)), as_tuple(op(*tensors, **options)), strict=True):
        assert (type(array), array.dtype) == (np.ndarray, numpy_dtype)
        assert np.array_equal(array.astype(np.float32), tensor.float().numpy())


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_float64_fallback(case, allow_fallback):
    name, options, reference, spec = CASES[case]
    compare(lambda *t: getattr(ops, name)(*t, **options), reference, arguments(spec, (2, 3), 5, torch.float64))


@pytest.mark.parametrize("case", CASES)
def test_no_rows(case):
    name, options, _, spec = CASES[case]
    tensors = [t.requires_grad_() for t in arguments(spec, (0, 3), 4, torch.float32)]
    result = as_tuple(getattr(ops, name)(*tensors, **options))[0]
    assert result.shape == (0, 3, 8 if name == "rope" else 4)
    for tensor, gradient in zip(tensors, torch.autograd.grad(result.sum(), tensors), strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


def test_norms_without_weights():
    compare(lambda x: ops.rms_norm(x, None), rms, [torch.randn(4, 19)])
    compare(lambda x: ops.layer_norm(x, None, None), lambda x: F.layer_norm(x, (19,)), [torch.randn(4, 19)])


def test_layer_norm_does_not_cancel_when_the_mean_is_large():
    x = torch.randn(4, 4096) + 1000
    error = ops.layer_norm(x, None, None) - F.layer_norm(x.double(), (4096,))
    assert error.abs().max() < 2 * 1000 * 2.0**-23  # what rounding the mean itself costs


@pytest.mark.parametrize(("rows", "width"), [(1, 12_000_000), (1_000_000, 3)])
def test_extreme_shapes(rows, width):
    tensors = [torch.randn(rows, width) + 3, torch.randn(width)]
    compare(ops.rms_norm, rms, tensors)
    compare(ops.softmax, lambda x: x.softmax(-1), tensors[:1])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 7, 64, 5001])
def test_softmax(dtype, width):
    x = (torch.randn(9, width) * 5).to(dtype).requires_grad_()
    y = ops.softmax(x)
    assert_matches(y, x.double().softmax(-1))
    # Like torch's, the gradient starts from the rounded result.
    cotangent = torch.randn_like(y)
    expected = torch._softmax_backward_data(cotangent.double(), y.double(), -1, torch.float64)
    assert_matches(torch.autograd.grad(y, x, cotangent)[0], expected)


def test_softmax_of_masked_and_special_rows():
    x = torch.randn(6, 21)
    x[0], x[1, 3:], x[2, 5], x[3, 20], x[4] = -torch.inf, -torch.inf, torch.inf, torch.nan, x[4] * 1e30
    x[5, ::2] = torch.finfo(torch.float32).min
    compare(ops.softmax, lambda x: x.softmax(-1), [x])
    assert (ops.softmax(x)[1, 3:] == 0).all()
    assert ops.softmax(torch.empty(3, 0)).shape == (3, 0)


@pytest.mark.parametrize("case", ["rms_norm", "layer_norm", "swiglu", "rope"])
def test_nan_infinities_and_subnormals(case):
    name, options, reference, spec = CASES[case]
    tensors = arguments(spec, (5,), 11, torch.float32)
    tensors[0][:3, 9] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    tensors[0][3] *= 1e-40
    actual, expected = getattr(ops, name)(*tensors, **options), reference(*(t.double() for t in tensors))
    assert actual[3].any()
    for pair in zip(actual, expected, strict=True):
        # A subnormal product keeps few bits, and a later factor magnifies that.
        assert_matches(*pair, scale=max(float(pair[1].nan_to_num(0, 0, 0).abs().max()), 2.0**-126))


def labels(rows, classes):
    target = torch.randint(classes, rows)
    target.view(-1)[::4] = -100
    return target


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy(dtype, reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    for rows, classes in (((2, 7), 1003), ((3,), 256_000), ((3000,), 2)):
        target = labels(rows, classes)
        compare(
            lambda x, t=target: ops.cross_entropy(x, t, **options),
            lambda x, t=target: F.cross_entropy(x.movedim(-1, 1), t, **options),
            [(torch.randn(*rows, classes) * 3).to(dtype)],
        )


@pytest.mark.parametrize("target_dtype", [torch.int64, torch.int32, torch.uint8])
def test_cross_entropy_ignores_rows_whatever_they_hold(target_dtype):
    x, target = torch.randn(4, 9), torch.tensor([2, 5, 0, 5])
    x[0, 7] = -torch.inf
    dirty = x.clone()
    dirty[1], dirty[3] = torch.nan, -torch.inf
    dirty.requires_grad_()
    loss = ops.cross_entropy(dirty, target.to(target_dtype), ignore_index=5)
    x = x.double().requires_grad_()
    expected = F.cross_entropy(x, target, ignore_index=5)
    assert_matches(loss, expected)
    assert_matches(torch.autograd.grad(loss, dirty)[0], torch.autograd.grad(expected, x)[0])


def test_cross_entropy_with_nothing_to_count():
    x = torch.randn(3, 5, requires_grad=True)
    for loss in (
        ops.cross_entropy(x, torch.full((3,), -100)),
        ops.cross_entropy(x[:0], torch.zeros(0, dtype=torch.int64)),
        ops.linear_cross_entropy(x, torch.randn(4, 5), torch.full((3,), -100)),
    ):
        assert loss.isnan()
        assert not torch.autograd.grad(loss, x)[0].any()


def test_cross_entropy_of_one_row():
    compare(
        *(lambda x, f=f: f(x, torch.tensor(3)) for f in (ops.cross_entropy, F.cross_entropy)),
        [torch.randn(9)],
    )


@pytest.mark.filterwarnings("ignore::opkiln.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("label", [9, -1, 2**32 + 1])
def test_cross_entropy_refuses_a_class_out_of_range(label, dtype, allow_fallback):
    with pytest.raises(opkiln.DataError, match=r"cross_entropy.*'target'.*out of range"):
        ops.cross_entropy(torch.randn(3, 9, dtype=dtype), torch.tensor([0, label, 1]))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.zeros(3), {}, "'target' has dtype float32"),
        (torch.zeros(1, dtype=torch.int64), {}, r"'target' has shape \(1,\)"),
        (torch.zeros(3, dtype=torch.int64), {"reduction": "avg"}, "'reduction' is 'avg'"),
        (torch.zeros(3, dtype=torch.int64), {"label_smoothing": 1.5}, "'label_smoothing' must be"),
    ],
)
def test_losses_refuse_bad_arguments(target, options, message):
    with pytest.raises(opkiln.ArgumentError, match=message):
        ops.cross_entropy(torch.randn(3, 9), target, **options)
    with pytest.raises(opkiln.ArgumentError, match=message.replace("float32", "torch.float32")):
        ops.linear_cross_entropy(torch.randn(3, 4), torch.randn(9, 4), target, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_linear_cross_entropy(reduction, chunk_size):
    target, options = labels((2, 9), 301), {"reduction": reduction, "label_smoothing": 0.1}

    def ours(hidden, weight, bias):
        return ops.linear_cross_entropy(hidden, weight, target, bias, chunk_size=chunk_size, **options)

    def theirs(*tensors):
        return F.cross_entropy(F.linear(*tensors).movedim(-1, 1), target, **options)

    tensors = [torch.randn(2, 9, 16), torch.randn(301, 16) / 4, torch.randn(301)]
    compare(ours, theirs, tensors)
    arrays = [t.detach().numpy() for t in tensors]
    with_numpy = ops.linear_cross_entropy(*arrays[:2], target.numpy(), arrays[2], chunk_size=chunk_size, **options)
    assert_matches(torch.from_numpy(with_numpy), theirs(*(t.double() for t in tensors)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_linear_cross_entropy_in_16_bits_is_as_accurate_as_the_unfused_form(dtype):
    target = labels((256,), 301)
    tensors = [(torch.randn(rows, 16) / 2).to(dtype).requires_grad_() for rows in (256, 301)]

    def gradients(loss):
        return torch.cat([each.double().flatten() for each in torch.autograd.grad(loss * 1024, tensors)])

    fused = ops.linear_cross_entropy(*tensors, target, chunk_size=8)
    unfused = F.cross_entropy(F.linear(*tensors).float(), target)
    doubles = [t.detach().double().requires_grad_() for t in tensors]
    exact = torch.autograd.grad(F.cross_entropy(F.linear(*doubles), target) * 1024, doubles)
    exact = torch.cat([each.flatten() for each in exact])
    assert_matches(fused, unfused.double())
    assert (gradients(fused) - exact).norm() < 1.5 * (gradients(unfused) - exact).norm()


def test_linear_cross_entropy_can_be_differentiated_repeatedly_and_twice():
    target = labels((6,), 11)

    def slope(loss, hidden):
        once, again = (torch.autograd.grad(2 * loss, hidden, retain_graph=True)[0] for _ in range(2))
        torch.testing.assert_close(once, again)
        return torch.autograd.grad(loss, hidden, create_graph=True)[0] + again

    compare(
        lambda h, w: slope(ops.linear_cross_entropy(h, w, target, chunk_size=4), h),
        lambda h, w: slope(F.cross_entropy(h @ w.T, target), h),
        [torch.randn(6, 4), torch.randn(11, 4)],
    )


def test_linear_cross_entropy_never_holds_all_the_logits():
    hidden, weight = torch.randn(512, 8, requires_grad=True), torch.randn(4000, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.linear_cross_entropy(hidden, weight, labels((512,), 4000), chunk_size=32).backward()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.nbytes())
    peak = max(np.cumsum([change for _, change in changes]))
    assert 32 * 4000 * 4 <= peak < 512 * 4000 * 4 / 4


def plain_quantize(x, bits, group_size, symmetric):
    groups = x.double().unflatten(-1, (-1, group_size))
    half = 2 ** (bits - 1)
    if symmetric:
        scale = groups.abs().amax(-1) / (half - 1)
        offset = torch.zeros_like(scale)
    else:
        scale = (groups.amax(-1) - groups.amin(-1)) / (2 * half - 1)
        offset = groups.amin(-1) + half * scale
    return ((groups - offset[..., None]) / scale[..., None]).flatten(-2), scale, offset


def unpacked(q):
    nibbles = torch.stack([q.view(torch.uint8) % 16, q.view(torch.uint8) // 16], -1).flatten(-2).long()
    return torch.where(nibbles > 7, nibbles - 16, nibbles)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantize_and_dequantize(bits, symmetric, dtype):
    x = (torch.randn(3, 5, 132) + 1).to(dtype)
    for group_size in (None, 6, 44):
        q, scale, offset = ops.quantize(x, bits=bits, group_size=group_size, symmetric=symmetric)
        size = group_size or 132
        exact_levels, exact_scale, exact_offset = plain_quantize(x, bits, size, symmetric)
        assert (q.dtype, scale.dtype, offset.dtype) == (torch.int8, torch.float32, torch.float32)
        assert_matches(scale, exact_scale)
        assert_matches(offset, exact_offset)
        levels = unpacked(q) if bits == 4 else q
        assert (levels - exact_levels).abs().max() <= 0.5 + 1e-3  # the nearest level, or either at a tie
        expected = levels.unflatten(-1, (-1, size)) * scale.double()[..., None] + offset.double()[..., None]
        restored = ops.dequantize(q, scale, offset, bits=bits, dtype=dtype)
        assert restored.dtype == dtype
        assert_matches(restored, expected.flatten(-2))


@pytest.mark.parametrize("symmetric", [True, False])
def test_quantize_of_constant_huge_and_broken_groups(symmetric):
    x = np.array([[0, 0], [2.5, 2.5], [3e38, -3e38], [1, np.nan]], np.float32)
    restored = ops.dequantize(*ops.quantize(x, symmetric=symmetric), dtype=np.float32)
    np.testing.assert_allclose(restored[:3], x[:3], rtol=1e-6)
    assert np.isnan(restored[3]).all()


def test_quantization_refuses_bad_arguments():
    x = torch.randn(2, 6)
    q, scale, _ = ops.quantize(x, group_size=3)
    for call, message in [
        (lambda: ops.quantize(x, group_size=4), "'group_size' is 4"),
        (lambda: ops.quantize(x, group_size=3, bits=4), "'group_size' must be even"),
        (lambda: ops.quantize(x, bits=3), "'bits' is 3"),
        (lambda: ops.dequantize(q, scale[:1]), "'scale' has shape"),
        (lambda: ops.dequantize(q.int(), scale), "'q' has dtype"),
        (lambda: ops.dequantize(q, scale, dtype=torch.int8), "'dtype' is 'int8'"),
    ]:
        with pytest.raises(opkiln.ArgumentError, match=message):
            call()
