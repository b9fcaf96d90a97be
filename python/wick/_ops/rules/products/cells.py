"""The fused LSTM and GRU cells, which PyTorch calls on the device.

The cells have no CPU kernel to probe. The last result of each holds what its backward op needs.
"""

from collections.abc import Sequence

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Value, need

Results = tuple[Value | None, ...]


def _parts(x: Value, count: int, state: Value, bias: Value | None = None) -> list[Value]:
    """The `count` matrices shaped like `state` that lie side by side in `x`."""
    need(state.rank == 2 and state.is_float, "a matrix of floats")
    need(x.widened().dtype == state.widened().dtype, "one dtype to compute in")  # autocast mixes them
    batch, width = state.shape
    need(x.shape == (batch, count * width), "gates that match the state")
    x = x.widened()
    if bias is not None:
        need(bias.shape == x.shape[1:] and bias.widened().dtype == x.dtype, "one bias for each gate")
        x = x + bias.widened()
    return [ir.narrow(x, 1, part * width, width) for part in range(count)]


def _joined(parts: Sequence[Value], like: Value) -> Value:
    return ir.concatenate([part.to(like.dtype) for part in parts], 1)


def _for_bias(grad: Value, has_bias: bool) -> Value | None:
    return ir.drop(ir.total(grad.widened(), [0]), [0]).to(grad.dtype) if has_bias else None


@lowers("_thnn_fused_lstm_cell", probe=None)
def lstm(
    from_input: Value, from_hidden: Value, cell: Value, bias: Value | None, hidden_bias: Value | None
) -> Results:
    pairs = zip(_parts(from_input, 4, cell, bias), _parts(from_hidden, 4, cell, hidden_bias), strict=True)
    curves = (ir.sigmoid, ir.sigmoid, ir.tanh, ir.sigmoid)
    gates = admit, keep, candidate, emit = [curve(a + b) for curve, (a, b) in zip(curves, pairs, strict=True)]
    new_cell = keep * cell.widened() + admit * candidate
    dtype = torch.promote_types(from_input.dtype, cell.dtype)
    return (emit * ir.tanh(new_cell)).to(dtype), new_cell.to(dtype), ir.concatenate(gates, 1)


@lowers("_thnn_fused_lstm_cell_backward_impl", probe=None)
def lstm_backward(
    hidden_grad: Value | None,
    cell_grad: Value | None,
    cell: Value,
    new_cell: Value,
    gates: Value,
    has_bias: bool,
) -> Results:
    admit, keep, candidate, emit = _parts(gates, 4, cell)
    for_hidden, for_cell = (
        admit.peer(0) if each is None else each.widened() for each in (hidden_grad, cell_grad)
    )
    squashed = ir.tanh(new_cell.widened())
    for_cell = for_hidden * emit * (1 - squashed * squashed) + for_cell
    parts = (
        for_cell * candidate * (1 - admit) * admit,
        for_cell * cell.widened() * (1 - keep) * keep,
        for_cell * admit * (1 - candidate * candidate),
        for_hidden * squashed * (1 - emit) * emit,
    )
    for_gates = _joined(parts, new_cell)
    return for_gates, (for_cell * keep).to(cell.dtype), _for_bias(for_gates, has_bias)


@lowers("_thnn_fused_gru_cell", probe=None)
def gru(
    from_input: Value, from_hidden: Value, hidden: Value, bias: Value | None, hidden_bias: Value | None
) -> Results:
    inputs, hiddens = _parts(from_input, 3, hidden, bias), _parts(from_hidden, 3, hidden, hidden_bias)
    reset, keep = (ir.sigmoid(inputs[gate] + hiddens[gate]) for gate in range(2))
    candidate = ir.tanh(inputs[2] + reset * hiddens[2])
    new_hidden = candidate + keep * (hidden.widened() - candidate)
    saved = ir.concatenate([reset, keep, candidate, hidden.widened(), hiddens[2]], 1)
    return new_hidden.to(torch.promote_types(from_input.dtype, hidden.dtype)), saved


@lowers("_thnn_fused_gru_cell_backward", probe=None)
def gru_backward(grad: Value, saved: Value, has_bias: bool) -> Results:
    reset, keep, candidate, hidden, recalled = _parts(saved, 5, grad)
    for_candidate = grad.widened() * (1 - keep) * (1 - candidate * candidate)
    for_keep = grad.widened() * (hidden - candidate) * (1 - keep) * keep
    for_reset = for_candidate * recalled * (1 - reset) * reset
    for_inputs = _joined((for_reset, for_keep, for_candidate), grad)
    for_hiddens = _joined((for_reset, for_keep, for_candidate * reset), grad)
    for_hidden = (grad.widened() * keep).to(grad.dtype)
    return (
        for_inputs,
        for_hiddens,
        for_hidden,
        _for_bias(for_inputs, has_bias),
        _for_bias(for_hiddens, has_bias),
    )
