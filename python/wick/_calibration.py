"""What sample inputs tell about a model's weights: how large the inputs are that each channel meets, and
which layers int8 hurts.

A layer's harm is measured at the model's outputs, by a run in which only that layer takes Wick's int8 kernel.
Errors of different layers add up as squares, so a set of layers that does little harm needs no closer look.
"""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from wick import _native, _quantized
from wick import _torch_private as private
from wick._precision import Precision

# A layer stays in float if it alone changes an output by more than this share of its size.
_MOST_HARM = 0.05
# Harm takes many runs to measure, and varies little among inputs.
_MOST_JUDGED_SAMPLES = 4
# Rows of this length may be logits, where what all share says nothing and would hide the rest.
_SHORTEST_CENTRED = 32
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Calibration:
    """What `wick.calibrate` has found. It holds for that module's weights, and does not keep them alive."""

    def __init__(self) -> None:
        # The weights that stay in float, by name, with the relative error that each would cause.
        self.float_weights: dict[str, float] = {}
        self._importance: WeakKeyDictionary[UntypedStorage, dict[int, Tensor]] = WeakKeyDictionary()
        self._harmed: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()  # whether it convolves

    def importance(self, weight: Tensor, channels: int | None = None) -> Tensor | None:
        """The mean square of each channel's inputs, relative to the largest."""
        found = self._importance.get(weight.untyped_storage(), {})
        return next(iter(found.values()), None) if channels is None else found.get(channels)

    def importance_bytes(self, weight: Tensor) -> bytes:
        found = self.importance(weight)
        return b"" if found is None else found.numpy().tobytes()

    def keeps_float(self, weight: Tensor, weights: Precision) -> bool:
        """`weights` is that option, which takes the matrices from `precision`."""
        convolves = self._harmed.get(weight.untyped_storage())
        return convolves is not None and (convolves or not weights)

    def __reduce__(self) -> NoReturn:
        raise TypeError("wick: a calibration belongs to one module's weights, and cannot be copied or saved")


class _Layer(NamedTuple):
    """A call of a product or a convolution."""

    source: Tensor
    weight: Tensor  # [..., columns, channels], or a convolution's
    bias: Tensor | None = None
    geometry: Sequence[int] = ()  # of a convolution, as the IR has it

    def inputs(self) -> Tensor:
        """As [rows, channels]."""
        if not self.geometry:
            return self.source.reshape(-1, self.weight.shape[-1])
        return self.source.movedim(1 - self.weight.dim(), -1).reshape(-1, self.weight.shape[1])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> _Layer:
    return _Layer(input, weight, bias)


def _matmul(first: Tensor, second: Tensor, **_: Any) -> _Layer:
    return _Layer(first, second.mT if second.dim() > 1 else second)


def _addmm(bias: Tensor, first: Tensor, second: Tensor, beta: Any = 1, alpha: Any = 1, **_: Any) -> _Layer:
    return _Layer(first if alpha == 1 else first * alpha, second.mT, bias if beta == 1 else bias * beta)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> _Layer:
    def pair(given: Any, neutral: int) -> list[int]:
        numbers = given if isinstance(given, Sequence) else [given]
        return [int(numbers[0]) if weight.dim() == 4 else neutral, int(numbers[-1])]

    if padding == "same":
        reaches = [
            (taps - 1) * gap for taps, gap in zip(weight.shape[:1:-1], pair(dilation, 1)[::-1], strict=False)
        ]
        input = torch.nn.functional.pad(
            input, [side for each in reaches for side in (each // 2, each - each // 2)]
        )
    padding = 0 if isinstance(padding, str) else padding
    return _Layer(input, weight, bias, [*pair(stride, 1), *pair(padding, 0), *pair(dilation, 1), groups])


# By a function's name: what reads its arguments, and how many of them it needs in their places.
_READERS: dict[str, tuple[Callable[..., _Layer], int]] = {
    "linear": (_linear, 2),
    "addmm": (_addmm, 3),
    **dict.fromkeys(("conv1d", "conv2d"), (_convolution, 2)),
    **dict.fromkeys(("mm", "bmm", "matmul", "__matmul__"), (_matmul, 2)),
}


class _Visit(TorchFunctionMode):
    """Shows `visit` each layer with one of these weights, and its result. What that returns replaces it."""

    def __init__(
        self, weights: Collection[UntypedStorage], visit: Callable[[_Layer, Tensor], Tensor]
    ) -> None:
        super().__init__()
        self._weights, self._visit = weights, visit

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.multi_head_attention_forward:  # Its projections are inside.
            with self:
                return private.call_past_mode(function, types, args, kwargs)
        result = function(*args, **(kwargs or {}))
        read, needed = _READERS.get(getattr(function, "__name__", "").partition(".")[0], (None, 0))
        if not read or len(args) < needed or not all(map(_is_plain, args[:needed])):
            return result
        layer = read(*args, **(kwargs or {}))
        has_weight = layer.weight.dim() > 1 and layer.weight.untyped_storage() in self._weights
        return self._visit(layer, result) if has_weight else result


def _is_plain(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and value.dtype in _DTYPES and value.numel() > 0


def _outputs(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _outputs(item)
    elif _is_plain(value):
        yield value.to("cpu", torch.float32, copy=True)


class _Study:
    def __init__(self, model: torch.nn.Module, samples: Iterable[Any]) -> None:
        self._model = model
        self._samples = [dict(each) if isinstance(each, Mapping) else each for each in samples]
        self._buffers = [(each, each.clone()) for each in model.buffers()]
        weights = [*model.named_parameters(), *model.named_buffers()]
        self._device = weights[0][1].device if weights else None
        self._names = {each.untyped_storage(): name for name, each in weights[::-1] if _is_plain(each)}
        self._quantized: dict[Hashable, Tensor] = {}
        self._sums: dict[UntypedStorage, dict[int, Tensor]] = {}
        self._candidates: dict[UntypedStorage, bool] = {}  # whether each convolves
        self.found = Calibration()

    def _run(self, sample: Any, visit: _Visit) -> list[Tensor]:
        """Every run meets the same arguments, buffers and random numbers."""
        sample = map_aggregate(
            sample, lambda x: x.to(self._device, copy=True) if isinstance(x, Tensor) else copy.deepcopy(x)
        )
        try:
            with torch.random.fork_rng(devices=[]), visit:
                if isinstance(sample, Mapping):
                    result = self._model(**sample)
                else:
                    result = self._model(*sample if isinstance(sample, tuple | list) else [sample])
            return [*_outputs(result)]
        finally:
            for buffer, before in self._buffers:
                if not torch.equal(buffer, before):
                    buffer.copy_(before)

    def _meter(self, layer: _Layer, result: Tensor) -> Tensor:
        storage, inputs = layer.weight.untyped_storage(), layer.inputs()
        sums = self._sums.setdefault(storage, {})
        sums[inputs.shape[1]] = inputs.float().square().sum(0) + sums.get(inputs.shape[1], 0)
        if _type_of(layer):
            self._candidates[storage] = bool(layer.geometry)
        return result

    def measure(self, judges: bool) -> None:
        step = math.ceil(len(self._samples) / _MOST_JUDGED_SAMPLES)
        exact = []
        for index, sample in enumerate(self._samples):
            outputs = self._run(sample, _Visit(self._names, self._meter))
            if judges and index % step == 0:
                exact.append((sample, outputs))
        for storage, by_channels in self._sums.items():
            sums = {channels: total.cpu() for channels, total in by_channels.items()}
            self.found._importance[storage] = {
                channels: total / total.max()
                for channels, total in sums.items()
                if 0 < total.max() < math.inf
            }
        suspects = [[*self._candidates]] if exact and self._candidates else []
        while suspects:
            some = suspects.pop()
            if (harm := self._harm(some, exact)) <= _MOST_HARM:
                continue
            if len(some) > 1:
                suspects += some[len(some) // 2 :], some[: len(some) // 2]
            else:
                self.found._harmed[some[0]] = self._candidates[some[0]]
                self.found.float_weights[self._names[some[0]]] = harm

    def _harm(self, weights: Collection[UntypedStorage], exact: list[tuple[Any, list[Tensor]]]) -> float:
        """The relative error of the output that suffers most."""
        squares: dict[int, Tensor] = {}
        for sample, expected in exact:
            found = self._run(sample, _Visit({*weights}, self._in_int8))
            for index, (ours, theirs) in enumerate(zip(found, expected, strict=False)):
                if ours.shape == theirs.shape:
                    squares[index] = _squares(ours, theirs) + squares.get(index, 0)
        shares = [(error / size).nan_to_num(math.inf) for error, size in squares.values() if size > 0]
        return math.sqrt(max(shares, default=0))

    def _in_int8(self, layer: _Layer, result: Tensor) -> Tensor:
        if not (type := _type_of(layer)):
            return result
        source, weight = layer.source.cpu().float(), layer.weight
        key = weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride()
        floats = _as_filter(weight) if layer.geometry else weight.reshape(-1, *weight.shape[-2:])
        if key not in self._quantized:
            importance = self.found.importance(weight, floats.shape[1 if layer.geometry else 2])
            self._quantized[key] = _quantized.quantize_as(floats.cpu(), type, importance)
        if layer.geometry:
            images = source.reshape(-1, *source.shape[1 - weight.dim() :])
            y = _quantized.convolve(_as_filter(images), self._quantized[key], layer.geometry, floats.shape)
        else:
            y = _quantized.linear(source, self._quantized[key], None, *type[:2])
        y = y.reshape(result.shape).to(result.device)
        if layer.bias is not None:
            y += layer.bias.view(-1, *[1] * (weight.dim() - 2)) if layer.geometry else layer.bias
        return result.copy_(y)


def _as_filter(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor[:, :, None]


def _type_of(layer: _Layer) -> Sequence[int] | None:
    """Of its weight under `precision="int8"`, unless its shape keeps it in float."""
    shape = layer.weight.shape
    if layer.geometry:
        return _native.filter_type(_as_filter(layer.weight).shape, layer.geometry)
    format = _native.choose_format(Precision.W8A8, shape[-2], shape[-1], False)
    is_aligned = len(shape) == 2 or layer.source.shape[:-2] == shape[:-2]
    return (format, *shape[-2:]) if format is not None and is_aligned else None


def _squares(found: Tensor, exact: Tensor) -> Tensor:
    """The summed squares of the errors and of the exact values, where those are finite."""
    is_finite = exact.isfinite()
    both = torch.stack([found - exact, exact]).double().where(is_finite, 0)
    if exact.dim() and exact.shape[-1] >= _SHORTEST_CENTRED:
        both = (both - both.sum(-1, keepdim=True) / is_finite.sum(-1, keepdim=True)).where(is_finite, 0)
    return both.square().reshape(2, -1).sum(1)


def of(model: torch.nn.Module, samples: Iterable[Any] | Calibration, judges: bool) -> Calibration:
    """Unless it `judges`, no layer is kept in float."""
    if isinstance(samples, Calibration):
        if not any(map(samples.importance_bytes, filter(_is_plain, [*model.parameters(), *model.buffers()]))):
            raise ValueError(
                "wick: this calibration is of another module, or of this one before it was moved"
            )
        return samples
    if isinstance(samples, Tensor | Mapping):
        raise TypeError("wick: samples must be a list, with a tensor, a tuple or a dict for each call")
    with torch.no_grad():
        study = _Study(model, samples)
        study.measure(judges)
    return study.found


def calibrate(model: torch.nn.Module, samples: Iterable[Any]) -> Calibration:
    """Runs the module on the samples, and returns a value for the `torch.compile` option `samples`.

    Each sample is a tensor, a tuple of arguments or a dict of them. The module's buffers keep their values.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"wick: calibrate takes a torch.nn.Module, not a {type(model).__name__}")
    return of(model, samples, judges=True)
