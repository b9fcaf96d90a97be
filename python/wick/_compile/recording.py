"""Finds the aten ops of one call in Dynamo's graph, by running it on fake tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from wick import _ops
from wick import _torch_private as private
from wick._compile import nodes, random_inputs
from wick._ops import composites, quantized_weights
from wick._ops.probes import map_tree
from wick._ops.registry import functional_form, is_in_place

aten = torch.ops.aten


class DeclinedError(Exception):
    """The graph needs AOTAutograd."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise DeclinedError(what)


@dataclass(frozen=True)
class Ref:
    """Numbers the call's tensors: its operands, and then each op's results in turn."""

    index: int


class Op(NamedTuple):
    target: Any
    # With a Ref for each tensor, except that a constant stands for itself.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any
    overwrites: bool  # the call had its in-place form, so its result is its first argument


class Recording(NamedTuple):
    ops: list[Op]
    result: Any


def is_ordinary(example: torch.Tensor) -> bool:
    return private.is_fake(example) and example.device.type == "cpu" and nodes.is_plain(example)


def record(call: Callable[[], Any], operands: list[torch.Tensor]) -> Recording:
    """`call` takes no tensors but the operands, which are distinct objects. Needs `private.faking`."""
    recorder = _Recorder(operands)
    with private.watched(recorder.dispatch):
        result = call()
    return Recording(recorder.ops, map_tree(recorder.refer, result))


class _Recorder:
    def __init__(self, operands: list[torch.Tensor]) -> None:
        self.ops: list[Op] = []
        # Holding on to each tensor keeps its identity unique.
        self._refs = {id(tensor): (Ref(index), tensor) for index, tensor in enumerate(operands)}

    def refer(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        require(id(leaf) in self._refs, "no tensor from elsewhere")
        return self._refs[id(leaf)][0]

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "prim":  # a question about a fake tensor's device
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            require(not private.is_fake(args[0]), "a real constant")
            example = random_inputs.empty(nodes.meta_of(args[0]))
            return self._add(Op(aten.lift_fresh_copy.default, args, {}, example, False))
        require(_is_simple(op, args), f"an op simpler than {op}")
        referred: tuple[Any, Any] = map_tree(self.refer, (args, kwargs))
        if not private.schema_of(op).is_mutable:
            return self._add(Op(op, *referred, op(*args, **kwargs), False))
        functional = functional_form(op) if is_in_place(op) else None
        require(functional and isinstance(args[0], torch.Tensor), f"a functional form of {op}")
        assert functional is not None
        example = functional(*args, **kwargs)
        require(
            nodes.layout_of(example) == nodes.layout_of(args[0]), "a write that keeps its target's layout"
        )
        self.ops.append(Op(functional, *referred, example, True))
        return args[0]

    def _add(self, op: Op) -> Any:
        results = op.example if isinstance(op.example, list | tuple) else [op.example]
        for result in results:
            require(isinstance(result, torch.Tensor) and is_ordinary(result), "ordinary tensors as results")
            require(id(result) not in self._refs, "new results")
            self._refs[id(result)] = Ref(len(self._refs)), result
        self.ops.append(op)
        return op.example


def _is_simple(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether its schema tells all that it does, and AOTAutograd would leave it as it is."""
    is_own = op.name() in composites.OPS or op.name() in quantized_weights.OPS
    if (op.namespace != "aten" and not is_own) or op in random_inputs.DECOMPOSITIONS:
        return False
    if torch.Tag.data_dependent_output in op.tags or torch.Tag.inplace_view in op.tags:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags and private.schema_of(op).is_mutable:
        return False
    if op is aten.native_batch_norm.default and args[5]:  # training, which writes to the running statistics
        return False
    return _ops.has_rule(op) or not private.is_composite(op)
