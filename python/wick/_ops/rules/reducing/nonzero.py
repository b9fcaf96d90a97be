"""The indices of the elements that are not zero, for a caller that says how many it wants."""

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.values import Value, constant, need, node, row_major


@lowers("nonzero_static", probe=None)
def nonzero_static(x: Value, size: int, fill_value: int) -> Value:
    need(size >= 0 and x.rank, "a size, and dimensions")
    if not (size and x.count):
        return constant(fill_value, torch.int64, (size, x.rank))
    hits = ir.reshape(x.to(torch.bool), (x.count,))
    positions = ir.unsqueeze(node("nonzero", hits, attributes=(size,)), 1)
    columns, rest = [], positions
    for stride in row_major(x.shape)[:-1]:
        columns.append(node("div", rest, rest.peer(stride)))
        rest = rest - columns[-1] * stride
    return ir.select(positions < 0, fill_value, ir.concatenate([*columns, rest], 1))
