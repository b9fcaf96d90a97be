"""`wick.export`: a model as one file, which runs without Python or PyTorch.

`programs` makes `torch.export`'s graph into a functional one with checks of its sizes, and `signature`
describes its arguments and results. `functions` plans it as the `torch.compile` backend does, and `exploring`
lowers each call ahead of time for all the sizes that it may meet. `file` writes the result. `detectors` lets
torchvision's models be traced.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from wick import _calibration, _stats
from wick import _torch_private as private
from wick._compile.options import Options, parse
from wick._export import detectors, file, functions, programs
from wick._export.functions import UnsupportedError
from wick._export.weights import Quantizer
from wick._precision import Precision

__all__ = ["UnsupportedError", "export"]

Path = str | os.PathLike[str]


def export(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    args: Sequence[Any] | Path | None = None,
    path: Path | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    options: Mapping[str, object] | None = None,
    samples: Iterable[Any] | _calibration.Calibration | None = None,
) -> None:
    """Writes a model to `path`, for `wick.load` and the C API.

    A module goes through `torch.export.export` with `args`, `kwargs` and `dynamic_shapes`. An
    `ExportedProgram` needs only the path. So does a dict of them, by the names of the file's functions, which
    share their weights and state. `options` are those of the `torch.compile` backend; weights are always
    frozen. `samples` are arguments for some calls of a module, which guide the rounding of its weights and
    tell which layers int8 would hurt.
    """
    if path is None and isinstance(args, str | os.PathLike):
        args, path = None, args
    if path is None or isinstance(args, str | os.PathLike):
        raise TypeError("wick: export takes a model, a tuple of example arguments and a path")
    parsed = parse_options(options)
    if isinstance(model, torch.nn.Module):
        if not isinstance(args, tuple | list) and not (args is None and kwargs):
            raise TypeError("wick: the example arguments must be a tuple, such as (x,)")
    elif args or kwargs or dynamic_shapes is not None:
        raise TypeError("wick: an ExportedProgram has its examples and dynamic shapes already")
    samples = parsed.samples if samples is None else samples
    if samples is not None:
        if not (parsed.quantizes and isinstance(model, torch.nn.Module)):
            raise ValueError("wick: samples need a module, and the option 'weights' or precision='int8'")
        parsed = replace(parsed, samples=_calibration.of(model, samples, parsed.precision == Precision.W8A8))
    with file.replacing(path) as output:
        example = tuple(args or ()), dict(kwargs or {})
        file.write(
            output,
            entries_of(model, example, dynamic_shapes, parsed, Quantizer(parsed.weights, parsed.samples)),
        )


def parse_options(options: Mapping[str, object] | None) -> Options:
    return parse(None, {**(options or {}), "freeze": True, "fused_random": True})


def entries_of(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    example: tuple[tuple[Any, ...], dict[str, Any]],
    dynamic_shapes: Any,
    options: Options,
    quantizer: Quantizer,
) -> list[functions.Entry]:
    with detectors.traceable():
        dimensions = []
        if isinstance(model, torch.nn.Module):
            dimensions = private.dimensions_of(model, *example, dynamic_shapes)
            model = programs.trace(model, *example, dynamic_shapes)
        named = model if isinstance(model, Mapping) else {"forward": model}
        if not named or not all(
            isinstance(name, str) and isinstance(each, ExportedProgram) for name, each in named.items()
        ):
            raise TypeError(
                "wick: export takes a module, an ExportedProgram, or a dict of those programs by name"
            )
        prepared = programs.prepare(named, dimensions)
        with _stats.compiling():
            return functions.make(prepared, options, quantizer)
