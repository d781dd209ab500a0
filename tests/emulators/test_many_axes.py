"""A call whose axes do not fit a device kernel's argument runs on copies that do."""

import pytest
import torch

import opkiln
from emulators.kernel_support import counted, emulated
from opkiln import lang as kl
from support import assert_matches

pytestmark = pytest.mark.emulated

FLOAT32 = [{"x": kl.float32, "a": kl.float32, "b": kl.float32}]


def reversed_in_memory(*sizes):
    return torch.randn(sizes[::-1]).permute(*reversed(range(len(sizes))))


def alternating(count, start, width):
    return torch.randn(*(2 if axis % 2 == start else 1 for axis in range(count)), width)


def compare(kernel, reference, inputs):
    inputs = [each.requires_grad_() for each in inputs]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    results, expected, gradients = [], reference(*exact), []
    assert counted("launches", lambda: results.extend(kernel(*inputs)))
    cotangents = [reversed_in_memory(*each.shape) if each.ndim else torch.tensor(0.7) for each in results]
    assert counted("launches", lambda: gradients.extend(torch.autograd.grad(results, inputs, cotangents)))
    expected += torch.autograd.grad(expected, exact, [each.double() for each in cotangents])
    for actual, truth in zip(results + gradients, expected, strict=True):
        assert_matches(actual, truth)


def lstm_cell(input_gates, hidden_gates, cell):
    admit, forget, candidate, emit = (input_gates + hidden_gates).chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


@pytest.mark.parametrize("backend", ["sdaa", "mlu"])
@pytest.mark.parametrize("leading", [(2, 3, 2, 3), (2,) * 9], ids=["backward", "both passes"])
def test_permuted_tensors(backend, leading):
    inputs = [reversed_in_memory(*leading, width) for width in (20, 20, 5)]
    compare(emulated("lstm_cell", backend), lstm_cell, inputs)


@pytest.mark.parametrize("count", [4, 9])
def test_tensors_that_broadcast_along_alternate_axes(count):
    inputs = [alternating(count, 0, 20), alternating(count - 1, 0, 20), torch.randn(2, 2, 1, 5)]
    compare(emulated("lstm_cell", "sdaa"), lstm_cell, inputs)


def test_totals_and_smaller_results_count_each_element_once():
    @opkiln.op(standard=FLOAT32)
    def mixed(x: kl.Tensor, a: kl.Tensor, b: kl.Tensor):
        low, high = kl.split(x, 2)
        return (
            low * a * kl.mean(a * b, axis=None) + high,
            a * b,
            kl.sum(a * a),
            kl.sum(a, axis=None),
            kl.amax(a, axis=None),
        )

    def reference(x, a, b):
        low, high = x.chunk(2, -1)
        return low * a * (a * b).mean() + high, a * b, (a * a).sum(-1, keepdim=True), a.sum(), a.max()

    compare(emulated(mixed, "sdaa"), reference, [alternating(12, 0, 6), alternating(11, 0, 3), torch.randn(3)])


def test_a_product_over_a_broadcast_tensor_is_never_taken_of_its_copies():
    @opkiln.op(standard=FLOAT32)
    def scaled(x: kl.Tensor, a: kl.Tensor, b: kl.Tensor):
        return kl.stop_gradient(sum(kl.split(x, 6)) * kl.prod(a, axis=None) + b)

    with pytest.raises(opkiln.FallbackError, match="broadcast along more axes"):
        emulated(scaled, "sdaa")(alternating(15, 0, 6), alternating(15, 1, 1), torch.ones(1))


def test_each_item_of_a_list_is_written_once():
    @opkiln.op(standard=[{"total": each, "x": each} for each in (kl.float32, kl.bfloat16)])
    def gather(total: kl.InOut, x: kl.Tensor):
        total[...] = total + sum(kl.split(x, 12))

    totals = [torch.ones(3, dtype=torch.bfloat16), reversed_in_memory(*[2] * 10, 3), torch.randn(3)]
    terms = [torch.ones(36, dtype=torch.bfloat16), torch.randn(*[2] * 10, 36), torch.randn(36)]
    expected = [total.double() + sum(x.double().chunk(12, -1)) * 2 for total, x in zip(totals, terms, strict=True)]
    kernel = emulated(gather, "sdaa")
    for _ in range(2):  # the second call finds the first's entries
        assert counted("launches", lambda: kernel(totals, terms))
    for total, truth in zip(totals, expected, strict=True):
        assert_matches(total, truth)
