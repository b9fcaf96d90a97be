"""The `_foreach_*` ops: the op for one tensor, once for each position in the lists."""

from typing import Any

import torch

from wick._ops import ir
from wick._ops.nesting import call
from wick._ops.registry import aten, lowers, parameters
from wick._ops.values import Number, Value, need

_UNARY = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg "
    "reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"
)


def _each(names: list[str], single: str, in_place: bool = True) -> None:
    """Registers overloads that apply the op `single`, and their in-place forms."""

    def register(names: list[str], single: str, returns: bool) -> None:
        @lowers(*(f"_foreach_{name}" for name in names), probe=None)
        def rule(*arguments: Any) -> list[Value] | None:
            lists = [argument for argument in arguments if isinstance(argument, list)]
            need(lists[0] and all(len(each) == len(lists[0]) for each in lists), "lists of one length")
            need(all(each.rank == 0 for each in arguments if isinstance(each, Value)), "a scalar tensor")
            op, results = aten(single), []
            for position in range(len(lists[0])):
                operands = [each[position] if isinstance(each, list) else each for each in arguments]
                results.append(
                    call(op, **{p.name: x for p, x in zip(parameters(op), operands, strict=False)})
                )
            return results if returns else None

    def mutating(name: str) -> str:
        packet, dot, overload = name.partition(".")
        return f"{packet}_{dot}{overload}"

    register(names, single, returns=True)
    if in_place:
        register([mutating(name) for name in names], mutating(single), returns=False)


def _scalars(name: str) -> list[str]:
    return [f"{name}.Scalar", f"{name}.ScalarList"]


for _name in (*_UNARY.split(), "zero", "copy"):
    _each([_name], _name)
for _name in ("add", "sub", "mul", "div"):
    _each(_scalars(_name), f"{_name}.Scalar")
    _each([f"{_name}.List", *([] if _name == "sub" else [f"{_name}.Tensor"])], f"{_name}.Tensor")
for _name, _clamp in (("maximum", "clamp_min"), ("minimum", "clamp_max")):
    _each([*_scalars(_name), *_scalars(_clamp)], _clamp)
    _each([f"{_name}.List", f"{_clamp}.List"], f"{_clamp}.Tensor")
_each(_scalars("addcmul"), "addcmul")
_each(_scalars("addcdiv"), "addcdiv")
_each(_scalars("lerp"), "lerp.Scalar")
_each(["lerp.List"], "lerp.Tensor")
_each(["pow.ScalarAndTensor"], "pow.Scalar", in_place=False)
_each(["max"], "max", in_place=False)
_each(["clone"], "clone", in_place=False)


def _power(name: str, single: str) -> None:
    """pow's functional and in-place overloads have different names."""

    @lowers(f"_foreach_pow.{name}", probe=None)
    def functional(bases: list[Value], exponents: Any) -> list[Value]:
        exponents = exponents if isinstance(exponents, list) else [exponents] * len(bases)
        need(bases and len(bases) == len(exponents), "lists of one length")
        return [call(aten(single), base, exponent) for base, exponent in zip(bases, exponents, strict=True)]

    @lowers(f"_foreach_pow_.{name}", probe=None)
    def in_place(bases: list[Value], exponents: Any) -> None:
        for base, power in zip(bases, functional(bases, exponents), strict=True):
            need(torch.can_cast(power.dtype, base.dtype), "a result that the target can hold")
            ir.write(base, power)


_power("Scalar", "pow.Tensor_Scalar")
_power("ScalarList", "pow.Tensor_Scalar")
_power("List", "pow.Tensor_Tensor")


@lowers("_foreach_norm.Scalar", probe=None)
def norms(tensors: list[Value], order: Number, dtype: torch.dtype | None) -> list[Value]:
    need(tensors, "tensors")
    return [call(aten("linalg_vector_norm"), x, order, dtype=dtype) for x in tensors]
