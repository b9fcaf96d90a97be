"""Following `torch.compile`: its graph breaks, and why a segment is compiled again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from wick._ops.probes import meta_of
from wick._reports import events, sources
from wick._torch_private import graph_break_of

# By a segment's place in the code, since Dynamo makes a new graph for new shapes.
_last_arguments: dict[tuple[Any, ...], list[Any]] = {}


def note_compile(body: Sequence[Node], arguments: Sequence[Any]) -> None:
    tensors = [meta_of(argument) for argument in arguments if isinstance(argument, torch.Tensor)]
    key = _first_trace(body), _first_trace(reversed(body)), len(tensors)
    before, _last_arguments[key] = _last_arguments.get(key), tensors
    if events.listeners:
        stack = next(filter(None, map(sources.traced, body)), None)
        events.tell("compile", _difference(before, tensors), stack)


def _first_trace(body: Iterable[Node]) -> str | None:
    return next(filter(None, (node.meta.get("stack_trace") for node in body)), None)


def _difference(before: list[Any] | None, after: list[Any]) -> str:
    if before is None:
        return "this graph has not run before"
    for index, (old, new) in enumerate(zip(before, after, strict=True)):
        if old[:2] != new[:2]:
            return events.change(index, old[:2], new[:2])
        if old.strides != new.strides:
            return f"input {index}: strides {list(old.strides)} → {list(new.strides)}"
    return "the same tensors as before, but a number, a frozen weight or one of Dynamo's guards differs"


def telling_of_break(compiled: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """A graph that ends in a break is a barrier: its results are stored for Python to go on with."""
    found = graph_break_of(module)
    if found is None:
        return compiled
    cause, stack = f"a graph break: {found[0]}", sources.lines(reversed(found[1]))

    def call(*arguments: Any) -> Any:
        results = compiled(*arguments)
        if events.listeners:
            events.tell("barrier", cause, stack)
        return results

    return call
