"""What the saved trials say: which kernels lose the most time against their limits."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.report import table

# A kernel is slow if it takes more than this share of a step, and runs under this share of its limit.
LEAST_SHARE, LEAST_EFFICIENCY = 0.03, 0.35
LISTED = 30
HELD_OUT_FOLDER = "held-out"  # beside the drawn models' files

Trials = dict[str, dict[str, Any]]  # by model and mode


@dataclass(frozen=True)
class Kernel:
    """All steps of one name, which includes the shapes, in one trial."""

    trial: str
    name: str
    share: float  # of the time in kernels
    efficiency: float  # against the nearer of the two limits

    @property
    def kind(self) -> str:
        """The name without sizes and epilogues, but for a convolution's window."""
        window = re.fullmatch(r"conv\S* \[[\d,]+\] \[\d+,(\d+),(\d+),(\d+)\]", self.name)
        kind = re.sub(r"\+\S+| \[[\d,]*\]", "", self.name)
        if not window or "weight" in kind:
            return kind[:70]
        return f"{kind} {window[2]}×{window[3]}" + (f", {window[1]} a group" if int(window[1]) <= 4 else "")


def load(folder: Path) -> Trials:
    paths = sorted(folder.glob("*.*.json"))
    return {path.stem.replace(".", ", "): json.loads(path.read_text()) for path in paths}


def kernels(trials: Trials) -> Iterator[Kernel]:
    for trial, found in trials.items():
        whole = sum(seconds for seconds, *_ in found.get("kernels", {}).values())
        for name, (seconds, flops, moved, _) in found.get("kernels", {}).items():
            least = max(flops / found["limits"][0], moved / found["limits"][1])
            yield Kernel(trial, name, seconds / whole, least / max(seconds, 1e-9))


def slow_kernels(trials: Trials) -> list[Kernel]:
    slow = (
        each for each in kernels(trials) if each.share > LEAST_SHARE and each.efficiency < LEAST_EFFICIENCY
    )
    return sorted(slow, key=lambda each: -each.share)


def slower_than_eager(trials: Trials) -> dict[str, float]:
    ratios = {trial: found["eager"] / found["seconds"] for trial, found in trials.items() if "eager" in found}
    return {trial: ratio for trial, ratio in ratios.items() if ratio < 1}


def failures(trials: Trials) -> list[str]:
    return [f"{trial}: {found['failure']}" for trial, found in trials.items() if found["failure"]]


def report(trials: Trials) -> list[str]:
    losses: dict[str, Counter[str]] = {}
    for each in kernels(trials):
        lost = each.share * max(0, 1 - each.efficiency / LEAST_EFFICIENCY)
        losses.setdefault(each.kind, Counter())[each.trial] += lost  # type: ignore[assignment]
    ranked = sorted(losses.items(), key=lambda item: -item[1].total())[:LISTED]
    fallbacks = [
        [trial, ", ".join(found["fallbacks"])] for trial, found in trials.items() if found.get("fallbacks")
    ]
    return [
        f"Time lost against {LEAST_EFFICIENCY:.0%} of the limit, as shares of a step, "
        f"summed over {len(trials)} steps:",
        table(
            ["Kernel", "Lost", "Mostly in"],
            ([kind, f"{lost.total():.0%}", lost.most_common(1)[0][0]] for kind, lost in ranked),
        ),
        table(
            ["Step", "Slow kernel", "Share", "Of its limit"],
            ([k.trial, k.name[:110], f"{k.share:.0%}", f"{k.efficiency:.0%}"] for k in slow_kernels(trials)),
        ),
        table(["Step", "Fallbacks"], fallbacks),
        table(
            ["Step", "Speed against eager"],
            ([trial, f"{ratio:.2f}×"] for trial, ratio in slower_than_eager(trials).items()),
        ),
        *failures(trials),
    ]


def load_times(folder: Path) -> dict[str, dict[str, float]]:
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def leads(times: dict[str, dict[str, float]]) -> dict[str, float]:
    """Wick's speed over that of the faster peer, for the models that a peer runs."""
    return {
        name: min(seconds for runner, seconds in each.items() if runner != "wick") / each["wick"]
        for name, each in times.items()
        if len(each) > 1
    }


def standings(times: dict[str, dict[str, float]]) -> str:
    runners, ratios = ("wick", "onnxruntime", "openvino"), leads(times)
    rows = [
        [
            name,
            *(f"{1e3 * times[name][each]:.1f}" if each in times[name] else "" for each in runners),
            f"{lead:.2f}×",
        ]
        for name, lead in sorted(ratios.items(), key=lambda item: item[1])
    ]
    rows.append(["Geometric mean", "", "", "", f"{geometric_mean(ratios.values()):.2f}×"])
    return table(["Model", "Wick (ms)", "ONNX Runtime", "OpenVINO", "Against the faster"], rows)
