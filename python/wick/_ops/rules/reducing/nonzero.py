"""Non-zero and distinct elements, for a caller that says how many it wants."""

import torch

from wick._ops import ir
from wick._ops.registry import lowers
from wick._ops.rules.reducing.scans import scan
from wick._ops.rules.reducing.sorting import sort
from wick._ops.values import Value, constant, need, node, row_major


def hits(x: Value, size: int) -> Value:
    """The first `size` row-major positions at which x is not zero; -1 past the last."""
    if not (size and x.count):
        return constant(-1, torch.int64, (size,))
    return node("nonzero", ir.reshape(x.to(torch.bool), (x.count,)), attributes=(size,))


@lowers("nonzero_static", probe=None)
def nonzero_static(x: Value, size: int, fill_value: int) -> Value:
    need(size >= 0 and x.rank, "a size, and dimensions")
    positions = ir.unsqueeze(hits(x, size), 1)
    columns, rest = [], positions
    for stride in row_major(x.shape)[:-1]:
        columns.append(node("div", rest, rest.peer(stride)))
        rest = rest - columns[-1] * stride
    return ir.select(positions < 0, fill_value, ir.concatenate([*columns, rest], 1))


@lowers("wick::find_runs", probe=None)
def find_runs(x: Value, sorts: bool) -> tuple[Value, Value, Value]:
    count = x.count
    if not count:
        return ir.zeros(x.dtype, (0,)), ir.zeros(torch.bool, (0,)), ir.zeros(torch.int64, x.shape)
    ordered = Value(ir.reshape(x, (count,)).id, x.dtype, (count,))
    if sorts:
        ordered, order = sort(ordered, False, 0, False)
    earlier, later = (ir.narrow(ordered, 0, start, count - 1).widened() for start in (0, 1))
    starts = ir.concatenate([constant(True, torch.bool, (1,)), later.ne(earlier)], 0)
    inverse = scan("cumsum", starts.to(torch.int64), 0) - 1
    if sorts:
        inverse = ir.put_slices(ir.zeros(torch.int64, (count,)), 0, order, inverse, accumulate=False)
    return ordered, starts, ir.reshape(inverse, x.shape)


@lowers("wick::collapse_runs", probe=None)
def collapse_runs(ordered: Value, starts: Value, count: int) -> tuple[Value, Value]:
    places = hits(starts, count + 1)
    first, end = (ir.narrow(places, 0, start, count) for start in (0, 1))
    return ir.take_slices(ordered, 0, first), ir.select(end < 0, starts.count, end) - first
