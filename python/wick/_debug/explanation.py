"""`wick.explain`, and its form for a script that is left unchanged.

A recompile numbers the tensors that the program reads, weights included, from 0 in the order of first use. An
event's line is the innermost outside installed libraries; its cause then names the library's line too.
"""

import json
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args

from wick import _device, _native
from wick._debug import advice, device
from wick._debug.advice import Advice
from wick._debug.times import Times, measuring
from wick._reports import events
from wick._reports.events import Event

# A loop would fill the screen, so further events of a kind on a line are only counted.
_MOST_ON_A_LINE = 3


_LAYER = re.compile(r"(?:quantized_|wide_)?(matmul|conv|conv_input_grad)\b\S* (\S+) \S+")


class Layer(NamedTuple):
    """A product or a convolution in a program that uses `precision="int8"`."""

    name: str  # its op, and the shapes of its input and of its result
    format: str  # of its weight: "w8a8", "float", or one that the option `weights` has chosen


@dataclass(frozen=True, repr=False)
class Explanation:
    """What one call did. Print it."""

    result: Any
    events: tuple[Event, ...]  # in order; each has a `kind`, a `source` with `file` and `line`, and a `cause`
    layers: tuple[Layer, ...]  # in order
    times: Times

    @property
    def advice(self) -> tuple[Advice, ...]:
        """The changes that would gain most, each with a `share` of the time and a `text`."""
        return advice.advise(self.times)

    def __repr__(self) -> str:
        causes: dict[tuple[Any, ...], Counter[str]] = {}
        for event in self.events:
            causes.setdefault((event.source, event.kind), Counter())[event.cause] += 1
        lines = [_totals(Counter(event.kind for event in self.events)), str(self.times)]
        for source in dict.fromkeys(source for source, _ in causes):
            lines += ["", f"{source}  {source.code}".rstrip()]
            for kind in get_args(events.Kind):
                lines += _cause_lines(kind, causes.get((source, kind), Counter()))
        if self.times.eager:
            lines += ["", "Ran in eager, outside the compiled graphs:"]
            slowest = [*self.times.eager.items()][: 2 * _MOST_ON_A_LINE]
            lines += [f"  {1e3 * seconds:8.3f} ms  {name}" for name, seconds in slowest]
        if self.layers:
            quantized = sum(layer.format != "float" for layer in self.layers)
            lines += ["", f"Layers: {quantized} quantized and {len(self.layers) - quantized} in float"]
            for layer, count in Counter(self.layers).items():
                lines.append(f"  {count:>4} × {layer.format}: {layer.name}")
        return "\n".join([*lines, *advice.as_text(self.advice)])


def _layers(descriptions: str) -> Iterable[Layer]:
    for description in descriptions.splitlines():
        tasks = json.loads(description)["tasks"]
        if any(task.get("format") == "w8a8" for task in tasks):
            for task in tasks:
                if match := _LAYER.fullmatch(task["name"]):
                    yield Layer(f"{match[1]} {match[2]} → {task['shape']}", task.get("format", "float"))


def _totals(counts: Counter[Any]) -> str:
    kinds = [kind for kind in get_args(events.Kind) if counts[kind] or kind != "unreplayed call"]
    return ", ".join(f"{counts[kind]} {kind}{'s' * (counts[kind] != 1)}" for kind in kinds)


def _cause_lines(kind: str, causes: Counter[str]) -> Iterable[str]:
    listed = [*causes.items()]
    for cause, count in listed[: 2 * _MOST_ON_A_LINE]:
        yield f"  {count:>4} × {kind}: {cause}"
    if rest := sum(count for _, count in listed[2 * _MOST_ON_A_LINE :]):
        yield f"  {rest:>4} × {kind}, for other causes"


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls the function, which uses the device or compiled code, and lists what Wick did and why.

    Device work that is pending runs before the call, and what the call leaves pending runs after it.
    """
    if not callable(function):
        raise TypeError(f"explain takes a function and its arguments, not a {type(function).__name__}")
    _device.sync()
    seen: list[Event] = []
    thread = threading.get_ident()
    with (
        device.listening(lambda event: seen.append(event) if threading.get_ident() == thread else None),
        measuring() as times,
    ):
        result, during = _native.call_described(partial(function, *args, **kwargs))
        _, after = _native.call_described(_device.sync)
    return Explanation(result, tuple(seen), tuple(_layers(during + after)), times)


class Printer:
    """Prints events to standard error as they happen."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Any, ...]] = Counter()

    def __call__(self, event: Event) -> None:
        self._counts[event.kind, event.source] += 1
        if self._counts[event.kind, event.source] <= _MOST_ON_A_LINE:
            print(f"wick: {event}", file=sys.stderr)

    def summarise(self) -> None:
        totals: Counter[str] = Counter()
        for (kind, source), count in self._counts.most_common():
            totals[kind] += count
            if count > _MOST_ON_A_LINE:
                print(f"wick: {count} {kind}s in all at {source}", file=sys.stderr)
        print(f"wick: {_totals(totals)}", file=sys.stderr)
