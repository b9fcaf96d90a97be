"""Recurrent layers: one op where they need no gradient, and else in ops that autograd knows.

PyTorch's definition projects the input one step at a time on a custom device. Here a layer projects the whole
sequence in one product, which leaves two ops to record for each step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from wick._device import cells
from wick._ops import recurrent_layers
from wick._ops.registry import aten
from wick._torch_private import call_composite

# The hidden state, and for an LSTM also the cell's.
State = Sequence[Tensor]
# From the projected input, the state, the transposed hidden weight and the hidden bias to the next state.
Step = Callable[[Tensor, State, Tensor, Tensor | None], State]


def _lstm_step(projected: Tensor, state: State, weight: Tensor, _: Tensor | None) -> State:
    results: State = cells.lstm(projected, state[0].mm(weight), state[1])
    return results[:2]


def _gru_step(projected: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    recalled = state[0].mm(weight) if bias is None else bias.addmm(state[0], weight)
    results: State = cells.gru(projected, recalled, state[0])
    return results[:1]


def _plain_step(activation: Callable[[Tensor], Tensor]) -> Step:
    return lambda projected, state, weight, _: [activation(projected.addmm(state[0], weight))]


def _sweep(
    step: Step, x: Tensor, state: State, parameters: Sequence[Tensor], backwards: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. Steps follow the first dimension."""
    input_weight, hidden_weight, *biases = parameters
    input_bias, hidden_bias = biases or (None, None)
    if biases and step is not _gru_step:  # whose reset gate scales the hidden bias
        input_bias, hidden_bias = biases[0] + biases[1], None
    projections = functional.linear(x, input_weight, input_bias).unbind()
    order, weight, outputs = -1 if backwards else 1, hidden_weight.t(), []
    for projected in projections[::order]:
        state = step(projected, state, weight, hidden_bias)
        outputs.append(state[0])
    return torch.stack(outputs[::order]), state


def _layers(kind: str, step: Step) -> Callable[..., Any]:
    def kernel(x: Tensor, initial: Tensor | State, parameters: Sequence[Tensor], *options: Any) -> Any:
        # The one op would widen half weights at every call, where a step reads them as they are.
        if x.dtype == torch.float32 and (
            whole := recurrent_layers.run_whole(kind, x, initial, parameters, *options)
        ):
            return whole
        has_biases, layers, dropout, trains, is_bidirectional, batch_first = options
        states = [initial] if isinstance(initial, Tensor) else initial
        directions, group = 1 + is_bidirectional, 4 if has_biases else 2
        sweeps = layers * directions
        is_usual = len(parameters) == group * sweeps and all(state.shape[:1] == (sweeps,) for state in states)
        if not (is_usual and x.dim() == 3 and x.numel()):  # an LSTM with projections, or a mistake
            return call_composite(aten(f"{kind}.input"), x, initial, parameters, *options)
        x = x.transpose(0, 1).contiguous() if batch_first else x
        finals = []
        for first in range(0, sweeps, directions):
            x = torch.dropout(x, dropout, trains) if first else x
            outputs = []
            for sweep in range(first, first + directions):
                own = parameters[sweep * group : (sweep + 1) * group]
                output, final = _sweep(step, x, [state[sweep] for state in states], own, sweep > first)
                outputs.append(output)
                finals.append(final)
            x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))

    return kernel


def _packed(name: str) -> Callable[..., Any]:
    """PyTorch's kernel reads the memory of the batch sizes without asking where they are."""

    def kernel(data: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
        return call_composite(aten(name), data, batch_sizes.cpu(), *rest)

    return kernel


_STEPS: dict[str, Step] = {
    "lstm": _lstm_step,
    "gru": _gru_step,
    "rnn_tanh": _plain_step(torch.tanh),
    "rnn_relu": _plain_step(torch.relu),
}
KERNELS: dict[str, Callable[..., Any]] = {
    **{f"{name}.input": _layers(name, step) for name, step in _STEPS.items()},
    **{f"{name}.data": _packed(f"{name}.data") for name in _STEPS},
}
