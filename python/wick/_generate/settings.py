"""The options of a decoder."""

from collections.abc import Mapping

import torch

from wick._compile import options
from wick._compile.options import Options
from wick._generate import planes


def parse(given: Mapping[str, object] | None) -> tuple[Options, torch.dtype | None]:
    """Also gives the cache's dtype, unless that is the model's."""
    rest = dict(given or {})
    cache = rest.pop("cache", None)
    if cache is not None and not (isinstance(cache, str) and cache in planes.DTYPES):
        raise ValueError(f"wick: cache must be one of {', '.join(map(repr, planes.DTYPES))}, not {cache!r}")
    if unknown := rest.keys() - {"weights", "precision"}:
        raise ValueError(f"wick: unknown option {min(unknown)!r}; the options are weights, precision, cache")
    return options.parse(None, {**rest, "freeze": True}), None if cache is None else planes.DTYPES[cache]


def with_marks(parsed: Options, model: torch.nn.Module) -> Options:
    return parsed
