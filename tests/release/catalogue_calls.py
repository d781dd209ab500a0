"""A call of each op in the release's catalogue, beside the same in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

ROWS, WIDTH = 37, 132
DATA, WEIGHT = (ROWS, WIDTH), (WIDTH,)
TARGET = torch.arange(ROWS).mul(7).remainder(WIDTH).index_fill(0, torch.tensor([3]), -100)
LEVELS = torch.arange(ROWS * WIDTH).remainder(255).sub(127).to(torch.int8).view(DATA)
SIXTEEN_BITS_TOO = (torch.float32, torch.float16, torch.bfloat16)


class Call(NamedTuple):
    shapes: list[tuple[int, ...]]
    reference: Callable
    fused: Callable = lambda op, *tensors: op(*tensors)
    has_gradients: bool = True
    dtypes: tuple[torch.dtype, ...] = SIXTEEN_BITS_TOO


def _rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _lstm_cell(input_gates, hidden_gates, cell):
    admit, forget, candidate, emit = (input_gates + hidden_gates).chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_cell(input_gates, hidden_gates, hidden):
    reset, update, _ = (input_gates + hidden_gates).sigmoid().chunk(3, -1)
    new = (input_gates.chunk(3, -1)[2] + reset * hidden_gates.chunk(3, -1)[2]).tanh()
    return (1 - update) * new + update * hidden


def _quantize(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round(), scale, 0 * scale


def _torch_step(optimizer_class, state_names, **options):
    def step(param, grad, *state):
        optimizer = optimizer_class([param], lr=0.1, weight_decay=0.2, **options)
        optimizer.state[param] = {"step": torch.tensor(2.0), **dict(zip(state_names, state, strict=True))}
        param.grad = grad
        optimizer.step()
        return param, *state

    return step


def _lion_step(param, grad, exp_avg):
    return param * (1 - 0.1 * 0.2) - 0.1 * exp_avg.lerp(grad, 0.1).sign(), exp_avg.lerp(grad, 0.01)


def _lamb_step(param, grad, exp_avg, exp_avg_sq):
    exp_avg, exp_avg_sq = exp_avg.lerp(grad, 0.1), exp_avg_sq.lerp(grad * grad, 0.001)
    update = exp_avg / (1 - 0.9**3) / ((exp_avg_sq / (1 - 0.999**3)).sqrt() + 1e-6) + 0.2 * param
    return param - 0.1 * param.norm() / update.norm() * update, exp_avg, exp_avg_sq


def _update(states, reference, last_is_a_square=False, **options):
    def prepared(*tensors):
        return *tensors[:-1], tensors[-1].abs() if last_is_a_square else tensors[-1]

    def fused(op, *tensors):
        param, grad, *state = prepared(*tensors)
        op(param, grad, *state, lr=0.1, weight_decay=0.2, **options)
        return param, *state

    return Call([DATA] * (2 + states), lambda *tensors: reference(*prepared(*tensors)), fused, False, (torch.float32,))


CALLS = {
    "rms_norm": Call([DATA, WEIGHT], lambda x, weight: functional.rms_norm(x, WEIGHT, weight, 1e-6)),
    "add_rms_norm": Call(
        [DATA, DATA, WEIGHT],
        lambda x, residual, weight: (functional.rms_norm(x + residual, WEIGHT, weight, 1e-6), x + residual),
    ),
    "layer_norm": Call([DATA, WEIGHT, WEIGHT], lambda x, weight, bias: functional.layer_norm(x, WEIGHT, weight, bias)),
    "swiglu": Call([DATA, DATA], lambda gate, up: functional.silu(gate) * up),
    "geglu": Call(
        [DATA, DATA],
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        lambda op, gate, up: op(gate, up, approximate="tanh"),
        dtypes=(torch.float32,),
    ),
    "bias_gelu": Call([DATA, WEIGHT], lambda x, bias: functional.gelu(x + bias)),
    # In 16 bits, its gradient comes from a rounded result.
    "softmax": Call([DATA], lambda x: x.softmax(-1), dtypes=(torch.float32,)),
    "rope": Call([(3, *DATA), DATA, DATA], _rope),
    "cross_entropy": Call(
        [DATA],
        lambda logits: functional.cross_entropy(logits, TARGET, label_smoothing=0.1),
        lambda op, logits: op(logits, TARGET, label_smoothing=0.1),
    ),
    "linear_cross_entropy": Call(
        [(ROWS, 4), (WIDTH, 4)],
        lambda hidden, weight: functional.cross_entropy(hidden @ weight.T, TARGET),
        lambda op, hidden, weight: op(hidden, weight, TARGET, chunk_size=16),
        dtypes=(torch.float32,),
    ),
    # In 16 bits, levels often lie at a tie, which the rounding of the scale decides.
    "quantize": Call([DATA], _quantize, has_gradients=False, dtypes=(torch.float32,)),
    "dequantize": Call(
        [(ROWS, 1), (ROWS, 1)],
        lambda scale, offset: LEVELS * scale + offset,
        lambda op, scale, offset: op(LEVELS, scale, offset),
        dtypes=(torch.float32,),
    ),
    "lstm_cell": Call([DATA, DATA, (ROWS, WIDTH // 4)], _lstm_cell),
    "gru_cell": Call([DATA, DATA, (ROWS, WIDTH // 3)], _gru_cell),
    "adam_step": _update(2, _torch_step(torch.optim.AdamW, ["exp_avg", "exp_avg_sq"]), True, step=3),
    "adagrad_step": _update(1, _torch_step(torch.optim.Adagrad, ["sum"]), True, step=3),
    "sgd_step": _update(1, _torch_step(torch.optim.SGD, ["momentum_buffer"], momentum=0.9), momentum=0.9),
    "lion_step": _update(1, _lion_step),
    "lamb_step": _update(2, _lamb_step, True, step=3),
}


def outcome(function, shapes, dtype, widened=False, has_gradients=True):
    """Its results and then its gradients, on seeded data of that dtype."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape):
        values = torch.randn(shape, generator=generator).to(dtype)
        return values.double() if widened else values

    tensors = [drawn(shape).requires_grad_(has_gradients) for shape in shapes]
    results = function(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    if not has_gradients:
        return list(results)
    torch.autograd.backward(results, [drawn(result.shape) for result in results])
    return [*(result.detach() for result in results), *(tensor.grad for tensor in tensors)]
