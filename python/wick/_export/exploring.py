"""Lowers a call ahead of time, for all the sizes that it may meet.

A symbolic graph serves the sizes that pass its guards, and a file has no Python to lower the call again. So
the call is tried on small sizes, on the ends of each range and on random ones, and lowered wherever no graph
serves yet. If random sizes go on needing new graphs, a rule pins a size, and the call cannot be saved. A size
that slips through gets an error when it is run, never a wrong result.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from wick import _function, _native, _ops
from wick import _torch_private as private
from wick._compile import builder, nodes
from wick._export.signature import range_of

_SMALL = (2, 1, 3, 0, 4, 5, 6, 7, 8)
_MOST_SMALL_TRIES = 800
_ROUNDS, _TRIES_A_ROUND = 6, 48
# A probe may run eager's kernel on operands of the full size.
_MOST_ELEMENTS = 1 << 26


class PinnedError(Exception):
    """The call needs a graph of its own for each size."""


class _Explorer:
    def __init__(
        self,
        node: Node,
        settings: builder.Settings,
        variables: Sequence[bool],
        result_count: int,
        found: list[_function.CallGraph],
    ) -> None:
        self._node, self._settings, self._variables = node, settings, variables
        self._result_count, self._found = result_count, found
        self._natives = [graph.native for graph in found]
        self._examples = [nodes.example(operand) for operand in builder.operands_of(node)]
        self._results = nodes.tensors_in(nodes.example(node))
        numbers = [
            size
            for each in self._examples
            for size in (each.shape if isinstance(each, torch.Tensor) else [each])
        ]
        self.symbols = private.free_symbols(numbers)
        self._tried: set[str] = set()
        tensors = [*nodes.tensors_in(self._examples), *self._results]
        hinted = (math.prod(map(nodes.hint, x.shape)) for x in tensors if all(map(nodes.has_hint, x.shape)))
        self._most_elements = max([_MOST_ELEMENTS, *hinted])
        self.has_served = False

    def _operands(self, values: dict[Any, Any]) -> tuple[_function.Operand, ...] | None:
        def shape_of(tensor: torch.Tensor) -> tuple[Any, ...]:
            return tuple(private.evaluated(size, values) for size in tensor.shape)

        operands: list[_function.Operand] = []
        for example, is_variable in zip(self._examples, self._variables, strict=True):
            if not isinstance(example, torch.Tensor):
                operands.append((private.evaluated(example, values), is_variable))
            elif None in (shape := shape_of(example)) or min(shape, default=0) < 0:
                return None
            else:
                code, shape, _ = _function.operand_of(_ops.TensorMeta(example.dtype, shape, ()))
                operands.append((code, shape, nodes.row_major(shape)))
        shapes = [*(each[1] for each in operands if len(each) == 3), *map(shape_of, self._results)]
        if any(each[0] is None for each in operands) or any(
            min(shape, default=0) < 0 or math.prod(shape) > self._most_elements
            for shape in shapes
            if None not in shape
        ):
            return None
        return tuple(operands)

    def needs_new_graph(self, values: Sequence[Any]) -> bool:
        operands = self._operands(dict(zip(self.symbols, values, strict=True)))
        return operands is not None and self.lower_unless_served(operands)

    def lower_unless_served(self, operands: tuple[_function.Operand, ...]) -> bool:
        if repr(operands) in self._tried:
            return False
        self._tried.add(repr(operands))
        if _native.any_serves(self._natives, operands, self._result_count):
            self.has_served = True
            return False
        try:
            graph = builder.lower(self._node, self._settings, operands)
        except builder.RefusedError:
            return False
        self.has_served = True
        self._found.append(graph)
        self._natives.append(graph.native)
        return True


def _landmarks(number: Any) -> list[Any]:
    if isinstance(number, torch.SymFloat):
        return [0.5, 0.0, -1.5, 1.0, 3.0]
    least, most = range_of(number)
    hint = [nodes.hint(number)] if nodes.has_hint(number) else []
    candidates = (*hint, *_SMALL, -1, -2, least, least + 1, most - 1, most)
    return [
        *dict.fromkeys(
            each for each in candidates if max(least, bool(hint)) <= each <= most and abs(each) < 2**31
        )
    ]


def _any_value(number: Any, pick: random.Random) -> Any:
    if isinstance(number, torch.SymFloat):
        return pick.gauss(0, 10)
    least, most = range_of(number)
    start = max(least, int(nodes.has_hint(number))) if least >= 0 else min(0, most)
    value = min(start + int(2 ** pick.uniform(0, 13)), most)
    return -value if -value >= least and pick.random() < 0.3 else value


def _small_cases(landmarks: list[list[Any]], pick: random.Random) -> Iterator[Sequence[Any]]:
    """The example's sizes come first, as their graph serves most."""
    if math.prod(map(len, landmarks)) <= _MOST_SMALL_TRIES:
        yield from itertools.product(*landmarks)
        return
    yield from itertools.islice(itertools.product(*(each[:3] for each in landmarks)), _MOST_SMALL_TRIES)
    # A sum of many counts is small only if nearly all are at their least.
    least = [*map(min, landmarks)]
    yield least
    for _ in range(_MOST_SMALL_TRIES):
        case = [*least]
        for index in pick.sample(range(len(case)), pick.choice((1, 2, len(case)))):
            case[index] = pick.choice(landmarks[index])
        yield case


def explore(
    node: Node,
    settings: builder.Settings,
    variables: Sequence[bool],
    result_count: int,
    found: list[_function.CallGraph],
) -> bool:
    """Adds to the graphs `found` for the node's kind. `variables` marks the operands that are numbers which
    the program takes as inputs. Says whether Wick can run the call at all."""
    explorer, pick = _Explorer(node, settings, variables, result_count, found), random.Random(0)
    if builder.is_assertion(node):
        explorer.lower_unless_served(tuple((True, is_variable) for is_variable in variables))
        return True
    numbers = [*explorer.symbols.values()]
    landmarks = [*map(_landmarks, numbers)]
    for values in _small_cases(landmarks, pick):
        explorer.needs_new_graph(values)
    for _ in range(_ROUNDS if numbers else 0):
        cases = (
            [
                _any_value(each, pick) if pick.random() < 0.8 else pick.choice(marks)
                for each, marks in zip(numbers, landmarks, strict=True)
            ]
            for _ in range(_TRIES_A_ROUND)
        )
        if not sum(map(explorer.needs_new_graph, cases)):
            return explorer.has_served
    if numbers:
        raise PinnedError
    return explorer.has_served
