"""The decoders of the models in memory. One lasts until its model changes in a way that a trace may see."""

import gc
import threading
import weakref
from array import array
from collections.abc import Hashable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedConfig

from wick import _function, _native, _stats
from wick import _torch_private as private
from wick._compile import frozen, segment
from wick._compile.options import Options
from wick._compile.recording import DeclinedError, require
from wick._export.file import ARRAY, BUILTIN, FUNCTION, LOWERER, NUMBER
from wick._export.functions import Builtin, Function
from wick._export.programs import Stored
from wick._export.weights import Quantizer
from wick._generate import pieces, recording
from wick._generate.recording import Form
from wick._reports import sources

_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"training"}
_PLAIN = (bool, int, float, str, type(None), torch.dtype)


class Live:
    """A decoder on the weights as they were when it was made."""

    def __init__(self, decoder: pieces.Decoder, sources: list[torch.Tensor]) -> None:
        self.layer_count, self.most_keys = decoder.layer_count, decoder.most_keys
        _function.start_host()
        self._weights = frozen.Weights()
        self._functions: dict[int, tuple[int, tuple[bytes, list[Any]]]] = {}
        self._views: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        start = self._number(decoder.start) if decoder.start else -1
        self._number(decoder.step)
        for tensor in sources:  # such as the whole of the experts' weights
            if id(tensor) not in self._views:
                self._weights.renew(self._view(tensor))
        listed = [described for _, described in self._functions.values()]
        self.native = _native.live_decoder(listed, self._weights, start, *decoder[2:])
        self._storages = [view.untyped_storage() for _, view in self._views.values()]
        self._sources = [self._views[id(tensor)] for tensor in sources]
        self._spare: list[_native.Session] = []

    def _view(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._views:
            self._views[id(tensor)] = tensor, on_cpu(tensor)
        return self._views[id(tensor)][1]

    def _number(self, function: Function) -> int:
        if id(function) not in self._functions:
            described = array("q", function.words).tobytes(), [*map(self._object, function.objects)]
            self._functions[id(function)] = len(self._functions), described
        return self._functions[id(function)][0]

    def _object(self, value: Any) -> tuple[int, Any]:
        if isinstance(value, Stored):
            return ARRAY, self._view(value.tensor)
        if isinstance(value, Function):
            return FUNCTION, self._number(value)
        if isinstance(value, segment.Lowerer):
            return LOWERER, value
        if isinstance(value, bool | int | float) and not isinstance(value, Builtin):
            return NUMBER, value
        return BUILTIN, value if isinstance(value, Builtin) else Builtin.NOTHING

    def is_current(self) -> bool:
        """The device never changes memory that it has lent."""
        return all(
            self._weights[id(view)].serves(view) if tensor is view else _place(on_cpu(tensor)) == _place(view)
            for tensor, view in self._sources
        )

    @contextmanager
    def session(self) -> Iterator[_native.Session]:
        """The last call's, whose cache may hold a prefix of this one's prompt."""
        try:
            session = self._spare.pop()
        except IndexError:
            session = _native.Session(self.native)
        yield session
        self._spare[:] = [session]


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.stride()


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's memory, for reading."""
    if tensor.is_cpu:
        return tensor
    from wick._device import identity, transfers

    require(
        identity.is_device(tensor.device), f"a model on the CPU or on Wick's device, not on {tensor.device}"
    )
    return transfers.readable(tensor)


def _spelled(value: Any, seen: set[int]) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple | set):
        return [_spelled(item, seen) for item in value]
    if isinstance(value, dict):
        return [(key, _spelled(item, seen)) for key, item in value.items()]
    if isinstance(value, PreTrainedConfig) and id(value) not in seen:
        seen.add(id(value))
        return _spelled(vars(value), seen)
    return id(value)


def _state_of(model: torch.nn.Module) -> list[Any]:
    """All of its modules' attributes: plain ones and configurations by value, and others by identity."""
    require(not private.has_global_forward_hooks(), "no hooks, but one is registered for all modules")
    seen: set[int] = set()
    state: list[Any] = []
    for module in model.modules():
        own = vars(module)
        hooks = [*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values()]
        # Those of Transformers' own act only when outputs are asked for.
        require(
            all(getattr(hook, "__module__", "") == "transformers.utils.output_capturing" for hook in hooks),
            f"no hooks, but a {type(module).__name__} has one",
        )
        tensors = [*own["_parameters"].values(), *own["_buffers"].values()]
        state += [
            (type(module), type(module).forward),
            [each is not None and (id(each), each.dtype, each.shape) for each in tensors],
            [(name, _spelled(own[name], seen)) for name in own if name not in _MODULE_ATTRIBUTES],
        ]
    return state


@contextmanager
def _without_collections() -> Iterator[None]:
    """A trace makes many objects that all last, and a full collection would walk all of PyTorch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def record(
    model: Any, form: Form, options: Options, quantizer: Quantizer | None = None
) -> tuple[pieces.Decoder, list[torch.Tensor]]:
    """Also gives the tensors that it reads. Raises DeclinedError, with what it would need."""
    state = _state_of(model)
    owners = [vars(module) for module in model.modules()]
    copies = [(each, dict(each)) for own in owners for each in (own, own["_buffers"])]
    try:
        with _stats.compiling(), _without_collections(), torch.inference_mode(False), torch.no_grad():
            recorded = recording.record(model, form)
            require(_state_of(model) == state, "a model that does not change itself as it runs")
            return pieces.make(recorded, options, quantizer), [
                each.tensor for each in recorded.weights.values()
            ]
    except Exception as error:
        for own, copy in copies:  # They may hold traced tensors.
            own.clear()
            own.update(copy)
        raise DeclinedError(_reason(error)) from error


def _reason(error: Exception) -> str:
    if isinstance(error, DeclinedError):
        what = str(error)
    else:
        what = (
            f"code that can be traced, but met {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        )
    frame, places = error.__traceback__, []
    while frame:
        places.append((frame.tb_frame.f_code.co_filename, frame.tb_lineno))
        frame = frame.tb_next
    lines = sources.lines(reversed(places))
    return f"{what} (at {lines[0]})" if lines else what


class _Kept:
    def __init__(self, state: list[Any]) -> None:
        self.state = state
        self.recorded: dict[Hashable, tuple[pieces.Decoder, list[torch.Tensor]] | str] = {}
        self.live: dict[Hashable, Live] = {}


_kept: MutableMapping[torch.nn.Module, _Kept] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def get(model: torch.nn.Module, form: Form, options: Options) -> Live:
    """Raises DeclinedError for a model that cannot be recorded."""
    key = form, options
    with _lock:
        state, kept = _state_of(model), _kept.get(model)
        if kept is None or kept.state != state:
            kept = _kept[model] = _Kept(state)
        if key not in kept.recorded:
            try:
                kept.recorded[key] = record(model, form, options)
            except DeclinedError as reason:
                kept.recorded[key] = str(reason)
        if isinstance(recorded := kept.recorded[key], str):
            raise DeclinedError(recorded)
        if key not in kept.live or not kept.live[key].is_current():
            kept.live.pop(key, None)  # first, so that the packs of two do not take memory together
            kept.live[key] = Live(*recorded)
        return kept.live[key]
