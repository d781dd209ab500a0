"""The SIMT family's kernels, as CUDA and as HIP in the emulator."""

import ctypes
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opkiln
import random_ops
from opkiln import _registry, _selftest
from opkiln import lang as kl
from opkiln._device import emulation
from support import FLOATS, assert_matches
from user_ops import USER_OPS, float32_op, with_options

pytestmark = pytest.mark.emulated

CATALOGUE = sorted(set(_registry.names(_registry.OPS)) - {"linear_cross_entropy"})


def load(op, backend="cuda", target=None):
    return opkiln.get_builder(op, backend, target, emulate=True).load()


def counter(name):
    read = emulation.runtime(emulation.shipped_emulator("common")).okl_emulator_get
    read.restype = ctypes.c_int64
    return read(name.encode(), ctypes.c_int64(0))


def counted(name, call):
    before = counter(name)
    call()
    return counter(name) - before


@pytest.fixture
def order():
    yield emulation.set_order
    emulation.set_order(0)


def conforms(op, backend, target=None, **scope):
    before = counter("launches")
    report = _selftest.run([op], backend, target, emulate=True, **scope)
    assert [each.result for each in report.ops] == ["passed"], str(report)
    assert counter("launches") > before


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue_conforms_as_cuda(name):
    conforms(name, "cuda")


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue_conforms_as_hip(name):
    conforms(name, "rocm", "gfx90a", quick=True)


@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy", "lamb_step"])
def test_hip_conforms_with_wavefronts_of_32(name):
    conforms(name, "rocm", "gfx1100", dtypes=["float16"])


@float32_op
def many_passes(count: kl.PerRow, x: kl.Tensor, gain: kl.Tensor, mask: kl.BoolTensor):
    """Three passes, of which only the later two read `gain`, then two rounds of totals."""
    y = (x - kl.mean(x)) * gain
    y = y / (kl.amax(kl.abs(y)) + 1) + count
    z = y - kl.mean(y, axis=None)
    return z * kl.amax(z, axis=None), kl.sum(kl.columns(x) * mask), y > 0


@pytest.mark.parametrize("op", [*USER_OPS, with_options, many_passes], ids=lambda op: op.__name__)
@pytest.mark.parametrize(("backend", "target"), [("cuda", None), ("rocm", "gfx90a")])
def test_a_users_op_conforms(op, backend, target):
    conforms(op, backend, target, quick=backend == "rocm")


@pytest.mark.parametrize("seed", range(8))
def test_random_ops_and_their_gradients_match_torch(seed):
    random_ops.check_random_op(seed, examples=4, load=load, beside_float32=True)


@pytest.mark.parametrize("seed", range(6))
def test_random_integer_ops_match_torch(seed):
    random_ops.check_random_integer_op(seed, load)


@pytest.mark.parametrize("op", [random_ops.blend, random_ops.centre])
@settings(max_examples=20)
@given(data=st.data())
def test_in_place_lists_write_their_tensors_and_nothing_else(op, data):
    random_ops.check_in_place_lists(op, torch.bfloat16, data, load)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("length", [4096, 4099])
def test_packs_of_every_integer_width(dtype, length):
    @opkiln.op(standard=[{"a": str(dtype).removeprefix("torch.")}])
    def scrambled(a: kl.IntTensor, keep: kl.BoolTensor):
        return kl.cast(kl.where(keep, a * 3 + 1, ~a >> 1), like=a), a < 5

    limits = torch.iinfo(dtype)
    a, keep = torch.randint(limits.min, limits.max, (length,), dtype=dtype), torch.rand(length) < 0.5
    op, found = load(scrambled), []
    assert counted("bytes_read_as_vectors", lambda: found.extend(op(a, keep))) >= 4096 * dtype.itemsize
    assert torch.equal(found[0], torch.where(keep, a.long() * 3 + 1, ~a.long() >> 1).to(dtype))
    assert torch.equal(found[1], a < 5)


@pytest.mark.parametrize("dtype", FLOATS[::2])
@pytest.mark.parametrize("width", [64, 768, 5120, 16384])
@pytest.mark.parametrize(("name", "weights"), [("softmax", 0), ("rms_norm", 1), ("layer_norm", 2)])
def test_a_row_is_read_once_and_in_vectors(name, weights, width, dtype):
    x, op = torch.randn(3, width, dtype=dtype), load(name)
    for kind in ("bytes_read", "bytes_read_as_vectors"):
        assert counted(kind, lambda: op(x, *[torch.ones_like(x[0])] * weights)) == (1 + weights) * x.nbytes


def test_an_odd_vocabulary_is_read_once_and_nearly_all_in_vectors():
    logits, target = torch.randn(4, 50257, dtype=torch.bfloat16), torch.tensor([0, 50256, 7, 25000])
    op, found = load("cross_entropy"), []
    read = counted("bytes_read", lambda: found.append(op(logits, target, reduction="none")))
    assert logits.nbytes <= read < 1.2 * logits.nbytes  # the rest is each thread's read of the target
    assert counted("bytes_read_as_vectors", lambda: op(logits, target)) > logits.nbytes - 4 * 32
    assert_matches(found[0], torch.nn.functional.cross_entropy(logits.double(), target, reduction="none"))


def test_a_long_softmax_with_masked_stretches():
    x = torch.randn(4, 40_000) + torch.linspace(0, 30, 40_000)
    x[0, :39_000] = x[1, 5:] = x[2] = -math.inf
    x[3, 20_000] = math.inf
    assert_matches(load("softmax")(x), x.double().softmax(-1))


@pytest.mark.parametrize("shape", [(1,), (3, 1, 1), (3, 1, 8), (1, 9001, 1), (8,)])
def test_gradients_with_many_terms_for_few_results(shape):
    @float32_op
    def scaled(x: kl.Tensor, gain: kl.Tensor):
        return x * gain

    x, gain = torch.rand(3, 9001, 8), torch.randn(shape, requires_grad=True)
    [gradient] = torch.autograd.grad(load(scaled)(x, gain), gain, torch.ones_like(x))
    assert_matches(gradient, x.double().sum_to_size(shape))


@pytest.mark.parametrize(("backend", "target"), [("cuda", None), ("rocm", "gfx90a")])
@pytest.mark.parametrize("width", [300, 2048])
def test_the_order_of_the_threads_changes_no_bit(backend, target, width, order):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(50, width), width, width]]
    norm, found = load("layer_norm", backend, target), []
    for number in range(3):
        order(number)
        found.append(torch.autograd.grad(norm(*inputs).square().sum(), inputs))
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


def test_many_tensors_share_few_launches():
    params, grads = ([torch.randn(1024 + 37 * n) for n in range(200)] for _ in range(2))
    expected = [param.double() - 0.1 * grad for param, grad in zip(params, grads, strict=True)]
    step = load("sgd_step")
    assert counted("launches", lambda: step(params, grads, None, 0.1)) <= 3
    for param, reference in zip(params, expected, strict=True):
        assert_matches(param, reference)


def test_a_label_out_of_range_gives_nan_in_its_row_only():
    losses = load("cross_entropy")(torch.randn(3, 50), torch.tensor([1, 2**32 + 1, -100]), reduction="none")
    assert losses.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("columns", [slice(-128, None), slice(-101, None), slice(None, None, 2**25)])
def test_offsets_past_two_to_the_31_elements(tmp_path, columns):
    state = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=(2, 2**31 + 1024))[:, columns]
    state[...] = before = np.random.default_rng(0).normal(size=state.shape).astype(np.float16)
    load(random_ops.blend)(state, np.zeros(state.shape, np.float16), 0.5)
    np.testing.assert_array_equal(state, before / 2)
