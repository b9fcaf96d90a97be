"""LSTM, GRU and RNN layers. A sweep is one direction of one layer: one product over all steps, and one op for
the recurrence. Its gradient is one op too, and products over all steps."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.products.matmul import matmul
from wick._ops.values import Value, need, node, row_major

# By the names of PyTorch's ops, in the order of the IR's kinds.
GATE_COUNTS = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}
_ONEDNN_LSTM = 2


def fit(
    kind: str,
    x: Any,
    sizes: Any,
    states: Sequence[Any],
    parameters: Sequence[Any],
    has_biases: bool,
    layers: int,
    is_bidirectional: bool,
    batch_first: bool,
) -> bool:
    """Whether these tensors or values make a valid call, and one that the kernel can compute. Packed
    sequences have `sizes`."""
    if not (
        x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and all(each.dtype == x.dtype for each in (*states, *parameters))
        and len(states) == 1 + (kind == "lstm")
        and len(x.shape) == (3 if sizes is None else 2)
        and all(len(each.shape) == 3 for each in states)
        and all(0 not in each.shape for each in (x, *states))
        and (sizes is None or (sizes.dtype == torch.int64 and len(sizes.shape) == 1))
    ):
        return False
    directions = 1 + is_bidirectional
    batch = x.shape[0 if batch_first else 1] if sizes is None else states[0].shape[1]
    width, units = states[0].shape[2], states[-1].shape[2]
    rows, expected = GATE_COUNTS[kind] * units, []
    for sweep in range(layers * directions):
        inputs = x.shape[-1] if sweep < directions else directions * width
        expected += [(rows, inputs), (rows, width), *[(rows,)] * 2 * has_biases]
        expected += [(width, units)] if width != units else []
    return [tuple(each.shape) for each in parameters] == expected and all(
        tuple(state.shape[:2]) == (layers * directions, batch) for state in states
    )


def parts_of(parameters: Sequence[Any], sweep: int, sweeps: int) -> tuple[Any, Any, Sequence[Any], Any]:
    """A sweep's input weight, its hidden weight, its two biases or none, and its projection or None."""
    count = len(parameters) // sweeps
    input_weight, weight, *biases = parameters[sweep * count : (sweep + 1) * count]
    projection = biases.pop() if count % 2 else None
    return input_weight, weight, biases, projection


def _at(x: Value, index: int) -> Value:
    return ir.view(x, x.shape[1:], row_major(x.shape[1:]), index * row_major(x.shape)[0])


def _rows(x: Value) -> Value:
    return ir.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _steps_first(x: Value, batch_first: bool) -> Value:
    return ir.permute(x, (1, 0, 2)) if batch_first else x


def _as_given(x: Value, batch_first: bool) -> Value:
    """The reverse of `_steps_first`, as a transposed view."""
    if batch_first:
        step, row, _ = row_major(x.shape)
        x = ir.permute(x, (1, 0, 2))
        x.strides = (row, step, 1)
    return x


def _recur(
    op: str, kind: str, reverse: bool, operands: Sequence[Value | None], sizes: Value | None, *saved: Value
) -> Value:
    """`operands` are the first five, with None for those that the kind lacks."""
    number = [*GATE_COUNTS].index(kind) + (operands[4] is not None)
    floats = (ir.zeros(torch.float32, ()) if each is None else each.widened() for each in operands)
    steps = ir.zeros(torch.int64, ()) if sizes is None else sizes
    return node(op, *floats, steps, *saved, attributes=(number, reverse))


def _result(kernel: Value, number: int) -> Value:
    return node("result", kernel, attributes=(number,))


def _stacked_states(kernels: Sequence[Value], states: Sequence[Value]) -> list[Value]:
    """From the second result of each sweep."""
    joined = ir.concatenate([ir.unsqueeze(_result(kernel, 1), 0) for kernel in kernels], 0)
    starts = (0, states[0].shape[2])
    return [
        ir.narrow(joined, 2, start, state.shape[2]).to(state.dtype)
        for start, state in zip(starts, states, strict=False)
    ]


def _sweep(
    kind: str,
    x: Value,
    sizes: Value | None,
    state: Sequence[Value],
    parts: tuple[Value, Value, Sequence[Value], Value | None],
    reverse: bool,
    batch_first: bool,
) -> Value:
    input_weight, weight, biases, projection = parts
    biases = [each.widened() for each in biases]
    inputs = matmul(_rows(x), ir.transpose(input_weight))
    if biases:  # A GRU's reset gate scales its second bias.
        inputs += biases[0] if kind == "gru" else biases[0] + biases[1]
    inputs = _steps_first(ir.reshape(inputs, (*x.shape[:-1], weight.shape[0])), batch_first)
    fourth = state[1] if kind == "lstm" else None
    if kind == "gru":
        fourth = biases[1] if biases else ir.zeros(torch.float32, weight.shape[:1])
    return _recur("recurrence", kind, reverse, (inputs, weight, state[0], fourth, projection), sizes)


def _checked(sizes: Value, rows: int, batch: int) -> Value:
    earlier = ir.take_slices(sizes, 0, ir.maximum(ir.iota(*sizes.shape) - 1, 0))
    is_valid = (sizes >= 0) & (sizes <= earlier) & ir.narrow(sizes, 0, 0, 1).eq(batch)
    message = "the batch sizes, such as {}, do not fall from the size of the state to a sum of {size} rows"
    return ir.require(sizes, is_valid & ir.total(sizes, [0]).eq(rows), RuntimeError, message, rows)


@lowers("wick::recurrent", probe=None)
def recurrent(
    x: Value,
    sizes: Value | None,
    states: Sequence[Value],
    parameters: Sequence[Value],
    kind: str,
    layers: int,
    is_bidirectional: bool,
    batch_first: bool,
    saves: bool,
) -> list[Value]:
    directions = 1 + is_bidirectional
    has_biases = len(parameters) >= 4 * layers * directions
    need(
        fit(kind, x, sizes, states, parameters, has_biases, layers, is_bidirectional, batch_first),
        "weights and states that fit the input, in float32 or a half dtype",
    )
    sizes = None if sizes is None else _checked(sizes, x.shape[0], states[0].shape[1])
    kernels: list[Value] = []
    outputs = []
    for layer in range(layers):
        for reverse in range(directions):
            sweep = len(kernels)
            state, parts = [_at(s, sweep) for s in states], parts_of(parameters, sweep, layers * directions)
            kernels.append(_sweep(kind, x, sizes, state, parts, bool(reverse), batch_first and not layer))
        x = ir.concatenate(kernels[-directions:], -1).to(x.dtype)
        outputs.append(x)
    saved = [*(_result(kernel, 2) for kernel in kernels), *outputs[:-1]] if saves else []
    return [_as_given(x, batch_first), *_stacked_states(kernels, states), *saved]


def _weight_gradients(
    kind: str, kernel: Value, x: Value, saved: Value, has_biases: bool, projection: Value | None
) -> list[Value]:
    """In the order of one sweep's parameters."""
    gates, saved = _rows(kernel), _rows(saved)
    recalled = _rows(_result(kernel, 2)) if kind == "gru" else gates
    units = gates.shape[1] // GATE_COUNTS[kind]
    hidden = ir.narrow(saved, 1, 0, units if projection is None else projection.shape[0])
    gradients = [matmul(ir.transpose(gates), _rows(x)), matmul(ir.transpose(recalled), hidden)]
    if has_biases:
        gradients += [ir.drop(ir.total(each, [0]), [0]) for each in (gates, recalled)]
    if projection is not None:
        emitted = ir.narrow(saved, 1, saved.shape[1] - units, units)
        gradients.append(matmul(ir.transpose(_rows(_result(kernel, 2))), emitted))
    return gradients


@lowers("wick::recurrent_backward", probe=None)
def recurrent_backward(
    given: Sequence[Value | None],
    saved: Sequence[Value],
    x: Value,
    sizes: Value | None,
    states: Sequence[Value],
    parameters: Sequence[Value],
    kind: str,
    layers: int,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    directions, width = 1 + is_bidirectional, states[0].shape[2]
    sweeps, shapes = layers * directions, [(*x.shape[:-1], directions * width), *(s.shape for s in states)]
    grads = [
        ir.zeros(x.dtype, shape) if each is None else each for each, shape in zip(given, shapes, strict=True)
    ]
    grad, inputs = _steps_first(grads[0], batch_first), [_steps_first(x, batch_first), *saved[sweeps:]]
    kernels: list[Value] = []
    for_parameters: list[Value] = []
    for layer in reversed(range(layers)):
        terms = []
        for reverse in reversed(range(directions)):
            sweep = layer * directions + reverse
            input_weight, weight, biases, projection = parts_of(parameters, sweep, sweeps)
            cell = _at(grads[2], sweep) if kind == "lstm" else None
            operands = ir.narrow(grad, -1, reverse * width, width), weight, _at(grads[1], sweep), cell
            kernel = _recur(
                "recurrence_grad", kind, bool(reverse), (*operands, projection), sizes, saved[sweep]
            )
            kernels.insert(0, kernel)
            own = _weight_gradients(kind, kernel, inputs[layer], saved[sweep], bool(biases), projection)
            for_parameters[:0] = [each.to(x.dtype) for each in own]
            terms.append(matmul(_rows(kernel), input_weight))
        grad = ir.reshape(sum(terms[1:], terms[0]), inputs[layer].shape)
    return [_as_given(grad.to(x.dtype), batch_first), *_stacked_states(kernels, states), *for_parameters]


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
    """What PyTorch's own decomposition makes of an LSTM, as in a program that was exported without Wick. The
    result lacks the workspace that oneDNN's backward op would read."""
    need(mode == _ONEDNN_LSTM and not batch_sizes and not batch_first, "a plain LSTM")
    parameters = (weight, hidden_weight, *(bias, hidden_bias) * has_biases)
    states = [each if each.rank == 3 else ir.unsqueeze(each, 0) for each in (hidden, cell)]
    need(fit("lstm", x, None, states, parameters, has_biases, 1, False, False), "weights and states that fit")
    need(x.dtype == torch.float32, "float32")
    state = [_at(each, 0) for each in states]
    outputs = _sweep("lstm", x, None, state, parts_of(parameters, 0, 1), reverse, False)
    last = _stacked_states([outputs], states)
    return outputs, ir.reshape(last[0], hidden.shape), ir.reshape(last[1], cell.shape), None
