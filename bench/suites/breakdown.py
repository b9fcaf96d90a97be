"""Where each model's time goes, against the machine's limits."""

from statistics import median

import torch

from bench.entry import Options
from bench.process import WorkerError
from bench.report import duration, table
from bench.runners import RUNNERS
from bench.steps import make_step
from bench.suites import Section
from bench.suites._kernels import Cost, profile_step, typical
from bench.suites._workers import worker
from bench.workloads import WORKLOADS, Kind

RUNS = 9
# Of a step. Kernels with less are not listed.
LEAST_SHARE = 0.03


def against_limits(cost: Cost, flops_per_second: float, bytes_per_second: float) -> str:
    """The limit that the kernel is nearer to."""
    compute, memory = (
        cost.flops / cost.seconds / flops_per_second,
        cost.bytes / cost.seconds / bytes_per_second,
    )
    return f"{compute:.0%} F" if compute >= memory else f"{memory:.0%} B"


class Breakdown:
    def row(self, name: str) -> list[str]:
        from wick import _native

        workload, variant = WORKLOADS[name], {"recurrence": "traced", "optimizer": "compiled"}
        torch.set_num_threads(workload.threads or torch.get_num_threads())
        runner = RUNNERS["wick" if workload.kind is Kind.TRAINING else "wick-frozen"]
        step = make_step(workload.kind, runner.set_up(variant), variant, *workload.build())
        for _ in range(3):
            step.seconds()
        times, profiles = zip(*((step.seconds(), profile_step(step)) for _ in range(RUNS)), strict=True)
        costs = typical(profiles)
        # The host may take a core away for a whole measurement.
        limits = [
            max(each)
            for each in zip(*(_native.measure_limits(torch.get_num_threads()) for _ in range(2)), strict=True)
        ]
        inside = sum(cost.seconds for cost in costs.values())
        whole = max(inside, median(times))
        kinds = [
            f"{kind} {cost.seconds / whole:.0%} ({against_limits(cost, *limits)})"
            for kind, cost in costs.items()
            if cost.seconds >= LEAST_SHARE * whole
        ]
        return [f"`{name}`", duration(whole), f"{1 - inside / whole:.0%}", ", ".join(kinds)]


def run(options: Options) -> Section:
    section, rows = Section("Where the time goes (`breakdown`)"), []
    for name in (
        name for name, workload in WORKLOADS.items() if workload.is_model and "wick" in workload.runners
    ):
        try:
            with worker(Breakdown, f"breakdown_{name}", options) as process:
                rows.append(process.ask("row", name))
        except WorkerError as error:
            section.failure = str(error)
    section.blocks += [
        "Frozen, or training with a compiled optimizer. Each kind of kernel has its share of the step, and "
        "how near it is to the FMA peak (F) or to memory's bandwidth (B). Winograd's method and data in a "
        "cache can pass 100%.",
        table(["Workload", "Step", "Outside kernels", "Kernels"], rows),
    ]
    return section
