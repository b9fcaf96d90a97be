"""Finds a runner's fastest settings, by changing one at a time and then combining the changes that helped."""

import json
from contextlib import ExitStack
from itertools import takewhile

from bench import progress
from bench.entry import Entry, Options, Result, run_round, start_together, working
from bench.memory import allocator_environment
from bench.runners import RUNNERS, Settings, Variant
from bench.workloads import Workload

ROUNDS = 5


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


def race(workload: Workload, runner: str, variants: list[Variant], options: Options) -> list[Variant]:
    """Times the variants against each other, and returns those that work, fastest first."""
    progress.say(f"  {runner}: trying {len(variants)} variants")
    with ExitStack() as owner:
        entries = [
            Entry(Result(workload.name, runner, variant), options, True, owner) for variant in variants
        ]
        start_together(entries, owner)
        for number in range(ROUNDS):
            run_round(entries, number)
    for result in (entry.result for entry in entries):
        outcome = result.failure or f"{result.median * 1e3:.3f} ms"
        progress.say(f"    {', '.join(result.variant.values())}: {outcome}")
    return [entry.result.variant for entry in sorted(working(entries), key=lambda entry: entry.result.median)]


def search(workload: Workload, runner: str, start: Variant, settings: Settings, options: Options) -> Variant:
    ranking = race(workload, runner, [start, *neighbours(start, settings)], options)
    if not ranking:
        return start
    combined = dict(start)
    for variant in reversed(list(takewhile(lambda variant: variant != start, ranking))):
        combined.update(variant.items() - start.items())
    if combined != ranking[0]:
        ranking = race(workload, runner, [ranking[0], combined], options) or ranking
    return ranking[0]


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
