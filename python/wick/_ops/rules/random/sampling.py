"""Random ops. Each element takes its own words from Philox, so no result depends on layout or threads."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from wick._ops import ir
from wick._ops.dtypes import compute_dtype
from wick._ops.lowered import OFFSET, SEED, Input
from wick._ops.probes import Arguments, Probe, miniature
from wick._ops.registry import aten, base_name, lowers
from wick._ops.values import Fragment, Number, Shape, Value, constant, need, node
from wick._torch_private import OpOverload

_LEAST, _MOST = math.ulp(0), sys.float_info.max
_SIGNIFICANT_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


def _words(shape: Shape) -> Value:
    """32 new bits for each element."""
    fragment = Fragment.current()
    seed, offset = (fragment.value(fragment.input(Input(leaf, torch.int64))) for leaf in (SEED, OFFSET))
    counter = ir.iota(*shape) + (offset + fragment.random_count)
    fragment.random_count += -(-math.prod(shape) // 4) * 4
    return node("philox", seed, counter)


def long_words(shape: Shape) -> Value:
    return (_words(shape).to(torch.int64) << 32) | (_words(shape).to(torch.int64) & (2**32 - 1))


def _unit(shape: Shape, dtype: torch.dtype) -> Value:
    """Uniform in [0, 1), and exact in `dtype`, so that rounding never gives 1."""
    need(dtype.is_floating_point, "a floating-point dtype")
    bits = _SIGNIFICANT_BITS[dtype]
    integers = (long_words(shape) if bits > 31 else _words(shape)) & ((1 << bits) - 1)
    return integers.to(compute_dtype(dtype)) * math.ldexp(1, -bits)


def open_unit(shape: Shape, dtype: torch.dtype) -> Value:
    """Uniform in (0, 1), with all the bits of the dtype to compute in."""
    dtype = compute_dtype(dtype)
    return ir.maximum(_unit(shape, dtype), 2.0 ** -(_SIGNIFICANT_BITS[dtype] + 1))


def gaussian(shape: Shape, dtype: torch.dtype) -> Value:
    """By the Box-Muller transform."""
    radius = ir.sqrt(-2 * ir.log(open_unit(shape, dtype)))
    return radius * ir.cos(_unit(shape, compute_dtype(dtype)) * (2 * math.pi))


def _integers(shape: Shape, low: int, high: int) -> Value:
    span = high - low
    need(span <= 2**48 or span & (span - 1) == 0, "a range for which 63 bits leave no bias")
    need(span <= 2**63, "a range that fits int64")
    bits = long_words(shape)
    return (bits & (span - 1) if span & (span - 1) == 0 else ir.fmod(bits & (2**63 - 1), span)) + low


def with_generator(overload: str) -> Probe:
    """Probes the overload that takes a generator instead, so that the global one is not touched."""
    probe = miniature("size")

    def redirected(op: OpOverload, arguments: Arguments) -> Any:
        if "generator" in arguments:
            return probe(op, arguments)
        need(hasattr(getattr(torch.ops.aten, base_name(op)), overload), "an overload with a generator")
        return probe(aten(f"{base_name(op)}.{overload}"), {**arguments, "generator": None})

    return redirected


def _shape(source: Value | list[int]) -> Shape:
    return source.shape if isinstance(source, Value) else tuple(source)


def both(name: str) -> tuple[str, ...]:
    return name, f"{name}.generator", f"{name}_like", f"{name}_like.generator"


@lowers(*both("rand"), probe=with_generator("generator"))
def rand(source: Value | list[int], *, result: torch.dtype) -> Value:
    return _unit(_shape(source), result)


@lowers(*both("randn"), probe=with_generator("generator"))
def randn(source: Value | list[int], *, result: torch.dtype) -> Value:
    return gaussian(_shape(source), result)


@lowers("randint", "randint.generator", probe=with_generator("generator"))
def randint(high: int, size: list[int]) -> Value:
    return _integers(tuple(size), 0, high)


@lowers("randint.low", "randint.low_generator", probe=with_generator("low_generator"))
def randint_between(low: int, high: int, size: list[int]) -> Value:
    return _integers(tuple(size), low, high)


@lowers("random.to")
def random_below(x: Value, high: int) -> Value:
    return random_between(x, 0, high)


@lowers("random", "random.from")
def random_between(x: Value, low: int | None = None, high: int | None = None) -> Value:
    if x.is_float:
        limit = 2 ** _SIGNIFICANT_BITS[x.dtype] + 1
    else:
        limit = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    low, high = low or 0, limit if high is None else high
    need(-limit <= low and high <= limit, "bounds that are exact in the dtype")
    return _integers(x.shape, low, high)


@lowers("uniform")
def uniform(x: Value, low: Number, high: Number) -> Value:
    # Limits cannot say that low <= high, but they can keep each bound on its side of the present middle.
    middle, most = (low.example + high.example) / 2, torch.finfo(x.dtype).max / 2
    start, end = (
        bound.to(x.dtype).widened() for bound in (low.within(-most, middle), high.within(middle, most))
    )
    drawn = ir.fma(_unit(x.shape, x.dtype), end - start, start).to(x.dtype).widened()
    return ir.select(drawn < end, drawn, start)


def _normal(shape: Shape, mean: Value | Number, std: Value | Number, dtype: torch.dtype) -> Value:
    noise = gaussian(shape, dtype)
    if isinstance(std, Number):
        std = std.within(0, math.inf).to(noise.dtype)
    else:
        std = std.to(noise.dtype)
        std = ir.require(std, std >= 0, RuntimeError, "expects all elements of std >= 0.0, but one is {}")
    return ir.fma(noise, std, mean.to(noise.dtype))


@lowers("normal_", "normal_functional")
def normal_like(x: Value, mean: Number, std: Number) -> Value:
    return _normal(x.shape, mean, std, x.dtype)


@lowers("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(mean: Value | Number, std: Value | Number, *, result: torch.dtype) -> Value:
    shape = ir.broadcast_shape(*(each.shape for each in (mean, std) if isinstance(each, Value)))
    return _normal(shape, mean, std, result)


@lowers("normal.float_float", probe=miniature("size"))
def normal_sized(mean: Number, std: Number, size: list[int], *, result: torch.dtype) -> Value:
    return _normal(tuple(size), mean, std, result)


@lowers("log_normal")
def log_normal(x: Value, mean: Number, std: Number) -> Value:
    return ir.exp(_normal(x.shape, mean, std.within(_LEAST, _MOST), x.dtype))


def _by_inversion(name: str, quantile: Callable[..., Value]) -> None:
    """Registers a distribution whose last parameter is positive."""

    @lowers(name)
    def rule(x: Value, *parameters: Number | None) -> Value:
        numbers = [each for each in parameters if each is not None]
        numbers[-1].within(_LEAST, math.nextafter(1, 0) if name == "geometric" else _MOST)
        unit = open_unit(x.shape, x.dtype if x.is_float else torch.float64)
        return quantile(unit, *(unit.peer(number) for number in numbers))


def _tan(x: Value) -> Value:
    return ir.sin(x) / ir.cos(x)


_by_inversion("exponential", lambda unit, rate: -ir.log(unit) / rate)
_by_inversion("geometric", lambda unit, p: ir.ceil(ir.log(unit) / ir.log1p(-p)))
_by_inversion("cauchy", lambda unit, median, sigma: median + sigma * _tan((unit - 0.5) * math.pi))


@lowers("bernoulli", "bernoulli.p", "bernoulli.Tensor", "bernoulli_.float")
def bernoulli(x: Value, p: Value | Number | None) -> Value:
    if isinstance(p, Number):
        return _unit(x.shape, torch.float32) < p.within(0, 1)
    p = (x if p is None else p).widened()
    p = ir.require(p, (p >= 0) & (p <= 1), RuntimeError, "expects probabilities in [0, 1], but one is {}")
    return _unit(x.shape, p.dtype) < p


def _dropout_probe(op: OpOverload, arguments: Arguments) -> Any:
    """Eager's results are laid out as its input is; the op itself would draw from the global generator."""
    meta = miniature()(aten("empty_like"), {"self": arguments["input"]})
    return meta, meta._replace(dtype=torch.bool)


@lowers("native_dropout", probe=_dropout_probe)
def dropout(x: Value, p: Number, train: bool | None) -> tuple[Value, Value]:
    need(x.is_float and x.count and 0 <= p.example <= 1, "floats and a probability")
    if train is False:
        return x, constant(True, torch.bool, x.shape)
    x, kept = x.widened(), 1 - p.within(0, 1).to(torch.float64)
    mask = _unit(x.shape, torch.float32) < kept.to(torch.float32)
    return x * mask.to(x.dtype) * ir.select(kept.eq(0), 0, 1 / kept).to(x.dtype), mask


@lowers("native_dropout_backward")
def dropout_backward(grad: Value, mask: Value, scale: Number, *, result: torch.dtype) -> Value:
    return ir.promote(grad, result) * ir.promote(mask, result) * scale


def _leaky(x: Value, low: Number, high: Number) -> Value:
    return x.peer((low.fixed() + high.fixed()) / 2)


@lowers("rrelu_with_noise_functional")
def rrelu_functional(
    x: Value, noise: Value, low: Number, high: Number, training: bool
) -> tuple[Value, Value]:
    need(noise.shape == x.shape, "noise for each element")
    x = x.widened()
    if not training:
        return ir.select(x > 0, x, x * _leaky(x, low, high)), noise
    slopes = ir.select(x <= 0, uniform(noise, low, high).to(x.dtype), 1)
    return x * slopes, slopes


@lowers("rrelu_with_noise", "rrelu_with_noise_")
def rrelu(x: Value, noise: Value, low: Number, high: Number, training: bool) -> Value:
    result, slopes = rrelu_functional(x, noise, low, high, training)
    if training:
        ir.write(noise, slopes)
    return result


@lowers("rrelu_with_noise_backward")
def rrelu_backward(
    grad: Value, x: Value, noise: Value, low: Number, high: Number, training: bool, *, result: torch.dtype
) -> Value:
    grad = ir.promote(grad, result)
    if training:
        return grad * noise.to(grad.dtype)
    return ir.select(x.widened() > 0, grad, grad * _leaky(grad, low, high))
