"""The project's performance targets, judged on a run's results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bench.entry import Result
from bench.machine import Machine
from bench.workloads import WORKLOADS, Kind

DEFAULT_PEERS = ("eager", "inductor")
FROZEN_PEERS = (*DEFAULT_PEERS, "inductor-frozen", "onnxruntime", "openvino", "llama.cpp")
LOADED_PEERS = ("onnxruntime", "openvino")
# In each mode, for the geometric mean of the speed-ups over each model's fastest peer.
LEAST_MEANS = {"default": 1.25, "frozen": 1.25, "loaded": 1.35, "training": 1.9}
LEAST_SPEED_UPS = {"default": 1, "frozen": 1, "loaded": 1, "training": 1.35}
MEMORY_MEASURES = {"process_peak": "process peak", "working_memory": "working memory"}


@dataclass(frozen=True)
class Verdict:
    workload: str
    quantity: str
    value: float
    relation: str
    bound: float
    met: bool


class Judge:
    """Collects the verdicts on one workload. A target that needs a runner which did not run is left out."""

    def __init__(self, workload: str, results: Sequence[Result]) -> None:
        self.workload = workload
        self.results = {r.runner: r for r in results if r.workload == workload and not r.failure}
        self.verdicts: list[Verdict] = []

    def ran(self, *runners: str) -> bool:
        return all(runner in self.results for runner in runners)

    def at_least(self, bound: float, quantity: str, value: float) -> None:
        self.verdicts.append(Verdict(self.workload, quantity, value, "≥", bound, value >= bound))

    def at_most(self, bound: float, quantity: str, value: float) -> None:
        self.verdicts.append(Verdict(self.workload, quantity, value, "≤", bound, value <= bound))

    def fastest(self, peers: Sequence[str]) -> Result | None:
        """Of those that the workload has, if they all ran."""
        named = [peer for peer in peers if peer in WORKLOADS[self.workload].runners]
        return (
            min(map(self.results.__getitem__, named), key=lambda result: result.median)
            if named and self.ran(*named)
            else None
        )

    def speed_up(self, runner: str, peers: Sequence[str], bound: float) -> None:
        if self.ran(runner) and (best := self.fastest(peers)):
            self.at_least(
                bound, f"{runner}: speed-up over {best.runner}", best.median / self.results[runner].median
            )

    def memory(self, runner: str, peer: str, measures: Iterable[str] = MEMORY_MEASURES) -> None:
        if self.ran(runner, peer):
            for measure in measures:
                ours, theirs = (getattr(self.results[name], measure) for name in (runner, peer))
                self.at_most(1, f"{runner}: {MEMORY_MEASURES[measure]} over {peer}'s", ours / theirs)

    def metric(self, runner: str, name: str, words: str, bound: float) -> None:
        if self.ran(runner):
            self.at_most(bound, f"{runner}: {words}", self.results[runner].metrics[name])


def judge_inference(judge: Judge) -> None:
    judge.speed_up("wick", DEFAULT_PEERS, 1.2)
    judge.speed_up("wick-frozen", FROZEN_PEERS, 1)
    if judge.ran("wick-device", "wick-frozen"):
        device, frozen = judge.results["wick-device"], judge.results["wick-frozen"]
        allowed = 1.05 * frozen.median + 12e-6 * device.metrics["ops_per_step"]
        judge.at_most(1, "wick-device: time over wick-frozen's + 5% + 12 µs an op", device.median / allowed)
    judge.memory("wick", "inductor", ["working_memory"])
    judge.memory("wick-frozen", "inductor-frozen", ["working_memory"])
    judge.metric("wick-device", "compiles", "compiles", 1)
    for runner in ("wick", "wick-frozen", "wick-device"):
        judge.metric(runner, "fallbacks", "fallbacks", 0)


def judge_sequence(judge: Judge) -> None:
    for runner, peers in (
        ("wick", DEFAULT_PEERS),
        ("wick-frozen", FROZEN_PEERS),
        ("wick-device", FROZEN_PEERS),
    ):
        judge.speed_up(runner, peers, 1.1)
        judge.metric(runner, "fallbacks", "fallbacks", 0)


def judge_decoding(judge: Judge, machine: Machine) -> None:
    for runner in filter(judge.ran, ("wick", "wick-frozen", "wick-device")):
        judge.speed_up(runner, ["eager"], 1.5)
        streamed = WORKLOADS[judge.workload].bytes_moved / judge.results[runner].median
        judge.at_least(0.8, f"{runner}: share of the bandwidth", streamed / machine.bytes_per_second)
        judge.metric(runner, "fallbacks", "fallbacks", 0)


def judge_start(judge: Judge) -> None:
    for runner in ("wick", "wick-frozen"):
        judge.metric(runner, "compile_seconds", "Wick's own compile time, s", 0.3)
    if judge.ran("wick-device"):
        judge.at_most(0.5, "wick-device: first result, s", judge.results["wick-device"].first_call)


def judge_cold_start(judge: Judge) -> None:
    if judge.ran("wick-device", "inductor"):
        ours, theirs = (judge.results[runner].first_call for runner in ("wick-device", "inductor"))
        judge.at_least(20, "wick-device: how much sooner its first result is than Inductor's", theirs / ours)


def judge_saved_start(judge: Judge, ours: Mapping[str, float], theirs: Mapping[str, float]) -> None:
    """The figures are those of bench/c/first_result.c, with Wick and with ONNX Runtime."""
    if judge.workload in ("minilm-query", "minilm", "resnet18"):
        judge.at_most(50, "wick-loaded: first result in C, ms", 1e3 * ours["seconds"])
    sooner = theirs["seconds"] / ours["seconds"]
    judge.at_least(3, "wick-loaded: how much sooner its first result is than ONNX Runtime's", sooner)
    allowed = 1.1 * ours["weights"] + ours["arena"]
    judge.at_most(1, "wick-loaded: peak over 1.1 × the weights + the arena", ours["peak"] / allowed)
    added = ours["peak"] - ours["before"]
    judge.at_most(
        1, "wick-loaded: the same, less the program and its inputs before it opens the model", added / allowed
    )


def judge_training(judge: Judge) -> None:
    for runner in ("wick", "wick-device"):
        judge.speed_up(runner, DEFAULT_PEERS, 1.3)
        judge.memory(runner, "eager")
        judge.metric(runner, "fallbacks", "fallbacks", 0)
        judge.metric(runner, "late_compiles", "compiles after the third step", 0)


def judge_encoder(judge: Judge) -> None:
    for runner in ("wick", "wick-fused-random", "wick-device"):
        judge.speed_up(runner, DEFAULT_PEERS, 1.3)
        judge.metric(runner, "fallbacks", "fallbacks", 0)


def judge_attention(judge: Judge, results: Sequence[Result]) -> None:
    shorter = Judge("attention-2048", results)
    for runner in filter(judge.ran, ("wick", "wick-device")):
        judge.metric(runner, "fallbacks", "fallbacks", 0)
        if judge.workload == shorter.workload:
            judge.speed_up(runner, ["eager"], 1.2)
        elif shorter.ran(runner):
            # Twice is linear, and four times quadratic. A tenth is allowed for noise.
            ratio = judge.results[runner].working_memory / max(1, shorter.results[runner].working_memory)
            judge.at_most(2.2, f"{runner}: working memory over that for half as many tokens", ratio)


def judge_gemm(judge: Judge, machine: Machine) -> None:
    for runner in filter(judge.ran, ("wick", "wick-frozen")):
        result = judge.results[runner]
        judge.at_least(
            0.85, f"{runner}: share of the FMA peak", result.flops / result.median / machine.flops_per_second
        )


def judge_device(judge: Judge, results: Sequence[Result]) -> None:
    device = judge.results["wick-device"]
    small_cache = Judge("index-copy-512", results)
    match judge.workload:
        case "chain":
            judge.speed_up("wick-device", ["eager"], 5)
        case "record-op":
            judge.at_most(6, "wick-device: µs an op", device.median * 1e6)
        case "record-view":
            judge.at_most(10, "wick-device: µs a view", device.median * 1e6)
        case "index-copy-51200" if small_cache.ran("wick-device"):
            # The target is "the same time"; a tenth is allowed for noise.
            ratio = device.median / small_cache.results["wick-device"].median
            judge.at_most(1.1, "wick-device: time over that for 512 rows", ratio)


def verdicts(results: Sequence[Result], machine: Machine, cold: bool = True) -> Iterator[Verdict]:
    for name in dict.fromkeys(result.workload for result in results):
        judge = Judge(name, results)
        if name in ("resnet18", "resnet50", "mobilenet_v2"):
            judge_inference(judge)
        if name in ("bert", "gpt2"):
            judge_sequence(judge)
        if WORKLOADS[name].kind is Kind.DECODING:
            judge_decoding(judge, machine)
        if cold and name in ("resnet18", "bert"):
            judge_cold_start(judge)
        if cold and name == "resnet18":
            judge_start(judge)
        if WORKLOADS[name].kind is Kind.TRAINING and name != "train-resnet18":
            judge.memory("wick-device", "eager")
        if name == "train-resnet18":
            judge_training(judge)
        if name == "gated-softmax":
            for runner in ("wick", "wick-device"):
                judge.speed_up(runner, ["inductor"], 1.2)
        if name == "train-encoder":
            judge_encoder(judge)
        if name.startswith("attention"):
            judge_attention(judge, results)
        if name.startswith("gemm"):
            judge_gemm(judge, machine)
        if judge.ran("wick-device"):
            judge_device(judge, results)
        yield from judge.verdicts
