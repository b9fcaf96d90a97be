"""Everyday programs, whole: from a batch on the CPU to results that Python can read."""

import importlib.util
from contextlib import ExitStack

from bench import progress
from bench.entry import Options
from bench.process import WorkerError
from bench.suites import Section
from bench.suites._workers import worker
from bench.suites.jobs.programs import JOBS
from bench.suites.jobs.race import race, report
from bench.suites.jobs.runners import RUNNERS, Session

PEERS_ALLOCATOR = {"allocator": "tcmalloc"}


def available_runners() -> list[str]:
    return [runner for runner in RUNNERS if runner != "jax" or importlib.util.find_spec("jax")]


def run(options: Options) -> Section:
    runners, jobs, replayed_call, failure = available_runners(), {}, None, ""
    with ExitStack() as suite:
        sessions = {}
        for runner in (runner for runner in runners if runner != "replay"):
            variant = {} if runner == "device" else PEERS_ALLOCATOR
            process = worker(Session, f"jobs_{runner}", options, variant, options.warm)
            sessions[runner] = suite.enter_context(process).ask
        for name in JOBS:
            progress.say(f"  {name}")
            with ExitStack() as job:
                # Its time to full speed has a target, so no earlier job may help.
                sessions["replay"] = job.enter_context(worker(Session, f"jobs_replay_{name}", options)).ask
                jobs[name] = race(name, sessions, options.rounds)
        try:
            replayed_call = suite.enter_context(worker(Session, "jobs_call", options)).ask("replayed_call")
        except WorkerError as error:
            failure = str(error)
    section = report(jobs, replayed_call)
    section.failure = section.failure or failure
    return section
