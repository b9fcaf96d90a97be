"""The indices of the elements that are not zero, for a caller that says how many it wants."""

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.reducing.scans import scan
from wick._ops.rules.reducing.sorting import search
from wick._ops.values import Value, constant, need, node, row_major


def _positions(is_hit: Value, size: int) -> Value:
    """The first `size` row-major positions at which it holds; -1 past the last."""
    hits = ir.reshape(is_hit, (is_hit.count,))
    number = scan("cumsum", hits.to(torch.int32 if max(hits.count, size) < 2**31 else torch.int64), 0)
    if size * 16 < hits.count:  # a search for each hit costs less than one more pass
        found = search(number, ir.iota(size).to(number.dtype), right=True)
        return ir.select(found < hits.count, found, -1)
    place = ir.select(hits & (number <= size), number - 1, size).to(torch.int64)
    every = ir.scatter(
        constant(-1, torch.int64, (size + 1,)), ir.iota(hits.count), place, (0,), accumulate=False
    )
    return ir.narrow(every, 0, 0, size)


@lowers("nonzero_static", probe=None)
def nonzero_static(x: Value, size: int, fill_value: int) -> Value:
    need(size >= 0 and x.rank, "a size, and dimensions")
    if not (size and x.count):
        return constant(fill_value, torch.int64, (size, x.rank))
    positions = ir.unsqueeze(_positions(x.to(torch.bool), size), 1)
    columns, rest = [], positions
    for stride in row_major(x.shape)[:-1]:
        columns.append(node("div", rest, rest.peer(stride)))
        rest = rest - columns[-1] * stride
    return ir.select(positions < 0, fill_value, ir.concatenate([*columns, rest], 1))
