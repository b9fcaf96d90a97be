"""The long tail: PyTorch's own decompositions, traced into the fragment."""

from wick._ops.registry import Rule
from wick._torch_private import OpOverload


def decomposition_rule(op: OpOverload) -> Rule | None:
    return None
