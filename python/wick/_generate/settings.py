"""The options of a decoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from wick import _native
from wick._compile import options
from wick._compile.options import Options
from wick._compile.recording import require
from wick._generate import planes
from wick._precision import Precision


def parse(given: Mapping[str, object] | None) -> tuple[Options, torch.dtype | None]:
    """Also gives the cache's dtype, unless that is the model's."""
    rest = dict(given or {})
    cache = rest.pop("cache", None)
    if cache is not None and not (isinstance(cache, str) and cache in planes.DTYPES):
        raise ValueError(f"wick: cache must be one of {', '.join(map(repr, planes.DTYPES))}, not {cache!r}")
    if unknown := rest.keys() - {"weights", "precision"}:
        raise ValueError(f"wick: unknown option {min(unknown)!r}; the options are weights, precision, cache")
    return options.parse(None, {**rest, "freeze": True}), None if cache is None else planes.DTYPES[cache]


def with_marks(parsed: Options, model: Any) -> Options:
    """Adds what `wick.set_precision` has allowed a model on the device, unless the options choose."""
    if model.device.type == "cpu" or parsed.weights or parsed.precision:
        return parsed
    from wick._device.identity import is_device

    matrices = [
        each for each in model.parameters() if each.dim() == 2 and each.numel() and is_device(each.device)
    ]
    marks = {_native.device_get_precision(each.data_ptr()) for each in matrices} or {(0, False, False)}
    (number, may_be_rounded, has_samples), *others = marks
    require(not others, "one precision for all of the model's weights")
    require(not (may_be_rounded or has_samples), "weights that keep their originals and had no samples")
    if (precision := Precision(number)) in (Precision.INT8, Precision.INT4):
        return replace(parsed, weights=precision)
    return replace(parsed, precision=precision)
