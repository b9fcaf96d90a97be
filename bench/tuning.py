"""Finds each runner's fastest settings, by changing one at a time while that helps."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from bench import progress
from bench.entry import Entry, Options, Result, run_round, working
from bench.memory import allocator_environment
from bench.runners import RUNNERS, Variant
from bench.workloads import Workload

ROUNDS = 4
PARALLEL_STARTS = 2
# A variant must gain this much for the search to go on from it; less is noise.
WORTHWHILE = 0.97

Settings = dict[str, tuple[str, ...]]


def available_settings(workload: Workload, runner: str) -> Settings:
    settings = RUNNERS[runner].settings_for(workload.kind)
    if "allocator" in settings:
        installed = (name for name in settings["allocator"] if allocator_environment(name) is not None)
        settings["allocator"] = tuple(installed)
    return settings


def neighbours(variant: Variant, settings: Settings) -> list[Variant]:
    return [
        {**variant, name: choice} for name in settings for choice in settings[name] if choice != variant[name]
    ]


def race(workload: Workload, runner: str, variants: list[Variant], options: Options) -> list[Result]:
    """Times the variants against each other, and returns those that work, fastest first."""
    with ExitStack() as owner:
        entries = [
            Entry(Result(workload.name, runner, variant), options, True, owner) for variant in variants
        ]
        pool = ThreadPoolExecutor(PARALLEL_STARTS)
        owner.callback(pool.shutdown, wait=False, cancel_futures=True)
        list(pool.map(Entry.start, entries))
        for number in range(ROUNDS):
            run_round(entries, number)
    for result in (entry.result for entry in entries):
        outcome = result.failure or f"{result.median * 1e3:.3f} ms"
        progress.say(f"    {', '.join(result.variant.values())}: {outcome}")
    return sorted((entry.result for entry in working(entries)), key=lambda result: result.median)


def search(workload: Workload, runner: str, best: Variant, settings: Settings, options: Options) -> Variant:
    tried = [best]
    while untried := [variant for variant in neighbours(best, settings) if variant not in tried]:
        progress.say(f"  {runner}: trying {len(untried) + 1} variants")
        tried += untried
        results = race(workload, runner, [best, *untried], options)
        if not results:
            break
        previous = next((result.median for result in results if result.variant == best), float("inf"))
        best = results[0].variant
        if results[0].median > WORTHWHILE * previous:
            break
    return best


def best_variant(workload: Workload, runner: str, options: Options) -> Variant:
    settings = available_settings(workload, runner)
    path = options.directory / "variants" / f"{workload.name}_{runner}.json"
    known: Variant = json.loads(path.read_text()) if path.exists() else {}
    best = {
        name: known[name] if known.get(name) in choices else choices[0] for name, choices in settings.items()
    }
    if not settings or (options.remembered and best == known):
        return best
    best = search(workload, runner, best, settings, options)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(best))
    return best
