"""Against bytes worked out by hand, DeepSpeed's plain-torch quantizer for the NPU, and its inference dequantizer."""

import re
from pathlib import Path

import pytest
import torch

import opkiln
from drop_in.backends import BACKENDS, on

pytestmark = pytest.mark.deepspeed


@pytest.fixture
def quantizer(builders):
    return builders.QuantizerBuilder().load()


@pytest.fixture
def reference(deepspeed):
    from deepspeed.ops.op_builder.npu.quantizer import NPUQuantizer

    return NPUQuantizer


def swapped(q):
    """The NPU's halves of a byte are the other way round from CUDA's."""
    q = q.view(torch.uint8)
    return (q << 4 | q >> 4).view(torch.int8)


def test_it_has_every_function_of_deepspeeds_binding(deepspeed, quantizer):
    binding = Path(deepspeed.__path__[0], "ops/csrc/quantization/pt_binding.cpp").read_text()
    names = re.findall(r'\.(?:def|value)\("(\w+)"', binding)
    assert len(names) == 9 and [name for name in names if not hasattr(quantizer, name)] == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_format_is_cudas(quantizer, backend):
    """The even element is the high half of a byte, and the offset is the middle of the group."""
    values = torch.tensor([[[2, 18, 7, 11.5]], [[3, 3, 3, 3]]]).half()
    q, params = on(backend, quantizer.quantize, values, 2, 4, quantizer.Asymmetric)
    assert q.dtype == torch.int8 and q.view(torch.uint8).tolist() == [[[0x87, 0xD2]], [[0, 0]]]
    assert params.dtype == torch.float32 and params.tolist() == [[1, 10], [1, 3]]
    back = on(backend, quantizer.dequantize, q, params, 2, 4, quantizer.Asymmetric)
    assert back.dtype == torch.float16 and back.tolist() == [[[2, 17, 7, 12]], [[3, 3, 3, 3]]]


@pytest.mark.parametrize("bits", [8, 4])
def test_symmetric_matches_the_reference(quantizer, reference, bits):
    values = torch.randn(6, 200).half()
    values[1] = 0
    q, params = quantizer.quantize(values, 12, bits, quantizer.Symmetric)
    their_q, their_params = reference.quantize(values, 12, bits, reference.Symmetric)
    assert torch.equal(q if bits == 8 else swapped(q), their_q)
    torch.testing.assert_close(params, their_params, rtol=3e-7, atol=0)
    expected = reference.dequantize(their_q, params, 12, bits, reference.Symmetric)
    assert torch.equal(quantizer.dequantize(q, params, 12, bits, quantizer.Symmetric), expected)
    wide = quantizer.dequantize_fp32(q, params, 12, bits, quantizer.Symmetric)
    assert (
        wide.dtype == torch.float32 and torch.equal(wide.half(), expected) and not torch.equal(wide, expected.float())
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_asymmetric_is_off_by_half_a_level_except_at_the_top(quantizer, dtype):
    values = (torch.randn(5, 200) + 30).to(dtype).requires_grad_()
    q, params = quantizer.quantize(values, 5, 8, quantizer.Asymmetric)
    exact = values.detach().double()
    level = (exact.amax(1, True) - exact.amin(1, True)) / 256
    error = (quantizer.dequantize_fp32(q, params, 5, 8, quantizer.Asymmetric) - exact).abs() / level
    assert error[q < 127].max() < 0.501 and error.max() < 1.001
    assert q.amin(1).tolist() == [-128] * 5 and q.amax(1).tolist() == [127] * 5


@pytest.mark.parametrize("bits", [8, 4])
def test_swizzling_matches_the_reference(quantizer, reference, bits):
    values = torch.randn(48, 16).half()
    q, params = quantizer.swizzle_quant(values, 48, bits, quantizer.Symmetric, 2, 3, 4)
    their_q, their_params = reference.swizzle_quant(values, 48, bits, reference.Symmetric, 2, 3, 4)
    assert torch.equal(q if bits == 8 else swapped(q), their_q)
    torch.testing.assert_close(params, their_params, rtol=3e-7, atol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_reduction_matches_the_reference(quantizer, reference, bits):
    """The scales are powers of two, so that the reference's float16 sum is exact."""
    q = torch.randint(-128, 128, (3 * 4 * 16,), dtype=torch.int8)
    params = 2.0 ** torch.randint(-1, 2, (12, 1))
    ours = quantizer.quantized_reduction(q if bits == 8 else swapped(q), params, 12, 2, bits, quantizer.Symmetric, 3)
    theirs = reference.quantized_reduction(q, params, 12, 2, bits, reference.Symmetric, 3)
    assert torch.equal(ours[0] if bits == 8 else swapped(ours[0]), theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], rtol=3e-7, atol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_inference_weights_match_deepspeeds_plain_path(quantizer, bits):
    from deepspeed.inference.quantization import utils

    config = {"num_bits": bits, "group_size": 16, "group_dim": 1, "symmetric": False}
    q, scale, low = utils.Quantizer(config).quantize(torch.randn(5, 64).half())
    dequantizer = utils.DeQuantizer(config, torch.float16)
    levels = q if bits == 8 else dequantizer._decompress_uint4_to_uint8(q)
    expected = dequantizer._dequantize_int8(levels.view(5, 4, 16), scale, low).view(5, 64)
    assert torch.equal(dequantizer.dequantize(q, scale, low), expected)
    assert utils.quantizer_module is quantizer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m.quantize(x, 5, 8, m.Symmetric), "12 elements cannot be cut into 5"),
        (lambda m, x: m.quantize(x, 0, 8, m.Symmetric), "cut into 0"),
        (lambda m, x: m.quantize(x, 4, 4, m.Symmetric), "3 4-bit values in a group"),
        (lambda m, x: m.quantize(x, 2, 6, m.Symmetric), "must be 4 or 8"),
        (lambda m, x: m.quantize(x, 2, 8, "symmetric"), "Symmetric or Asymmetric"),
        (lambda m, x: m.dequantize(x, x[:2], 2, 8, m.Symmetric), "must be int8"),
        (lambda m, x: m.dequantize(x.char(), x[:2], 2, 8, m.Asymmetric), "need 4 parameters"),
        (lambda m, x: m.swizzle_quant(x, 3, 8, m.Symmetric, 1, 2, 1), "3 groups cannot be cut into 2"),
    ],
)
def test_bad_calls_are_refused(quantizer, call, message):
    with pytest.raises(opkiln.ArgumentError, match=message):
        call(quantizer, torch.ones(12))
