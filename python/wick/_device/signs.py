"""Calls whose operands programs cannot read as they lie.

PyTorch resolves the conjugate and the negative bit before most kernels. It leaves them to copies and to
matrix products, where they become ops of their own here. A complex CPU scalar is too wide to be passed by
value, and is uploaded.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from wick import _native, _ops
from wick._device import transfers
from wick._device.identity import is_device
from wick._ops.probes import leaves, map_tree
from wick._torch_private import OpOverload, negated_view, schema_of


def _has_sign(leaf: Any) -> bool:
    return (
        isinstance(leaf, Tensor)
        and (leaf.is_conj() or leaf.is_neg())
        and is_device(leaf.device)
        and (leaf.is_floating_point() or leaf.is_complex())
        and _ops.is_lowered(leaf.dtype)
        and leaf.dim() < _native.MAX_RANK
    )


def _is_complex_scalar(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cpu and leaf.dim() == 0 and leaf.is_complex()


def _unsigned(tensor: Tensor) -> Tensor:
    """The same memory, without the bits."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return negated_view(tensor) if tensor.is_neg() else tensor


def _with_signs_of(signed: Tensor, values: Tensor) -> Tensor:
    values = values.conj_physical() if signed.is_conj() else values
    return -values if signed.is_neg() else values


def apply_first(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op's result, or None if the call has no such operand."""
    operands = [*leaves([*args, *kwargs.values()])]
    if not any(_has_sign(leaf) or _is_complex_scalar(leaf) for leaf in operands):
        return None
    devices = [leaf.device for leaf in operands if isinstance(leaf, Tensor) and not leaf.is_cpu]
    named = {**dict(zip((p.name for p in schema_of(op).arguments), args, strict=False)), **kwargs}
    targets = [named.get(p.name) for p in schema_of(op).arguments if p.alias_info and p.alias_info.is_write]
    if op.name() == "aten::copy_" and _has_sign(args[0]) and isinstance(args[1], Tensor):
        _unsigned(args[0]).copy_(_with_signs_of(args[0], args[1].to(args[0].dtype)))
        return args[0]
    if not devices or any(_has_sign(target) or _is_complex_scalar(target) for target in leaves(targets)):
        return None

    def resolved(leaf: Any) -> Any:
        if _is_complex_scalar(leaf):
            return transfers.upload(leaf, devices[0])
        return _with_signs_of(leaf, _unsigned(leaf)) if _has_sign(leaf) else leaf

    return op(*map_tree(resolved, args), **map_tree(resolved, kwargs))
