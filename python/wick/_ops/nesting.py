"""Lowering an op inside another's rule, by copying its remembered fragment where it has one."""

from collections.abc import Mapping, Sequence
from typing import Any

from wick._ops import ir
from wick._ops.lowered import OFFSET, SEED, Argument, Fresh, Input, TensorMeta
from wick._ops.lowering import splice
from wick._ops.probes import leaves, map_tree
from wick._ops.values import Fragment, Number, Unsupported, Value, need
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
    args, kwargs = map_tree(_describe, (args, kwargs))

    def supply(source: Input) -> int:
        with fragment.as_current():
            return _supply(source, operands).id

    spliced = splice(fragment.graph, supply, op, args, kwargs, variable_scalars=fragment.variable_scalars)
    if spliced is None:
        raise Unsupported(f"needs {op.name()}")
    lowered, outputs = spliced
    for leaf, operand in enumerate(operands):
        if isinstance(operand, Number) and leaf not in lowered.variable_leaves:
            operand.size()
    for source in lowered.inputs:
        if source.limits and isinstance(operands[source.leaf], Number):
            operands[source.leaf].within(*source.limits)
    fragment.random_count += lowered.random_count

    def value_like(output: int, like: TensorMeta | Value) -> Value:
        value = fragment.value(outputs[output])
        return Value.of_stacked(value) if like.dtype.is_complex else value

    def value_of(result: Any) -> Any:
        if not isinstance(result, Fresh):
            return result
        value = value_like(result.output, result.meta)
        value.strides = result.meta.strides
        return value

    writes = [(leaf, value_like(output, operands[leaf])) for leaf, output in lowered.writes]
    return map_tree(value_of, lowered.result), writes


def _describe(item: Any) -> Any:
    if isinstance(item, Value):
        return item.meta
    if not isinstance(item, Number):
        return item
    need(not isinstance(item.example, complex), "real numbers")
    return item.example if item.symbol is None else item.symbol


def _supply(source: Input, operands: Sequence[Any]) -> Value:
    fragment = Fragment.current()
    if source.leaf in (SEED, OFFSET):
        state = fragment.value(fragment.input(source))
        return state + fragment.random_count if source.leaf == OFFSET else state
    operand = operands[source.leaf]
    if isinstance(operand, Value):
        return operand
    return (operand if isinstance(operand, Number) else Number(operand)).to(source.dtype)
