"""Runs some jobs in this process, on one thread, and counts CPU time: for tuning, also on a busy machine."""

import argparse
import sys
import time
import traceback
from functools import partial
from typing import Any

import torch

from bench.__main__ import matching, positive
from bench.process import WorkerError
from bench.suites.jobs import available_runners
from bench.suites.jobs.programs import JOBS
from bench.suites.jobs.race import race, report
from bench.suites.jobs.runners import Session


class CpuTimeSession(Session):
    clock = time.process_time

    def ask(self, request: str, *arguments: object) -> Any:
        try:
            return getattr(self, request)(*arguments)
        except Exception as error:
            traceback.print_tb(error.__traceback__, limit=-3)
            raise WorkerError(f"{type(error).__name__}: {error}".splitlines()[0][:200]) from error


def main() -> int:
    runners = available_runners()
    parser = argparse.ArgumentParser(prog="python -m bench.suites.jobs", description=__doc__)
    add = parser.add_argument
    add("jobs", type=partial(matching, JOBS), help=f"names or glob patterns, with commas: {', '.join(JOBS)}")
    ours = [runner for runner in runners if runner in ("device", "replay")]
    add(
        "-r", "--runners", type=partial(matching, runners), default=ours, help="beside eager; default: Wick's"
    )
    add("--rounds", type=positive, default=5, help="turns that each runner gets; default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    sessions = {runner: CpuTimeSession().ask for runner in ("eager", *arguments.runners)}
    jobs = {name: race(name, sessions, arguments.rounds) for name in arguments.jobs}
    section = report(jobs, sessions["replay"]("replayed_call") if "replay" in sessions else None)
    print(*section.blocks, sep="\n\n", end="\n\n")
    for verdict in section.verdicts:
        print(f"{verdict.quantity}: {verdict.value:.3g} (target {verdict.relation} {verdict.bound:g})")
    return int(bool(section.failure))


if __name__ == "__main__":
    sys.exit(main())
