"""LSTM, GRU and RNN layers as ops without a gradient, which stay whole.

PyTorch's own are composites: a dispatcher or a tracer takes them apart step by step, which fixes the length.
Each op here has the arguments and results of PyTorch's, and a shape function that holds for any length.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wick._ops.registry import aten
from wick._ops.rules.products.recurrent import GATE_COUNTS, fit
from wick._torch_private import call_composite, is_plain_or_traced, is_transforming, schema_of

library = torch.library.Library("wick", "FRAGMENT")
OPS = tuple(f"wick::recurrent_{kind}" for kind in GATE_COUNTS)


def run_whole(kind: str, *arguments: Any, drops_gradients: bool = False) -> Any:
    """What `aten::KIND.input` gives, or None for a call that is left to PyTorch, as any invalid one is."""
    x, initial, parameters, has_biases, layers, dropout, trains, is_bidirectional, batch_first = arguments
    states = [initial] if isinstance(initial, Tensor) else initial
    tensors = [x, *states, *parameters]
    has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if (
        (has_gradient and not drops_gradients)
        or is_transforming()
        or torch.is_autocast_enabled(x.device.type)
        or not all(is_plain_or_traced(each) and each.device == x.device for each in tensors)
        or not fit(kind, x, states, parameters, has_biases, layers, is_bidirectional, batch_first)
    ):
        return None
    op = aten(f"wick::recurrent_{kind}")
    if not (trains and dropout and layers > 1):
        return op(*arguments)
    # Dropout is an op of its own between the layers, so that each front end draws as it does elsewhere.
    x, finals = x.transpose(0, 1) if batch_first else x, []
    group, directions = len(parameters) // layers, 1 + is_bidirectional
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if layer else x
        own = [state.narrow(0, layer * directions, directions) for state in states]
        options = has_biases, 1, 0.0, False, is_bidirectional, False
        x, *last = op(x, own if kind == "lstm" else own[0], parameters[layer * group :][:group], *options)
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _definition(kind: str, *arguments: Any) -> Any:
    return call_composite(aten(f"{kind}.input"), *arguments)


def _shapes(x: Tensor, initial: Tensor | Sequence[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, is_bidirectional, batch_first = rest
    states = [initial] if isinstance(initial, Tensor) else initial
    x = x.transpose(0, 1) if batch_first else x
    output = x.new_empty((*x.shape[:2], states[0].shape[2] * (1 + is_bidirectional)))
    return output.transpose(0, 1) if batch_first else output, *(x.new_empty(each.shape) for each in states)


for _kind, _name in zip(GATE_COUNTS, OPS, strict=True):
    library.define(
        str(schema_of(aten(f"{_kind}.input"))).replace(f"aten::{_kind}.input", f"recurrent_{_kind}")
    )
    library.impl(_name, partial(_definition, _kind), "CPU")
    library.impl(_name, _shapes, "Meta")
