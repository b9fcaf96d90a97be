"""Which rules take complex tensors, and those that they need of their own."""

import math
from collections.abc import Callable
from typing import Any

import torch

from wick._ops import ir
from wick._ops.complex_primitives import on_each_part
from wick._ops.registry import lowers, lowers_complex, share_with_complex
from wick._ops.rules.elementwise.arithmetic import SPECIAL_POWERS, Term, masked_fill
from wick._ops.rules.elementwise.transcendental import cosh, sinh
from wick._ops.rules.products.matmul import mv
from wick._ops.rules.random import sampling
from wick._ops.rules.reducing import reductions
from wick._ops.rules.structural.indexing import index_fill
from wick._ops.rules.structural.view_maps import VIEWS
from wick._ops.values import Number, Value, joined, need, node, row_major

_SHARED = """
    _unsafe_view unsafe_split.Tensor unsafe_split_with_sizes _reshape_alias _reshape_copy narrow_copy
    unfold_backward cat stack constant_pad_nd flip roll repeat tril triu zeros new_zeros zeros_like ones
    new_ones ones_like _efficientzerotensor full new_full full_like fill.Scalar fill.Tensor scalar_tensor
    zero empty.memory_format empty_permuted empty_strided new_empty new_empty_strided empty_like eye eye.m
    clone _to_copy lift_fresh lift_fresh_copy prims::convert_element_type copy copy_ index.Tensor
    _unsafe_index.Tensor index_put _unsafe_index_put _index_put_impl index_select index_copy index_add
    index_fill.int_Scalar gather scatter.src scatter.value scatter_add take put
    embedding masked_scatter masked_scatter_backward masked_fill.Scalar where.self
    nonzero_static count_nonzero count_nonzero.dim_IntList add.Tensor add.Scalar sub.Tensor sub.Scalar
    rsub.Tensor rsub.Scalar mul.Tensor mul.Scalar addcmul addcdiv prims::fma neg reciprocal exp log sqrt
    rsqrt eq.Tensor eq.Scalar ne.Tensor ne.Scalar sum sum.dim_IntList mean mean.dim cumsum mm bmm addmm
    baddbmm addbmm mv addmv dot
"""

share_with_complex(
    *VIEWS,
    *(name.replace(".", "_copy.") if "." in name else f"{name}_copy" for name in VIEWS),
    *(f"{view}_{form}" for view in ("diagonal", "select", "slice") for form in ("scatter", "backward")),
    *(
        f"{edge}_pad{rank}d{form}"
        for edge in ("reflection", "replication")
        for rank in "123"
        for form in ("", "_backward")
    ),
    *_SHARED.split(),
)


@lowers("complex")
@lowers_complex("complex")
def from_parts(real: Value, imaginary: Value) -> Value:
    shape = ir.broadcast_shape(real.shape, imaginary.shape)
    return joined(ir.expand(real, shape), ir.expand(imaginary, shape))


@lowers("polar")
@lowers_complex("polar")
def polar(size: Value, angle: Value) -> Value:
    return joined(size * ir.cos(angle), size * ir.sin(angle))


@lowers("view_as_real", probe=None)
@lowers_complex("view_as_real")
def view_as_real(z: Value) -> Value:
    need(z.dtype.is_complex, "a complex tensor")
    pairs = ir.permute(z.stacked(), (*range(1, z.rank + 1), 0))
    return _with_strides(pairs, *(2 * stride for stride in z.meta.strides), 1)


@lowers("view_as_complex", probe=None)
def view_as_complex(pairs: Value) -> Value:
    need(pairs.dtype in (torch.float32, torch.float64) and pairs.shape[-1:] == (2,), "pairs of reals")
    shape, strides = pairs.shape[:-1], row_major(pairs.shape)[:-1]
    z = joined(*(ir.view(pairs, shape, strides, part) for part in (0, 1)))
    return _with_strides(z, *(stride // 2 for stride in pairs.meta.strides[:-1]))


def _with_strides(x: Value, *strides: int) -> Value:
    view = Value(x.id, x.dtype, x.shape)
    view.strides = strides
    return view


@lowers_complex("conj_physical", "_conj_physical")
def conjugate(z: Value) -> Value:
    real, imaginary = z.parts()
    return joined(real, -imaginary)


# PyTorch keeps the signs of these two views in bits of the tensor. A value has them applied.


@lowers("_conj", probe=None)
@lowers_complex("_conj")
def conjugate_view(z: Term) -> Value:
    z = z if isinstance(z, Value) else z.to(torch.complex128)
    need(z.dtype.is_complex, "a complex tensor")
    return _with_strides(conjugate(z), *z.meta.strides)


@lowers("_neg_view", probe=None)
@lowers_complex("_neg_view")
def negative_view(x: Value) -> Value:
    return _with_strides((-x.widened()).to(x.dtype), *x.meta.strides)


def _filling(name: str, rule: Callable[..., Value]) -> None:
    @lowers_complex(name)
    def fill(x: Value, *rest: Any) -> Value:
        need(x.dtype.is_complex, "a complex tensor to fill")  # Eager checks the value's imaginary part.
        return rule(x, *rest)


_filling("masked_fill.Tensor", masked_fill)
_filling("index_fill.int_Tensor", index_fill)


@lowers_complex("div.Tensor", "div.Scalar")
def div(x: Term, y: Term, *, result: torch.dtype) -> Value:
    return x.to(result) / y.to(result)


def _power(base: Value, exponent: Value) -> Value:
    """The exponential magnifies the logarithm's error, so that is taken in float64."""
    base, exponent = base.to(torch.complex128), exponent.to(torch.complex128)
    return ir.select(exponent.eq(0), 1, ir.exp(exponent * ir.log(base)))


@lowers_complex("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(base: Term, exponent: Term, *, result: torch.dtype) -> Value:
    if isinstance(exponent, Number) and exponent.fixed() in SPECIAL_POWERS:
        return SPECIAL_POWERS[exponent.fixed()](base.to(result))
    return _power(base.to(result), exponent.to(result))


def _of_parts(name: str, formula: Callable[[Value, Value], Value]) -> None:
    @lowers_complex(name)
    def rule(z: Value) -> Value:
        return formula(*z.parts())


_of_parts("abs", ir.hypot)
_of_parts("angle", lambda a, b: node("atan2", b, a))
_of_parts("isnan", lambda a, b: ir.is_nan(a) | ir.is_nan(b))
_of_parts("isinf", lambda a, b: abs(a).eq(math.inf) | abs(b).eq(math.inf))
_of_parts("sin", lambda a, b: joined(ir.sin(a) * cosh(b), ir.cos(a) * sinh(b)))
_of_parts("cos", lambda a, b: joined(ir.cos(a) * cosh(b), -ir.sin(a) * sinh(b)))


@lowers_complex("sgn")
def direction(z: Value) -> Value:
    return on_each_part(lambda part, size: ir.select(size.eq(0), 0, part / size), z, abs(z))


@lowers_complex("vdot")
def vdot(a: Value, b: Value) -> Value:
    return mv(conjugate(a), b)


@lowers_complex("linalg_vector_norm", "norm.ScalarOpt_dim")
def norm(z: Value, order: Number | None, dims: Any, keepdim: bool, *, result: torch.dtype) -> Value:
    return reductions.norm(abs(z.to(result.to_complex())), order, dims, keepdim, result=result)


@lowers_complex(*sampling.both("rand"))
def rand(source: Value | list[int], *, result: torch.dtype) -> Value:
    need(result.is_complex, "a complex result")
    return joined(*(sampling.rand(source, result=result.to_real()) for _ in range(2)))


@lowers_complex(*sampling.both("randn"))
def randn(source: Value | list[int], *, result: torch.dtype) -> Value:
    need(result.is_complex, "a complex result")
    return joined(*(sampling.randn(source, result=result.to_real()) * math.sqrt(0.5) for _ in range(2)))


@lowers_complex("uniform")
def uniform(z: Value, low: Number, high: Number) -> Value:
    return joined(*(sampling.uniform(Value(None, z.dtype.to_real(), z.shape), low, high) for _ in range(2)))


@lowers_complex("normal_", "normal_functional")
def normal(z: Value, mean: Number, std: Number) -> Value:
    """As in eager, each part has the mean, and half of the variance."""
    noise, dtype = randn(z, result=z.dtype), z.dtype.to_real()
    return on_each_part(lambda part: ir.fma(part, std.within(0, math.inf).to(dtype), mean.to(dtype)), noise)
