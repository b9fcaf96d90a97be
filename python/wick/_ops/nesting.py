"""Lowering an op inside another's rule, by copying its remembered fragment."""

from collections.abc import Mapping, Sequence
from typing import Any

from wick._ops import ir
from wick._ops.lowered import OFFSET, SEED, Argument, Fresh, Input
from wick._ops.lowering import lower
from wick._ops.probes import leaves, map_tree
from wick._ops.values import Fragment, Number, Unsupported, Value
from wick._torch_private import OpOverload


def call(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The op's results. What it writes to the outer call's arguments, that call writes."""
    operands = list(leaves([*args, *kwargs.values()]))
    results, writes = inline(op, args, kwargs)
    for leaf, new in writes:
        ir.write(operands[leaf], new)
    return map_tree(lambda result: operands[result.leaf] if isinstance(result, Argument) else result, results)


def inline(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[tuple[int, Value]]]:
    """The op's results, with a `Value` for each fresh one, and the new value of each leaf it writes."""
    fragment = Fragment.current()
    operands = list(leaves([*args, *kwargs.values()]))
    described = {name: map_tree(_describe, item) for name, item in kwargs.items()}
    lowered = lower(op, map_tree(_describe, args), described, variable_scalars=fragment.variable_scalars)
    if lowered is None:
        raise Unsupported(f"needs {op.name()}")
    for leaf, operand in enumerate(operands):
        if isinstance(operand, Number) and leaf not in lowered.variable_leaves:
            operand.fixed()
    inputs = [_supply(source, operands).id for source in lowered.inputs]
    outputs = fragment.graph.inline(lowered.fragment, inputs)
    fragment.random_count += lowered.random_count

    def value_of(result: Any) -> Any:
        if not isinstance(result, Fresh):
            return result
        value = fragment.value(outputs[result.output])
        value.strides = result.meta.strides
        return value

    writes = [(leaf, fragment.value(outputs[output])) for leaf, output in lowered.writes]
    return map_tree(value_of, lowered.result), writes


def _describe(item: Any) -> Any:
    if isinstance(item, Value):
        return item.meta
    return item.example if isinstance(item, Number) else item


def _supply(source: Input, operands: Sequence[Any]) -> Value:
    fragment = Fragment.current()
    if source.leaf in (SEED, OFFSET):
        state = fragment.value(fragment.input(source))
        return state + fragment.random_count if source.leaf == OFFSET else state
    operand = operands[source.leaf]
    if isinstance(operand, Value):
        return operand
    number = operand if isinstance(operand, Number) else Number(operand)
    return (number.within(*source.limits) if source.limits else number).to(source.dtype)
