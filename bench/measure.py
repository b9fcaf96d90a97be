"""Measures one workload: starts its runners one by one, times them in turns, and checks their results."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy

from bench import progress
from bench.entry import Entry, Options, Result, run_round, start_together, working
from bench.runners import RUNNERS
from bench.tuning import best_variant
from bench.workloads import Workload

# In the relative L2 norm. One ReLU or max-pool that flips moves a whole model's gradient by percents.
TOLERANCES = {"loss": 1e-4, "update": 5e-2}


def check(result: Result, actual: dict[str, Any], expected: dict[str, Any]) -> None:
    tolerances = {**TOLERANCES, "output": RUNNERS[result.runner].tolerance}
    for name, reference in expected.items():
        if actual[name].shape != reference.shape:
            result.failure = f"the {name} has shape {actual[name].shape}, and eager's {reference.shape}"
            continue
        reference = reference.astype(numpy.float64)
        error = float(numpy.linalg.norm(actual[name] - reference) / numpy.linalg.norm(reference))
        result.errors[name] = error
        if not error <= tolerances[name]:  # A NaN fails too.
            result.failure = f"the {name} differs from eager's by {error:.1e}"


def reference(workload: Workload, options: Options) -> tuple[dict[str, Any], int]:
    """The results and the operation count of eager with no setting changed."""
    with ExitStack() as owner:
        worker = Entry(Result(workload.name, "eager", {}), options, True, owner).worker
        worker.ask("start", workload.name, "eager", {}, options.threads)
        return worker.ask("results"), worker.ask("flops")


def measure(workload: Workload, runners: Sequence[str], options: Options) -> list[Result]:
    options = replace(options, threads=workload.threads or options.threads)
    expected, flops = reference(workload, options)
    results = [
        Result(workload.name, name, best_variant(workload, name, options), flops=flops) for name in runners
    ]
    with ExitStack() as owner:
        entries = []
        for result in results:
            progress.say(f"  {result.runner}: starting {', '.join(result.variant.values())}")
            entries.append(Entry(result, options, options.warm, owner))
            if not options.warm:  # A cold first call is a figure, so it has the machine to itself.
                entries[-1].start()
        if options.warm:
            start_together(entries, owner)
        for number in range(options.rounds):
            if number % 5 == 0:
                progress.say(f"  round {number + 1} of {options.rounds}")
            run_round(entries, number)
        for entry in working(entries):
            with entry.noting_failure():
                entry.result.process_peak, entry.result.working_memory = entry.worker.ask("memory")
                entry.result.metrics = entry.worker.ask("metrics")
                check(entry.result, entry.worker.ask("results"), expected)
    for result in results:
        progress.say(f"  {result.runner}: {result.failure or f'{result.median * 1e3:.4g} ms'}")
    return results
