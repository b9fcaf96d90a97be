"""LSTM, GRU and RNN layers as one op, with one for its gradient.

PyTorch's own are composites: a dispatcher or a tracer takes them apart step by step, which fixes the length.
`wick::recurrent` gives the output and the last states, and if it `saves`, what each sweep keeps for the
gradient and the outputs of the layers before the last. The definitions here run where Wick does not, and give
the higher derivatives.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from wick._ops.registry import aten
from wick._ops.rules.products.recurrent import GATE_COUNTS, fit, parts_of
from wick._torch_private import is_plain_or_traced, is_transforming

_CALL = (
    "Tensor x, Tensor? sizes, Tensor[] states, Tensor[] parameters, str kind, int layers, "
    "bool is_bidirectional, bool batch_first"
)
library = torch.library.Library("wick", "FRAGMENT")
library.define(f"recurrent({_CALL}, bool saves) -> Tensor[]")
library.define(f"recurrent_backward(Tensor?[] grads, Tensor[] saved, {_CALL}) -> Tensor[]")
OPS = ("wick::recurrent", "wick::recurrent_backward")

# A row saves its hidden state, and this many times a gate's units. A projection adds one.
_SAVED_PARTS = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 4, "lstm": 5}


def _padded(kind: str, otherwise: Callable[..., Any], x: Tensor, *rest: Any) -> Any:
    return _layers(kind, otherwise, x, None, *rest)


def _layers(
    kind: str,
    otherwise: Callable[..., Any],
    x: Tensor,
    sizes: Tensor | None,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    trains: bool,
    is_bidirectional: bool,
    batch_first: bool = False,
) -> Any:
    """`aten::KIND.data`, or without `sizes`, `aten::KIND.input`."""
    states, directions = [initial] if isinstance(initial, Tensor) else initial, 1 + is_bidirectional
    if trains and dropout and layers > 1 and all(each.shape[:1] == (layers * directions,) for each in states):
        # Dropout is an op of its own, which each front end draws as elsewhere. PyTorch's tracer skips it.
        x, count, finals = x.transpose(0, 1) if batch_first else x, len(parameters) // layers, []
        for layer in range(layers):
            x = torch.dropout(x, dropout, True) if layer else x
            own = [state.narrow(0, layer * directions, directions) for state in states]
            weights = parameters[layer * count : (layer + 1) * count]
            options = has_biases, 1, 0.0, trains, is_bidirectional
            x, *last = _layers(
                kind, otherwise, x, sizes, own if kind == "lstm" else own[0], weights, *options
            )
            finals.append(last)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))

    tensors, device, settings = [x, *states, *parameters], x.device, (layers, is_bidirectional, batch_first)
    if (
        is_transforming()
        or torch.is_autocast_enabled(device.type)
        or not all(is_plain_or_traced(each) and each.device == device for each in tensors)
        or not fit(kind, x, sizes, states, parameters, has_biases, *settings)
    ):
        rest = initial, parameters, has_biases, layers, dropout, trains, is_bidirectional
        # PyTorch's kernel reads the memory of the batch sizes without asking where they are.
        return otherwise(x, *rest, batch_first) if sizes is None else otherwise(x, sizes.cpu(), *rest)
    sizes = None if sizes is None else sizes.to(device)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return _Layers.apply((kind, *settings), sizes, *tensors)
    return (*aten("wick::recurrent")(x, sizes, states, parameters, kind, *settings, False),)


COMPOSITES: dict[str, Callable[..., Any]] = {
    **{f"{kind}.input": partial(_padded, kind) for kind in GATE_COUNTS},
    **{f"{kind}.data": partial(_layers, kind) for kind in GATE_COUNTS},
}


def _grouped(kind: str, sizes: Tensor | None, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The first four arguments of `wick::recurrent`."""
    end = 2 + (kind == "lstm")
    return tensors[0], sizes, tensors[1:end], tensors[end:]


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: tuple[Any, ...], sizes: Tensor | None, *tensors: Tensor) -> Any:
        results = aten("wick::recurrent")(*_grouped(settings[0], sizes, tensors), *settings, True)
        count = 2 + (settings[0] == "lstm")
        context.save_for_backward(sizes, *tensors, *results[count:])
        context.set_materialize_grads(False)
        context.settings = settings
        return (*results[:count],)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted, (sizes, *tensors) = context.needs_input_grad[2:], context.saved_tensors
        if not (given := [grad for grad in grads if grad is not None]):
            return (None,) * (2 + len(wanted))
        is_plain = not (torch.is_grad_enabled() or is_transforming()) and all(map(is_plain_or_traced, given))
        backward = aten("wick::recurrent_backward") if is_plain else _backward
        call = _grouped(context.settings[0], sizes, tensors[: len(wanted)])
        results = backward(grads, tensors[len(wanted) :], *call, *context.settings)
        return (
            None,
            None,
            *(each if is_wanted else None for each, is_wanted in zip(results, wanted, strict=True)),
        )


def _cell(
    kind: str, x: Tensor, recalled: Tensor, state: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The new state, and the parts that are saved."""
    if kind == "lstm":
        admit, keep, candidate, emit = (x + recalled).chunk(4, 1)
        admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
        cell = keep * state[1] + admit * candidate
        return [emit * cell.tanh(), cell], [admit, keep, candidate, emit, state[1]]
    if kind == "gru":
        inputs, recalls = x.chunk(3, 1), recalled.chunk(3, 1)
        reset, update = (inputs[0] + recalls[0]).sigmoid(), (inputs[1] + recalls[1]).sigmoid()
        candidate = (inputs[2] + reset * recalls[2]).tanh()
        return [candidate + update * (state[0] - candidate)], [reset, update, candidate, recalls[2]]
    hidden = (x + recalled).tanh() if kind == "rnn_tanh" else (x + recalled).relu()
    return [hidden], [hidden]


def _sweep(
    kind: str, x: Tensor, sizes: Tensor | None, state: Sequence[Tensor], parts: Any, way: int
) -> tuple[Tensor, Sequence[Tensor], Tensor]:
    input_weight, weight, biases, projection = parts
    inputs, outputs, saved = linear(x, input_weight, *biases[:1]), [], []
    for step in (inputs.unbind() if sizes is None else inputs.split(sizes.tolist()))[::way]:
        old = [each[: len(step)] for each in state]
        new, kept = _cell(kind, step, linear(old[0], weight, *biases[1:]), old)
        if projection is not None:
            kept, new[0] = [*kept, new[0]], linear(new[0], projection)
        state = [torch.cat([first, rest[len(step) :]]) for first, rest in zip(new, state, strict=True)]
        outputs.append(new[0])
        saved.append(torch.cat([old[0], *kept], 1))
    join = torch.stack if sizes is None else torch.cat
    return join(outputs[::way]), state, join(saved[::way])


def _forward(
    x: Tensor,
    sizes: Tensor | None,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    kind: str,
    layers: int,
    is_bidirectional: bool,
    batch_first: bool,
    saves: bool,
) -> list[Tensor]:
    x, ways = x.transpose(0, 1) if batch_first else x, (1, -1)[: 1 + is_bidirectional]
    parameters, outputs = [each.float() for each in parameters], []
    sweeps: list[Any] = []
    for _ in range(layers):
        for way in ways:
            state = [each[len(sweeps)].float() for each in states]
            parts = parts_of(parameters, len(sweeps), layers * len(ways))
            sweeps.append(_sweep(kind, x.float(), sizes, state, parts, way))
        x = torch.cat([output for output, _, _ in sweeps[-len(ways) :]], -1).to(x.dtype)
        outputs.append(x)
    _, finals, saved = zip(*sweeps, strict=True)
    last = [torch.stack(each).to(x.dtype) for each in zip(*finals, strict=True)]
    return [x.transpose(0, 1) if batch_first else x, *last, *(*saved, *outputs[:-1]) * saves]


def _backward(
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    x: Tensor,
    sizes: Tensor | None,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    *settings: Any,
) -> list[Tensor]:
    """Runs the layers again. Each argument gets a node of its own, since one may be or depend on another."""
    records = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
        tensors = [
            each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
            for each in (x, *states, *parameters)
        ]
        results = _forward(*_grouped(settings[0], sizes, tensors), *settings, False)  # type: ignore[call-arg]
        pairs = zip(results, grads, strict=True)
        given = [torch.zeros_like(result) if grad is None else grad for result, grad in pairs]
        first, *others = torch.autograd.grad(results, tensors, given, create_graph=records)
    first = first.transpose(0, 1).contiguous().transpose(0, 1) if settings[-1] else first.contiguous()
    return [first, *(each.clone(memory_format=torch.contiguous_format) for each in others)]


def _empty_rows(x: Tensor, columns: int, batch_first: bool, dtype: torch.dtype) -> Tensor:
    """With the steps first."""
    return x.new_empty((*(x.shape[1::-1] if batch_first else x.shape[:-1]), columns), dtype=dtype)


def _forward_shapes(x: Tensor, _: Tensor | None, states: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    _parameters, kind, layers, is_bidirectional, batch_first, saves = rest
    directions, width, units = 1 + is_bidirectional, states[0].shape[2], states[-1].shape[2]
    output, *inner = (_empty_rows(x, directions * width, batch_first, x.dtype) for _ in range(layers))
    columns = width + (_SAVED_PARTS[kind] + bool(width != units)) * units
    saved = [_empty_rows(x, columns, batch_first, torch.float32) for _ in range(layers * directions)]
    last = [x.new_empty(each.shape) for each in states]
    return [output.transpose(0, 1) if batch_first else output, *last, *(*saved, *inner) * saves]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    _, _, x, _, states, parameters, *_, batch_first = arguments
    first = _empty_rows(x, x.shape[-1], batch_first, x.dtype)
    others = (x.new_empty(each.shape) for each in (*states, *parameters))
    return [first.transpose(0, 1) if batch_first else first, *others]


for _name, _definition, _shapes in zip(
    OPS, (_forward, _backward), (_forward_shapes, _backward_shapes), strict=True
):
    library.impl(_name, _definition, "CPU")
    library.impl(_name, _shapes, "Meta")
