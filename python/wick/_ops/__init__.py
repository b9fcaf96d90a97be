"""The lowering from aten ops to the graph IR, which both front ends use.

`lowering` runs one call's rule, `rules` holds the rules by family, `values` and `ir` are the language they
are written in, and `probes` asks eager PyTorch what it would return or refuse.

A new size runs no Python where a symbolic graph's guards hold, or on the device for a signature that has been
seen. Guards fail where an op changes its form, as for a size of 1, and for each new size of an op that needs
the size's value, such as a random one. The passes are linear in the graph.
"""

from wick._ops import rules  # noqa: F401  (fills the registry)
from wick._ops.dtypes import TORCH_DTYPES, dtype_code, is_lowered
from wick._ops.faults import describe_fault
from wick._ops.lowered import OFFSET, SEED, Argument, Fresh, Input, Lowered, Result, TensorMeta
from wick._ops.lowering import lower, splice
from wick._ops.registry import has_rule
from wick._ops.rules.structural.views import KEEP_STORAGE

__all__ = [
    "KEEP_STORAGE",
    "OFFSET",
    "SEED",
    "TORCH_DTYPES",
    "Argument",
    "Fresh",
    "Input",
    "Lowered",
    "Result",
    "TensorMeta",
    "describe_fault",
    "dtype_code",
    "has_rule",
    "is_lowered",
    "lower",
    "splice",
]
