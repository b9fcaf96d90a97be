"""What the front ends hand to the lowering, and what they get back."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from wick import _native


class TensorMeta(NamedTuple):
    """A tensor as eager PyTorch would hold it. Wick's own layout of the value may differ."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def stacked(self) -> "TensorMeta":
        """What a graph takes or gives in its place: for a complex tensor, the real one with its two parts."""
        if not self.dtype.is_complex:
            return self
        return TensorMeta(self.dtype.to_real(), (2, *self.shape), (1, *(2 * step for step in self.strides)))


class Input(NamedTuple):
    """Where an input of a fragment comes from.

    `leaf` counts through the call's arguments: the positional ones, then the keyword values in the order
    given, with each list or tuple spliced in, and two floats for a complex number. A tensor leaf gives its
    value, stacked if it is complex. A number gives a value without dimensions, converted to `dtype`: bool,
    int64, float32 or float64. SEED and OFFSET give the generator's state as int64. A leaf may be several
    inputs, or none if the op does not read it.
    """

    leaf: int
    dtype: torch.dtype
    # The closed range of numbers that the fragment serves. Any other, NaN included, needs a new lowering.
    limits: tuple[float, float] | None = None


SEED = -1
OFFSET = -2


class Fresh(NamedTuple):
    """A new tensor in the op's result, which holds the fragment's output number `output`."""

    output: int
    meta: TensorMeta


class Argument(NamedTuple):
    """One of the call's own tensors in the op's result, as an in-place op returns it."""

    leaf: int


Result = Fresh | Argument | None | tuple["Result", ...] | list["Result"]


@dataclass(frozen=True, eq=False)
class Lowered:
    """One call of an op, as a fragment of graph IR.

    It serves every call with the same tensor metadata and the same other arguments, except that the numbers
    at `variable_leaves` need only have the same Python type and lie within their inputs' limits.
    """

    fragment: _native.Graph
    outputs: tuple[int, ...]  # its nodes
    inputs: tuple[Input, ...]
    variable_leaves: frozenset[int]
    result: Result
    # (leaf, output): that output is the new value of that tensor, with its dtype and shape.
    writes: tuple[tuple[int, int], ...]
    # How far the call moves the generator's offset; a multiple of 4.
    random_count: int
