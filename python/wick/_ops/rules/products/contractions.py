"""The product of three tensors, from which PyTorch makes `bilinear` and its gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.products.matmul import matmul
from wick._ops.values import Value, need


class Factor(NamedTuple):
    value: Value
    dims: list[int]  # the dimension of the whole product that each of the value's stands for

    def arranged(self, *groups: Sequence[int]) -> Value:
        """With one dimension for each group."""
        sizes = dict(zip(self.dims, self.value.shape, strict=True))
        ordered = ir.permute(self.value, [self.dims.index(dim) for group in groups for dim in group])
        return ir.reshape(ordered, [math.prod(sizes[dim] for dim in group) for group in groups])


def _contracted(a: Factor, b: Factor, summed: set[int], sizes: dict[int, int]) -> Factor:
    """Sums over the shared dimensions among `summed`, as one batch of matrix products."""
    batch = [dim for dim in a.dims if dim in b.dims and dim not in summed]
    inner = [dim for dim in a.dims if dim in b.dims and dim in summed]
    rows, columns = [dim for dim in a.dims if dim not in b.dims], [dim for dim in b.dims if dim not in a.dims]
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    dims = batch + rows + columns
    return Factor(
        ir.reshape(matmul(left, right) if inner else left * right, [sizes[dim] for dim in dims]), dims
    )


@lowers("_trilinear")
def trilinear(
    x: Value,
    y: Value,
    z: Value,
    x_lacks: list[int],
    y_lacks: list[int],
    z_lacks: list[int],
    summed: list[int],
) -> Value:
    rank = x.rank + len(x_lacks)
    need(all(0 <= dim < rank for dim in (*x_lacks, *y_lacks, *z_lacks, *summed)), "dimensions from the front")
    factors = [
        Factor(value.widened(), [dim for dim in range(rank) if dim not in lacks])
        for value, lacks in ((x, x_lacks), (y, y_lacks), (z, z_lacks))
    ]
    need(all(len(factor.dims) == factor.value.rank for factor in factors), "one rank in all")
    pairs = {pair for factor in factors for pair in zip(factor.dims, factor.value.shape, strict=True)}
    sizes = dict(pairs)
    need(len(sizes) == len(pairs) == rank, "no broadcasting")
    need(all(sum(dim in factor.dims for factor in factors) > 1 for dim in summed), "sums of products")

    def interim_size(last: int) -> int:
        others = {dim for index, factor in enumerate(factors) if index != last for dim in factor.dims}
        return math.prod(sizes[dim] for dim in others if dim not in summed or dim in factors[last].dims)

    last = factors.pop(min(range(3), key=interim_size))
    interim = _contracted(factors[0], factors[1], set(summed) - set(last.dims), sizes)
    product = _contracted(interim, last, set(summed), sizes)
    return product.arranged(*([dim] for dim in sorted(product.dims)))
