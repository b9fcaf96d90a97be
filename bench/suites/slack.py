"""How far each kind of kernel would speed up on more cores than this machine has.

Programs are planned for that many threads and rehearsed on one (`wk_rehearse` in src/base/team.h). So the
figures count what splitting costs and what stays serial or uneven, and leave out what cores share: memory's
bandwidth, and the time that a line takes from one to another.
"""

import os

import torch

from bench.entry import Options
from bench.process import WorkerError
from bench.report import duration, table
from bench.runners import RUNNERS
from bench.steps import make_step
from bench.suites import Section
from bench.suites._kernels import Cost, profile_step, typical
from bench.suites._workers import worker
from bench.workloads import WORKLOADS

CORES = 64
MODELS = (
    "resnet18",
    "resnet50",
    "mobilenet_v2",
    "efficientnet_b0",
    "bert",
    "decode-smollm",
    "train-resnet18",
)
RUNS = 5
# Of the time on many cores. Kernels with less are not listed.
LEAST_SHARE = 0.02


class Rehearsal:
    def seconds(self, name: str) -> list[dict[str, float]]:
        """By kind of kernel: on one thread, and on many."""
        # Chains of convolutions form on few threads only, and hide their kernels.
        os.environ["WICK_DISABLE_PASSES"] = "depth_first_tiling"
        from wick import _native

        workload = WORKLOADS[name]
        step = make_step(workload.kind, RUNNERS["wick-device"].set_up({}), {}, *workload.build())
        _native.rehearse(True)
        profiles: dict[int, list[dict[str, Cost]]] = {1: [], CORES: []}
        for _ in range(RUNS):
            for threads, found in profiles.items():
                torch.set_num_threads(threads)
                step.seconds()
                found.append(profile_step(step))
        return [{kind: cost.seconds for kind, cost in typical(found).items()} for found in profiles.values()]


def run(options: Options) -> Section:
    section, rows = Section(f"Parallel slack on {CORES} cores (`slack`)"), []
    for name in MODELS:
        try:
            with worker(Rehearsal, f"slack_{name}", options) as process:
                alone, shared = process.ask("seconds", name)
        except WorkerError as error:
            section.failure = str(error)
            continue
        total = sum(shared.values())
        kinds = [
            f"{kind} {alone[kind] / seconds:.0f}× ({seconds / total:.0%})"
            for kind, seconds in shared.items()
            if kind in alone and seconds >= LEAST_SHARE * total
        ]
        rows.append([f"`{name}`", duration(total), f"{sum(alone.values()) / total:.0f}×", ", ".join(kinds)])
    section.blocks += [
        f"Kernels are planned for {CORES} threads and run on one, without depth-first tiling. "
        "A step counts as long "
        "as its slowest thread's share, without stealing. Memory's bandwidth and waits between cores are "
        "not modelled, so real gains are less.",
        table(["Workload", "Projected", "Speed-up", "By kernel, with its share of the projected time"], rows),
    ]
    return section
