"""New tensors, fills and copies."""

import math
from collections.abc import Sequence

import torch

from wick._ops import ir
from wick._ops.dtypes import accumulator_dtype
from wick._ops.lowered import TensorMeta
from wick._ops.probes import Arguments, full_size, miniature, unfilled
from wick._ops.registry import lowers
from wick._ops.values import Number, Value, constant, need
from wick._torch_private import OpOverload

SIZED = miniature("size")


def _uniform(name: str, number: int, more_sized: Sequence[str] = (), more_like: Sequence[str] = ()) -> None:
    @lowers(name, *more_sized, probe=SIZED)
    def sized(size: list[int], *, result: torch.dtype) -> Value:
        return constant(number, result, size)

    @lowers(f"new_{name}", probe=SIZED)
    def new(x: Value, size: list[int], *, result: torch.dtype) -> Value:
        return constant(number, result, size)

    @lowers(f"{name}_like", *more_like)
    def like(x: Value, *, result: torch.dtype) -> Value:
        return constant(number, result, x.shape)


_uniform("zeros", 0, more_sized=["_efficientzerotensor"], more_like=["zero"])
_uniform("ones", 1)


def _with_given_strides(op: OpOverload, arguments: Arguments) -> TensorMeta:
    return TensorMeta(unfilled(op, arguments).dtype, tuple(arguments["size"]), tuple(arguments["stride"]))


@lowers("empty.memory_format", "empty_permuted", probe=unfilled)
@lowers("empty_strided", probe=_with_given_strides)
def empty(size: list[int], *, result: torch.dtype) -> Value:
    return ir.undefined(result, size)


@lowers("new_empty", probe=unfilled)
@lowers("new_empty_strided", probe=_with_given_strides)
def new_empty(x: Value, size: list[int], *, result: torch.dtype) -> Value:
    return ir.undefined(result, size)


@lowers("empty_like", probe=unfilled)
def empty_like(x: Value, *, result: torch.dtype) -> Value:
    return ir.undefined(result, x.shape)


@lowers("full", probe=SIZED)
def full(size: list[int], value: Number, *, result: torch.dtype) -> Value:
    return ir.expand(value.wrapped(result), size)


@lowers("new_full", probe=SIZED)
def new_full(x: Value, size: list[int], value: Number, *, result: torch.dtype) -> Value:
    return full(size, value, result=result)


@lowers("full_like", "fill.Scalar", "fill.Tensor")
def full_like(x: Value, value: Value | Number, *, result: torch.dtype) -> Value:
    return ir.expand(value.wrapped(result) if isinstance(value, Number) else value.to(result), x.shape)


@lowers("scalar_tensor")
def scalar_tensor(value: Number, *, result: torch.dtype) -> Value:
    return value.wrapped(result)


@lowers("clone", "_to_copy", "lift_fresh_copy", "lift_fresh", "prims::convert_element_type")
@lowers("_conj_physical", "conj_physical")
def clone(x: Value | Number, *, result: torch.dtype) -> Value:
    return x.to(result)


@lowers("copy", "copy_")
def copy(target: Value, source: Value | Number) -> Value:
    return ir.expand(source.to(target.dtype), target.shape)


@lowers("arange.start", "arange.start_step", probe=full_size)
def arange(start: Number, end: Number, third: object = None, *, result: torch.dtype) -> Value:
    step = third if isinstance(third, Number) else Number(1)  # one overload has its dtype there
    # All three decide the length, yet they stay inputs: a range that only moves needs no new program.
    first, last, stride = numbers = [number.size() for number in (start, end, step)]
    dtype = accumulator_dtype(result)
    need(dtype.is_floating_point or all(number == math.floor(number) for number in numbers), "whole numbers")
    is_whole = not any(isinstance(number.example, float) for number in (start, end, step))
    length = -((first - last) // stride) if is_whole else math.ceil((last - first) / stride)
    return ir.iota(length).to(dtype) * step.to(dtype) + start.to(dtype)


@lowers("arange", probe=full_size)
def arange_to(end: Number, *, result: torch.dtype) -> Value:
    return arange(Number(0), end, result=result)


def _spaced(name: str) -> list[str]:
    return [name, *(f"{name}.{ends}" for ends in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"))]


def _end(end: Value | Number, dtype: torch.dtype) -> Value:
    if isinstance(end, Number):
        return end.checked(dtype)
    need(torch.promote_types(end.dtype, dtype) == dtype, "an end that cannot overflow")
    return end.to(dtype)


def _from_both_ends(first: Value, last: Value, step: Value, count: int) -> Value:
    position = ir.iota(count)
    rising = ir.fma(position.to(step.dtype), step, first.to(step.dtype))
    falling = ir.fma((position - (count - 1)).to(step.dtype), step, last.to(step.dtype))
    return ir.select(position < count // 2, rising, falling)


def evenly_spaced(first: Value, last: Value, count: int) -> Value:
    if count == 1:
        return ir.reshape(first, (1,))
    return _from_both_ends(first, last, (last - first) / (count - 1), count)


@lowers(*_spaced("linspace"), probe=full_size)
def linspace(start: Value | Number, end: Value | Number, steps: int, *, result: torch.dtype) -> Value:
    # In the others, eager rounds or truncates in ways that depend on its vector width and its compiler.
    need(result in (torch.float32, torch.float64), "a full-precision dtype")
    return evenly_spaced(_end(start, result), _end(end, result), steps)


@lowers(*_spaced("logspace"), probe=full_size)
def logspace(
    start: Value | Number, end: Value | Number, steps: int, base: Number, *, result: torch.dtype
) -> Value:
    need(result in (torch.float32, torch.float64), "a full-precision dtype")
    if steps == 1:
        return ir.reshape(ir.power(base.to(torch.float64), start.to(torch.float64)), (1,))
    first, last = _end(start, result), _end(end, result)
    step = (last - first).to(torch.float64) / (steps - 1)
    return ir.power(base.to(torch.float64), _from_both_ends(first, last, step, steps))


@lowers("eye.m", probe=full_size)
def eye(rows: int, columns: int) -> Value:
    dtype = torch.int32 if max(rows, columns) < 2**31 else torch.int64
    return ir.iota(rows, 1).to(dtype).eq(ir.iota(columns).to(dtype))


@lowers("eye", probe=full_size)
def square_eye(size: int) -> Value:
    return eye(size, size)
