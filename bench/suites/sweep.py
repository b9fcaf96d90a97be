"""Many architectures with random weights: which kernels are far from their limits, and how Wick stands."""

import subprocess
import sys
from statistics import geometric_mean

from bench.entry import Options
from bench.process import ROOT
from bench.suites import Section
from bench.suites._sweep import ranking
from bench.targets import Judge


def run(options: Options) -> Section:
    section, judge = Section("Kernels in many architectures (`sweep`)"), Judge("sweep", [])
    profiles, files = options.directory / "sweep/profiles", options.directory / "sweep/exported"
    log = options.directory / "logs/sweep"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        for arguments in (
            ("profile", profiles),
            ("export", files),
            ("compare", files, f"--threads={options.threads}", f"--rounds={options.rounds}"),
        ):
            command = [sys.executable, "-m", "bench.suites._sweep", *map(str, arguments)]
            if subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, check=False).returncode:
                section.failure = f"{arguments[0]} failed (see {log})"
                return section
    trials, times = ranking.load(profiles), ranking.load_times(files)
    leads = ranking.leads(times).values()
    judge.at_most(0, "slow kernels", len(ranking.slow_kernels(trials)))
    judge.at_most(0, "steps that are slower than eager's", len(ranking.slower_than_eager(trials)))
    judge.at_least(1.3, "speed against the faster peer, as a geometric mean", geometric_mean(leads))
    judge.at_least(1.0, "speed against the faster peer, at the least", min(leads))
    section.blocks += [
        "Each model runs on the device, on one thread. A kernel's limit is the FMA peak or memory's "
        "bandwidth, whichever is nearer; an activation in its epilogue counts as no work.",
        *ranking.report(trials),
        "Models drawn by a seed, as exported files. Both peers read the same ONNX file.",
        ranking.standings(times),
        "Models outside the sweep, which were never profiled.",
        ranking.standings(ranking.load_times(files / ranking.HELD_OUT_FOLDER)),
    ]
    section.verdicts, section.failure = judge.verdicts, "; ".join(ranking.failures(trials))
    return section
