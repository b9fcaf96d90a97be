"""A run's results as Markdown and as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import groupby

from bench import standings
from bench.entry import Options, Result
from bench.machine import Machine
from bench.suites import Section
from bench.targets import Verdict, verdicts
from bench.workloads import WORKLOADS


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Pads the columns, so that the table reads well in a terminal too."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{1 if seconds * scale >= 100 else 2}f} {unit}"


def share_of_peak(result: Result, machine: Machine) -> str:
    workload = WORKLOADS[result.workload]
    if result.runner.endswith(("int8", "int4")):
        return ""
    if workload.threads == 1:
        machine = replace(machine, limits=[limit for limit in machine.limits if limit.threads == 1])
    if workload.bytes_moved:
        return f"{workload.bytes_moved / result.median / machine.bytes_per_second:.0%} of bandwidth"
    if result.flops:
        return f"{result.flops / result.median / machine.flops_per_second:.0%} of FMA"
    return ""


def result_row(result: Result, eager: Result | None, machine: Machine) -> dict[str, str]:
    return {
        "Runner": result.runner,
        "Median": duration(result.median),
        "Spread": f"{result.spread:.1%}",
        "× eager": f"{eager.median / result.median:.2f}" if eager else "",
        "Share": share_of_peak(result, machine),
        "First call": duration(result.first_call),
        "Peak MiB": f"{result.process_peak / 2**20:.0f}",
        "Working MiB": f"{result.working_memory / 2**20:.0f}",
        "Error": f"{max(result.errors.values()):.0e}",
        "Settings": ", ".join(f"{name} {choice}" for name, choice in result.variant.items()),
    }


def workload_section(name: str, results: Sequence[Result], machine: Machine) -> Iterable[str]:
    workload = WORKLOADS[name]
    yield f"### {workload.title} (`{name}`)"
    yield f"Times are for {workload.kind.value}. {workload.note}".rstrip()
    measured = [result for result in results if not result.failure]
    eager = next((result for result in measured if result.runner == "eager"), None)
    if rows := [result_row(result, eager, machine) for result in measured]:
        header = [column for column in rows[0] if any(row[column] for row in rows)]
        yield table(header, ([row[column] for column in header] for row in rows))
    yield from (f"**{result.runner} failed**: {result.failure}" for result in results if result.failure)


def machine_section(machine: Machine, options: Options) -> Iterable[str]:
    versions = ", ".join(f"{package} {version}" for package, version in machine.versions.items())
    caches = "warm caches, so they are not cold starts" if options.warm else "cold caches"
    yield "### Machine"
    yield f"{machine.processor}, {machine.threads} threads; {versions}."
    yield f"{options.rounds} rounds. First calls had {caches}."
    yield table(
        ["ISA", "Threads", "FMA peak, GFLOP/s", "Read bandwidth, GB/s"],
        (
            [
                row.isa,
                str(row.threads),
                f"{row.flops_per_second / 1e9:.1f}",
                f"{row.bytes_per_second / 1e9:.1f}",
            ]
            for row in machine.limits
        ),
    )


def standings_section(results: Sequence[Result]) -> Iterable[str]:
    found = list(standings.standings(results))
    cells = {(each.workload, each.mode): f"{each.ratio:.2f} ({each.peer})" for each in found}
    rows = [
        [WORKLOADS[name].title, *(cells.get((name, mode), "") for mode in standings.MODES)]
        for name in dict.fromkeys(each.workload for each in found)
    ]
    means = {mode: f"**{mean:.2f}**" for mode, mean in standings.means(found).items()}
    if rows:
        yield "### Speed-up over the fastest peer"
        last = ["**Geometric mean**", *(means.get(mode, "") for mode in standings.MODES)]
        yield table(["Workload", *map(str.capitalize, standings.MODES)], [*rows, last])


def all_verdicts(
    results: Sequence[Result], sections: Sequence[Section], machine: Machine, options: Options
) -> list[Verdict]:
    return [
        *standings.verdicts(results),
        *verdicts(results, machine, cold=not options.warm),
        *(verdict for section in sections for verdict in section.verdicts),
    ]


def as_markdown(
    results: Sequence[Result], sections: Sequence[Section], machine: Machine, options: Options
) -> str:
    blocks = [*machine_section(machine, options), *standings_section(results)]
    for name, group in groupby(results, key=lambda result: result.workload):
        blocks += workload_section(name, list(group), machine)
    for section in sections:
        blocks += [f"### {section.title}", *section.blocks]
        if section.failure:
            blocks.append(f"**Failed:** {section.failure}")
    rows = [
        [
            v.workload,
            v.quantity,
            f"{v.value:.3g}",
            f"{v.relation} {v.bound:g}",
            "met" if v.met else "**missed**",
        ]
        for v in all_verdicts(results, sections, machine, options)
    ]
    if rows:
        blocks += ["### Targets", table(["Workload", "Quantity", "Measured", "Target", "Verdict"], rows)]
    return "\n\n".join(blocks) + "\n"


def as_json(
    results: Sequence[Result], sections: Sequence[Section], machine: Machine, options: Options
) -> str:
    def summary(result: Result) -> dict[str, object]:
        statistics = {"median": result.median, "spread": result.spread} if result.samples else {}
        return {**asdict(result), **statistics, "samples": len(result.samples)}

    run = {
        "machine": asdict(machine),
        "rounds": options.rounds,
        "warm": options.warm,
        "results": [summary(result) for result in results],
        "targets": [asdict(verdict) for verdict in all_verdicts(results, sections, machine, options)],
    }
    return json.dumps(run, indent=1) + "\n"
