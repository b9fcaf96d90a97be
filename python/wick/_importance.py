"""How large the inputs are that each channel of a model's weights meets on some samples."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

# By a function's name: the places of its input and of its weight, and the weight's axis of channels.
_PRODUCTS = {"linear": (0, 1, -1), "addmm": (1, 2, -2), "conv1d": (0, 1, 1), "conv2d": (0, 1, 1)}
_PRODUCTS |= dict.fromkeys(("mm", "bmm", "matmul", "__matmul__"), (0, 1, -2))

# By the address of a weight's storage and its number of channels: the mean square of each
# channel's inputs, relative to the largest.
Importance = Mapping[tuple[int, int], Tensor]


def key_of(weight: Tensor, channels: int) -> tuple[int, int]:
    return weight.untyped_storage().data_ptr(), channels


class _Meter(TorchFunctionMode):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._addresses = {each.untyped_storage().data_ptr() for each in weights}
        self.sums: dict[tuple[int, int], Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        first, second, axis = _PRODUCTS.get(
            getattr(function, "__name__", "").partition(".")[0], (0, len(args), 0)
        )
        if second < len(args) and args[second].dim() > 1 and args[second].numel():
            key = key_of(args[second], args[second].shape[axis])
            if key[0] in self._addresses:
                x = args[first].movedim(1 - args[second].dim(), -1) if axis == 1 else args[first]
                self.sums[key] = x.reshape(-1, key[1]).float().square().sum(0) + self.sums.get(key, 0)
        return result


def measure(model: torch.nn.Module, samples: Iterable[Any]) -> Importance:
    """Each sample is a tensor, a tuple of arguments or a dict of them. The model's buffers keep their
    values."""
    if isinstance(samples, Tensor | Mapping):
        raise TypeError("wick: samples must be a list, with a tensor, a tuple or a dict for each call")
    buffers = [(each, each.clone()) for each in model.buffers()]
    weights = [*model.parameters(), *model.buffers()]
    meter = _Meter(weights)

    def place(value: Any) -> Any:
        return value.to(weights[0].device) if weights and isinstance(value, Tensor) else value

    with torch.no_grad():
        try:
            with meter:
                for sample in map_aggregate(
                    [dict(x) if isinstance(x, Mapping) else x for x in samples], place
                ):
                    if isinstance(sample, Mapping):
                        model(**sample)
                    else:
                        model(*sample if isinstance(sample, tuple | list) else [sample])
        finally:
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)
    sums = {key: total.cpu() for key, total in meter.sums.items()}
    return {key: total / total.max() for key, total in sums.items() if 0 < total.max() < torch.inf}
