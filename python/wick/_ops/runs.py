"""`unique` in two steps: one whose sizes do not depend on data, and one that is told the count."""

import torch
from torch import Tensor

library = torch.library.Library("wick", "FRAGMENT")
library.define("find_runs(Tensor x, bool sorts) -> (Tensor, Tensor, Tensor)")
library.define("collapse_runs(Tensor ordered, Tensor starts, SymInt count) -> (Tensor, Tensor)")
OPS = ("wick::find_runs", "wick::collapse_runs")
find_runs, collapse_runs = torch.ops.wick.find_runs.default, torch.ops.wick.collapse_runs.default


def _find_in_eager(x: Tensor, sorts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The elements in a line, sorted or not; where a run of equal ones starts; and each element's run."""
    ordered, order = x.flatten().sort() if sorts else (x.flatten().clone(), torch.arange(x.numel()))
    starts = (ordered != ordered.roll(1)) | (torch.arange(x.numel()) == 0)
    return ordered, starts, torch.empty_like(order).scatter_(0, order, starts.cumsum(0) - 1).view(x.shape)


def _collapse_in_eager(ordered: Tensor, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each run's value and length."""
    places = starts.nonzero_static(size=count + 1, fill_value=len(starts))[:, 0]
    return ordered[places[:-1]], places.diff()


library.impl("find_runs", _find_in_eager, "CPU")
library.impl("collapse_runs", _collapse_in_eager, "CPU")
