"""New tensors, fills and copies."""

import torch

from wick._ops import ir
from wick._ops.dtypes import accumulator_dtype
from wick._ops.lowered import TensorMeta
from wick._ops.probes import full_size, miniature, unfilled
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, constant, need

SIZED = miniature("size")


def _uniform(name: str, number: int) -> None:
    @lowers(name, probe=SIZED)
    def sized(size: list[int], *, result: torch.dtype) -> Value:
        return constant(number, result, size)

    @lowers(f"new_{name}", probe=SIZED)
    def new(x: Value, size: list[int], *, result: torch.dtype) -> Value:
        return constant(number, result, size)

    @lowers(f"{name}_like")
    def like(x: Value, *, result: torch.dtype) -> Value:
        return constant(number, result, x.shape)


_uniform("zeros", 0)
_uniform("ones", 1)


@lowers("empty.memory_format", "empty_strided", "empty_permuted", "empty_like", probe=unfilled)
@lowers("new_empty", "new_empty_strided", probe=unfilled)
def empty(*, eager: TensorMeta) -> Value:
    return ir.undefined(eager.dtype, eager.shape)


@lowers("full", probe=SIZED)
def full(size: list[int], value: Number, *, result: torch.dtype) -> Value:
    return ir.expand(value.checked(result), size)


@lowers("new_full", probe=SIZED)
def new_full(x: Value, size: list[int], value: Number, *, result: torch.dtype) -> Value:
    return full(size, value, result=result)


@lowers("full_like", "fill.Scalar", "fill.Tensor")
def full_like(x: Value, value: Value | Number, *, result: torch.dtype) -> Value:
    return ir.expand(value.checked(result) if isinstance(value, Number) else value.to(result), x.shape)


@lowers("scalar_tensor")
def scalar_tensor(value: Number, *, result: torch.dtype) -> Value:
    return value.checked(result)


@lowers("zero")
def zero(x: Value) -> Value:
    return ir.zeros(x.dtype, x.shape)


@lowers("clone", "_to_copy", "lift_fresh_copy", "lift_fresh", "prims::convert_element_type")
def clone(x: Value) -> Value:
    return x


@lowers("copy", "copy_")
def copy(target: Value, source: Value | Number) -> Value:
    return ir.expand(source.to(target.dtype), target.shape)


@lowers("arange.start", "arange.start_step", probe=full_size)
def arange(start: Number, end: Number, third: object = None, *, eager: TensorMeta) -> Value:
    step = third if isinstance(third, Number) else Number(1)  # one overload has its dtype there
    # All three decide the length, yet they stay inputs: a range that only moves needs no new program.
    numbers = [number.fixed() for number in (start, end, step)]
    dtype = accumulator_dtype(eager.dtype)
    need(dtype.is_floating_point or all(number == int(number) for number in numbers), "whole numbers")
    return ir.iota(*eager.shape).to(dtype) * step.to(dtype) + start.to(dtype)


@lowers("arange", probe=full_size)
def arange_to(end: Number, *, eager: TensorMeta) -> Value:
    return arange(Number(0), end, eager=eager)


@lowers("linspace", probe=full_size)
def linspace(start: Number, end: Number, steps: int, *, result: torch.dtype) -> Value:
    need(result in (torch.float32, torch.float64), "a full-precision dtype")
    first, last, position = start.checked(result), end.checked(result), ir.iota(steps)
    if steps == 1:
        return ir.reshape(first, (1,))
    step = (last - first) / (steps - 1)
    rising = ir.fma(position.to(result), step, first)
    falling = ir.fma((position - (steps - 1)).to(result), step, last)
    return ir.select(position < steps // 2, rising, falling)


@lowers("eye", "eye.m", probe=full_size)
def eye(*, eager: TensorMeta) -> Value:
    rows, columns = eager.shape
    return ir.iota(rows, 1).eq(ir.iota(columns))
