"""LSTM, GRU and RNN layers without a gradient: for each layer and direction, one product over all steps and
one op for the recurrence."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.products.matmul import matmul
from wick._ops.values import Number, Value, need, node, row_major

# By the name that PyTorch's op and the IR's share.
GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_ONEDNN_LSTM = 2


def fit(
    kind: str,
    x: Any,
    states: Sequence[Any],
    parameters: Sequence[Any],
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
    batch_first: bool,
) -> bool:
    """Whether these tensors or values make a valid call, and one that the kernel can compute."""
    if not (
        x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and all(each.dtype == x.dtype for each in (*states, *parameters))
        and len(states) == 1 + (kind == "lstm")
        and all(len(each.shape) == 3 and 0 not in each.shape for each in (x, *states))
    ):
        return False
    directions, batch = 1 + is_bidirectional, x.shape[0 if batch_first else 1]
    width, units = states[0].shape[2], states[-1].shape[2]
    rows, expected = GATE_COUNTS[kind] * units, []
    for sweep in range(layers * directions):
        inputs = x.shape[2] if sweep < directions else directions * width
        expected += [(rows, inputs), (rows, width), *[(rows,)] * 2 * has_biases]
        expected += [(width, units)] if width != units else []
    return [tuple(each.shape) for each in parameters] == expected and all(
        tuple(state.shape[:2]) == (layers * directions, batch) for state in states
    )


def _at(x: Value, index: int) -> Value:
    return ir.view(x, x.shape[1:], row_major(x.shape[1:]), index * row_major(x.shape)[0])


def _reversed(x: Value) -> Value:
    step, *others = row_major(x.shape)
    return ir.view(x, x.shape, (-step, *others), (x.shape[0] - 1) * step)


def _sweep(
    kind: str, x: Value, state: Sequence[Value], parameters: Sequence[Value], reverse: bool, batch_first: bool
) -> tuple[Value, list[Value]]:
    """One direction of one layer, in float32: its outputs, with the steps first, and its last state."""
    input_weight, weight, *biases = parameters
    projection = [biases.pop()] if len(biases) % 2 else []
    biases = [each.widened() for each in biases]
    inputs = matmul(ir.reshape(x, (x.shape[0] * x.shape[1], x.shape[2])), ir.transpose(input_weight))
    if biases:  # A GRU's reset gate scales its second bias.
        inputs += biases[0] if kind == "gru" else biases[0] + biases[1]
    inputs = ir.reshape(inputs, (*x.shape[:2], weight.shape[0]))
    inputs = ir.permute(inputs, (1, 0, 2)) if batch_first else inputs
    operands = [_reversed(inputs) if reverse else inputs, weight, *state, *projection]
    if kind == "gru":
        operands.append(biases[1] if biases else ir.zeros(torch.float32, weight.shape[:1]))
    outputs = node("lstm_projected" if projection else kind, *(each.widened() for each in operands))
    last = [_at(outputs, outputs.shape[0] - 1)]
    if kind == "lstm":
        last.append(node("result", outputs, attributes=(1,)))
    return _reversed(outputs) if reverse else outputs, last


def _layers(kind: str) -> Callable[..., tuple[Value, ...]]:
    def rule(
        x: Value,
        initial: Value | Sequence[Value],
        parameters: Sequence[Value],
        has_biases: bool,
        layers: int,
        dropout: Number,
        trains: bool,
        is_bidirectional: bool,
        batch_first: bool,
    ) -> tuple[Value, ...]:
        states = [initial] if isinstance(initial, Value) else initial
        need(
            fit(kind, x, states, parameters, has_biases, layers, is_bidirectional, batch_first),
            "weights and states that fit the input, in float32 or a half dtype",
        )
        need(not (trains and layers > 1 and dropout.fixed()), "eval mode, or no dropout")
        dtype, directions = x.dtype, 1 + is_bidirectional
        group, finals = len(parameters) // (layers * directions), []
        for first in range(0, layers * directions, directions):
            outputs = []
            for sweep in range(first, first + directions):
                own, state = parameters[sweep * group : (sweep + 1) * group], [_at(s, sweep) for s in states]
                output, last = _sweep(kind, x, state, own, sweep > first, batch_first and not first)
                outputs.append(output)
                finals.append([ir.unsqueeze(each, 0) for each in last])
            x = ir.concatenate(outputs, 2).to(dtype)
        if batch_first:
            step, row, _ = row_major(x.shape)
            x = ir.permute(x, (1, 0, 2))
            x.strides = (row, step, 1)
        return x, *(ir.concatenate(parts, 0).to(dtype) for parts in zip(*finals, strict=True))

    return rule


for _kind in GATE_COUNTS:
    lowers(f"{_kind}.input", f"wick::recurrent_{_kind}", probe=None)(_layers(_kind))


@lowers("mkldnn_rnn_layer", probe=None)
def onednn_layer(
    x: Value,
    weight: Value,
    hidden_weight: Value,
    bias: Value,
    hidden_bias: Value,
    hidden: Value,
    cell: Value,
    reverse: bool,
    batch_sizes: Sequence[int],
    mode: int,
    _width: int,
    _layers: int,
    has_biases: bool,
    _bidirectional: bool,
    batch_first: bool,
    _trains: bool,
) -> tuple[Value | None, ...]:
    """What PyTorch's tracer makes of an LSTM whose weights require a gradient. The result lacks the workspace
    that oneDNN's backward op would read."""
    need(mode == _ONEDNN_LSTM and not batch_sizes and not batch_first, "a plain LSTM")
    parameters = (weight, hidden_weight, *(bias, hidden_bias) * has_biases)
    states = [each if each.rank == 3 else ir.unsqueeze(each, 0) for each in (hidden, cell)]
    need(fit("lstm", x, states, parameters, has_biases, 1, False, False), "weights and states that fit")
    need(x.dtype == torch.float32, "float32")
    outputs, last = _sweep("lstm", x, [_at(each, 0) for each in states], parameters, reverse, False)
    return outputs, ir.reshape(last[0], hidden.shape), ir.reshape(last[1], cell.shape), None
