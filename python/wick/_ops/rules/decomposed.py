"""The long tail: PyTorch's own decompositions, traced into the fragment.

Only those listed are used. Each matches eager on PyTorch's operator samples, and none does much more work
than the kernel that it replaces, which is not true of every decomposition.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wick._ops.lowered import Argument
from wick._ops.nesting import inline
from wick._ops.probes import full_size, leaves, map_tree
from wick._ops.registry import aten, lowers, parameters, rule_for
from wick._ops.values import Number, Unsupported, Value, need
from wick._torch_private import OpOverload, decomposition_of, intercepted, placeholder_tensor

DECOMPOSED = """
    _unsafe_masked_index _unsafe_masked_index_put_accumulate
    _chunk_cat _euclidean_dist addr affine_grid_generator block_diag channel_shuffle
    col2im diag_embed dist hardshrink heaviside im2col linalg_cross logaddexp2 logit logit_backward mvlgamma
    nansum pixel_shuffle pixel_unshuffle renorm rot90 sinc soft_margin_loss soft_margin_loss_backward
    softshrink special_entr trace
"""


class _Trace:
    """Gives a decomposition tensors without memory, and lowers the ops that it calls on them."""

    def __init__(self) -> None:
        # By the placeholder's identity, which holding on to the placeholder keeps unique.
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        # Views are taken by value, so a write to a view or to its base would be lost on the other.
        self._aliased: set[int] = set()

    def tensor_for(self, item: Any) -> Any:
        if not isinstance(item, Value):
            return item.fixed() if isinstance(item, Number) else item
        tensor = placeholder_tensor(item.dtype, item.shape, item.meta.strides)
        self._values[id(tensor)] = (tensor, item)
        return tensor

    def value_for(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) in self._values:
            return self._values[id(item)][1]
        need(item.dim() == 0, "no constant tensors but scalars")
        return Number(item.item()).to(item.dtype)

    def dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.namespace == "prims" and rule_for(op) is None:
            with intercepted(self.dispatch):
                return decomposition_of(op)(*args, **kwargs)
        operands = list(leaves([*args, *kwargs.values()]))
        results, writes = inline(op, *map_tree(self.value_for, (args, kwargs)))
        for leaf, new in writes:
            target = operands[leaf]
            need(id(target) not in self._aliased and self.value_for(target).leaf is None, "a private target")
            new.strides = target.stride()
            self._values[id(target)] = (target, new)
        results = map_tree(
            lambda x: operands[x.leaf] if isinstance(x, Argument) else self.tensor_for(x), results
        )
        if op.is_view:
            self._aliased.update(map(id, (operands[0], *leaves(results))))
        return results


def _register(name: str) -> None:
    @lowers(name, probe=full_size)
    def rule(*arguments: Any) -> Any:
        op, trace = aten(name), _Trace()
        tensors = list(zip(parameters(op), map_tree(trace.tensor_for, arguments), strict=True))
        args = [tensor for parameter, tensor in tensors if not parameter.is_keyword]
        kwargs = {parameter.name: tensor for parameter, tensor in tensors if parameter.is_keyword}
        try:
            with intercepted(trace.dispatch):
                results = decomposition_of(op)(*args, **kwargs)
        except Exception as error:
            raise Unsupported(f"its decomposition fails: {error}") from error
        return map_tree(trace.value_for, results)


for _name in DECOMPOSED.split():
    _register(_name)
