"""Where Wick stands among its peers over all models: the ratios, their means, and the targets on those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from bench.entry import Result
from bench.targets import (
    DEFAULT_PEERS,
    FROZEN_PEERS,
    LEAST_MEANS,
    LEAST_SPEED_UPS,
    LOADED_PEERS,
    Judge,
    Verdict,
)
from bench.workloads import WORKLOADS, Kind

# Each mode's runners, of which the fastest counts, and its peers.
MODES = {
    "default": (("wick",), DEFAULT_PEERS),
    "frozen": (("wick-frozen",), FROZEN_PEERS),
    "loaded": (("wick-loaded",), LOADED_PEERS),
    "training": (("wick", "wick-fused-random", "wick-device", "wick-replay"), DEFAULT_PEERS),
}
MEMORY_PEERS = {"wick": "inductor", "wick-frozen": "inductor-frozen", "wick-device": "inductor-frozen"}
# How much faster than Wick's own float32 each of these is to be.
LEAST_GAINS = {"wick-bf16": 1.6, "wick-int8": 2.5}


@dataclass(frozen=True)
class Standing:
    workload: str
    mode: str
    peer: str  # the fastest
    ratio: float


def _judges(results: Sequence[Result]) -> list[Judge]:
    names = dict.fromkeys(result.workload for result in results)
    return [Judge(name, results) for name in names if WORKLOADS[name].is_model]


def standings(results: Sequence[Result]) -> Iterator[Standing]:
    """A workload has none in a mode unless all the peers that it names gave a right result."""
    for judge in _judges(results):
        trains = WORKLOADS[judge.workload].kind is Kind.TRAINING
        for mode, (runners, peers) in MODES.items():
            ours = [judge.results[runner].median for runner in runners if judge.ran(runner)]
            if trains == (mode == "training") and ours and (best := judge.fastest(peers)):
                yield Standing(judge.workload, mode, best.runner, best.median / min(ours))


def means(all_standings: Sequence[Standing]) -> dict[str, float]:
    ratios = {mode: [each.ratio for each in all_standings if each.mode == mode] for mode in MODES}
    return {mode: geometric_mean(found) for mode, found in ratios.items() if found}


def verdicts(results: Sequence[Result]) -> Iterator[Verdict]:
    found, overall = list(standings(results)), Judge("all models", [])
    for mode, mean in means(found).items():
        own = [each for each in found if each.mode == mode]
        worst = min(own, key=lambda each: each.ratio)
        overall.at_least(LEAST_MEANS[mode], f"{mode}: geometric mean of {len(own)} speed-ups", mean)
        overall.at_least(LEAST_SPEED_UPS[mode], f"{mode}: the least, on {worst.workload}", worst.ratio)
    yield from overall.verdicts
    for judge in _judges(results):
        for runner, peer in MEMORY_PEERS.items():
            peer = peer if peer in WORKLOADS[judge.workload].runners else "inductor"
            judge.memory(runner, peer, ["process_peak"])
        for runner, gain in LEAST_GAINS.items():
            judge.speed_up(runner, ["wick-frozen"], gain)
        yield from judge.verdicts
