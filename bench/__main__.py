"""Times Wick beside its peers, checks every result against eager, and judges the targets."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from bench import progress
from bench.chart import as_svg
from bench.entry import Options, Result
from bench.machine import describe_machine, has_bfloat16
from bench.measure import measure
from bench.process import ROOT
from bench.report import as_json, as_markdown
from bench.runners import RUNNERS
from bench.standings import standings
from bench.suites import SUITES, Section, run_suite
from bench.workloads import WORKLOADS


def matching(names: Iterable[str], patterns: str) -> list[str]:
    chosen = []
    for pattern in patterns.split(","):
        if not (matches := [name for name in names if fnmatch(name, pattern)]):
            raise argparse.ArgumentTypeError(f"{pattern!r} matches none of: {', '.join(names)}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(command_line: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    choices = (("-w", "--workloads", [*WORKLOADS, *SUITES]), ("-r", "--runners", list(RUNNERS)))
    for short, long, names in choices:
        explanation = f"names or glob patterns, with commas between: {', '.join(names)}"
        add(short, long, type=partial(matching, names), default="*", help=explanation)
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: %(default)s")
    add("--rounds", type=positive, default=15, help="turns that each runner gets; default: %(default)s")
    add("--avx2", action="store_true", help="hide AVX-512 from every runner")
    add("--warm", action="store_true", help="keep the compilers' caches; first calls are then not cold")
    add("--remembered", action="store_true", help="reuse the best settings that an earlier run found")
    add("--directory", type=Path, default=ROOT / "build/bench", help="for results, logs, settings and caches")
    add(
        "--peak", type=Path, default=ROOT / "build/release/peak", help="the program built from bench/c/peak.c"
    )
    arguments = parser.parse_args(command_line)
    if not arguments.peak.exists():
        parser.error(f"{arguments.peak} is missing; `make bench` builds it")
    return arguments


def main(command_line: Sequence[str] | None = None) -> int:
    """Returns 1 if a runner failed or gave a wrong result. A missed target is reported, and is no failure."""
    arguments = parse(command_line)
    directory = arguments.directory.resolve()
    options = Options(
        arguments.threads, arguments.rounds, directory, arguments.warm, arguments.remembered, arguments.avx2
    )
    directory.mkdir(parents=True, exist_ok=True)
    progress.say("Measuring the machine's limits")
    machine = describe_machine(arguments.peak.resolve(), options.threads, options.avx2)
    chosen = [name for name in arguments.runners if has_bfloat16(options.avx2) or not name.endswith("bf16")]
    results: list[Result] = []
    sections: list[Section] = []
    for number, name in enumerate(arguments.workloads, 1):
        progress.say(f"[{number}/{len(arguments.workloads)}] {name}")
        if name in SUITES:
            sections.append(run_suite(name, options))
        elif runners := [runner for runner in WORKLOADS[name].runners if runner in chosen]:
            results += measure(WORKLOADS[name], runners, options)
        # Written each time, so that an interrupted run keeps what it has measured.
        (directory / "results.md").write_text(as_markdown(results, sections, machine, options))
        (directory / "results.json").write_text(as_json(results, sections, machine, options))
        (directory / "results.svg").write_text(as_svg(list(standings(results))))
    print(as_markdown(results, sections, machine, options))
    progress.say(f"Wrote results.md, results.json and results.svg in {directory}")
    return int(any(result.failure for result in results) or any(section.failure for section in sections))


if __name__ == "__main__":
    sys.exit(main())
