"""The gate arithmetic of recurrent cells. The gates are in torch's order, and include their biases."""

import opkiln
from opkiln import lang as kl


@opkiln.op(weights=[])
def lstm_cell(input_gates: kl.Tensor, hidden_gates: kl.Tensor | None, cell: kl.Tensor) -> tuple[kl.Tensor, kl.Tensor]:
    """The new hidden state and cell state, from x @ W_ih.T + b_ih and h @ W_hh.T + b_hh.

    `hidden_gates` may be None where the two are already added up.
    """
    gates = input_gates if hidden_gates is None else input_gates + hidden_gates
    admit, forget, candidate, emit = kl.split(gates, 4)
    cell = kl.sigmoid(forget) * cell + kl.sigmoid(admit) * kl.tanh(candidate)
    return kl.sigmoid(emit) * kl.tanh(cell), cell


@opkiln.op(weights=[])
def gru_cell(input_gates: kl.Tensor, hidden_gates: kl.Tensor, hidden: kl.Tensor) -> kl.Tensor:
    """The new hidden state, from x @ W_ih.T + b_ih and h @ W_hh.T + b_hh."""
    input_reset, input_update, input_new = kl.split(input_gates, 3)
    hidden_reset, hidden_update, hidden_new = kl.split(hidden_gates, 3)
    new = kl.tanh(input_new + kl.sigmoid(input_reset + hidden_reset) * hidden_new)
    return new + kl.sigmoid(input_update + hidden_update) * (hidden - new)
