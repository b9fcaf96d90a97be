"""`wick info`, `wick run` and `wick bench`.

Without inputs, `bench` uses random floats, and ones for integers. A variable size is 1 in a first dimension
and 128 elsewhere, or the nearest in its range. Each call starts from the state that the model had at export.
Control characters in a file's names are printed as escapes.
"""

import re
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from wick import _native
from wick._command import arrays
from wick._command.terminal import bytes_text, progress, show
from wick._model import Function, Model, Port, load

_UNBOUNDED = 2**62
_FEWEST_CALLS = 3


def describe(path: Path, model: Model) -> None:
    size, weights = bytes_text(path.stat().st_size), bytes_text(model.weight_bytes)
    show(f"{path}: {size}, with {weights} of weights, in format {model.format_version}")
    for function in model.functions.values():
        show(function.name)
        for title, ports in (("input", function.inputs), ("output", function.outputs)):
            for port in ports:
                show(f"  {title:8}{port}")
        for name, least, most in dict.fromkeys(size for port in function.inputs for size in port.shape):
            if name:
                show(f"  {'size':8}{name}: from {least} {'on' if most >= _UNBOUNDED else f'to {most}'}")
    for port in model.state_ports:
        show(f"{'state':10}{port}")
    if model.can_generate:
        show("It has a decoder, for `wick generate`")


def info(arguments: Namespace) -> None:
    describe(arguments.model, load(arguments.model))


def _function(model: Model, name: str | None) -> Function:
    if not model.functions:
        raise ValueError("the model has no function; `wick generate` runs it")
    if name is not None and name not in model.functions:
        raise ValueError(f"the model has no function {name!r}, only {', '.join(model.functions)}")
    return next(iter(model.functions.values())) if name is None else model.functions[name]


def _heading(array: Any, port: Port) -> str:
    return f"{port.name}: {array.dtype}{[*array.shape]}"


def run(arguments: Namespace) -> None:
    function = _function(load(arguments.model, threads=arguments.threads), arguments.function)
    if arguments.output:
        arrays.check_output(arguments.output, function.outputs)
    with progress("Running"):
        results = function.run(arrays.read(function, arguments.inputs))
    results = [*map(arrays.widened, results, function.outputs)]
    if arguments.output:
        arrays.write(arguments.output, results, function.outputs)
    for array, port in zip(results, function.outputs, strict=True):
        show(_heading(array, port))
        if not arguments.output:
            print(np.array2string(array, threshold=100))


def _peak_memory() -> int:
    """`getrusage` would count the process that started this one too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def bench(arguments: Namespace) -> None:
    if arguments.inputs and arguments.size:
        raise ValueError("--size is for random inputs; those in files have their sizes")
    start = time.perf_counter()
    model = load(arguments.model, threads=arguments.threads)
    loading, function = time.perf_counter() - start, _function(model, arguments.function)
    if arguments.inputs:
        inputs = arrays.read(function, arguments.inputs)
    else:
        inputs = arrays.made_up(function, dict(arguments.size))

    def timed() -> float:
        # A cache would fill up, so each call finds the state as it was at export.
        call = (model.with_new_state().functions[function.name] if model.state_ports else function).run
        start = time.perf_counter()
        call(inputs)
        return time.perf_counter() - start

    with progress("Timing"):
        first, times, end = timed(), list[float](), time.monotonic() + arguments.seconds
        while len(times) < _FEWEST_CALLS or time.monotonic() < end:
            times.append(timed())
    least, median, slow = np.percentile(times, [0, 50, 95]) * 1e3
    show(f"{function.name}({', '.join(map(_heading, inputs, function.inputs))})")
    show(f"Threads      {model.threads}, with {_native.current_isa()}")
    show(f"Loading      {loading * 1e3:.3f} ms")
    show(f"First call   {first * 1e3:.3f} ms")
    show(f"Median       {median:.3f} ms, of {len(times)} calls")
    show(f"Spread       {least:.3f} ms at best, and 95% within {slow:.3f} ms")
    show(f"Peak memory  {bytes_text(_peak_memory())}, with Python and NumPy")
