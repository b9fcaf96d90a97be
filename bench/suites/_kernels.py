"""A workload's kernels, by kind, from Wick's own profile."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from bench.steps import Step


@dataclass
class Cost:
    seconds: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0


def kind_of(name: str) -> str:
    op = re.split(r"[ +]", name)[0]
    weight = re.search(r"(\d+),(\d+),(\d+)\]$", name)
    if op != "conv" or not weight:
        return op
    if ";" in name:
        return "conv chain"
    return "depthwise" if weight[1] == "1" else f"conv {weight[2]}×{weight[3]}"


def profile_step(step: Step) -> dict[str, Cost]:
    import wick

    with wick.profile(None) as profile:
        step.seconds()
    costs: dict[str, Cost] = {}
    for kernel in profile.kernels:
        cost = costs.setdefault(kind_of(kernel.name), Cost())
        cost.seconds += kernel.seconds
        cost.flops += kernel.flops * kernel.calls
        cost.bytes += kernel.bytes * kernel.calls
    return costs


def typical(profiles: Sequence[dict[str, Cost]]) -> dict[str, Cost]:
    """Each kind's median time, the longest first."""
    costs = {
        kind: Cost(median(each[kind].seconds for each in profiles if kind in each), cost.flops, cost.bytes)
        for kind, cost in profiles[-1].items()
    }
    return dict(sorted(costs.items(), key=lambda item: -item[1].seconds))
