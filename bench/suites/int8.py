"""`precision="int8"` beside the int8 of ONNX Runtime, and of OpenVINO with NNCF: speed, and the distance from
float32 on real inputs. The peers' quantized files are always kept, and Wick's with --warm."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn

from bench import progress
from bench.entry import SECONDS_PER_TURN, Options
from bench.exported import kept
from bench.process import Worker, WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.suites._int8_models import CALIBRATION_STEP, MODELS, PEERS, QUANTIZERS, Model
from bench.suites._workers import worker
from bench.targets import Judge

LEAST_MEAN, LEAST_SPEED_UP, LEAST_COSINE = 1.2, 0.95, 0.99
# A model whose results are further from float32 than this is broken, and not merely rough.
FAILING_COSINE, FAILING_PERPLEXITY = 0.9, 0.1
COSINE, SAME_CLASS, PERPLEXITY = "cosine", "same class", "change in perplexity"
LOGITS = "logits' error"


def _outcome(model: Model, call: Callable[[Tensor], Tensor], inputs: list[Tensor]) -> Tensor:
    """A decoder's losses, or else the outputs."""
    if model.kind == "decoder":
        return torch.stack([nn.functional.cross_entropy(call(ids)[0, :-1], ids[0, 1:]) for ids in inputs])
    return torch.cat([call(x).clone() for x in inputs])


def reference(title: str) -> list[Any]:
    """The model's inputs, and their outcome in float32."""

    def write(path: Path) -> None:
        inputs = MODELS[title].inputs()
        torch.save([inputs, _outcome(MODELS[title], MODELS[title].build(), inputs)], path)

    return [*torch.load(kept(f"int8-{title}.pt", write))]


class Session:
    @torch.no_grad()
    def start(self, title: str, runner: str, is_stale: bool) -> dict[str, float]:
        """Loads the quantized model, and returns its distances from eager in float32."""
        model, quantizer = MODELS[title], QUANTIZERS[runner]
        inputs, exact = reference(title)
        samples = inputs[::CALIBRATION_STEP]
        path = kept(
            f"int8-{title}{quantizer.suffix}", lambda path: quantizer.write(model, samples, path), is_stale
        )
        self.call, self.input = quantizer.load(path), inputs[0]
        found = _outcome(model, self.call, inputs)
        if model.kind == "decoder":
            return {PERPLEXITY: math.exp(found.mean() - exact.mean()) - 1}
        cosine = {COSINE: float(torch.cosine_similarity(found, exact, -1).mean())}
        if model.kind == "encoder":
            return cosine
        # What all of a photo's logits share says nothing, and would hide the errors.
        errors, sizes = (each.std(1) for each in (found - exact, exact))
        return cosine | {
            LOGITS: float(errors.norm() / sizes.norm()),
            SAME_CLASS: float((found.argmax(1) == exact.argmax(1)).float().mean()),
        }

    def sample(self) -> list[float]:
        """The first call refills the caches and wakes the threads."""
        self.call(self.input)
        times = [time.perf_counter()]
        while times[-1] < times[0] + SECONDS_PER_TURN:
            self.call(self.input)
            times.append(time.perf_counter())
        return [end - start for start, end in pairwise(times)]


def _seconds(workers: dict[str, Worker], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {runner: [] for runner in workers}
    for _ in range(rounds):
        for runner, process in workers.items():
            samples[runner] += process.ask("sample")
    return {runner: median(times) for runner, times in samples.items()}


def _words(distances: dict[str, float]) -> str:
    styles = {COSINE: ".4f", LOGITS: ".1%", SAME_CLASS: ".0%", PERPLEXITY: "+.1%"}
    return ", ".join(format(value, styles[measure]) for measure, value in distances.items())


def _judge_distances(judge: Judge, title: str, ours: dict[str, float], theirs: dict[str, float]) -> None:
    for measure, value in ours.items():
        quantity = f"{title}: {measure}, against the faster peer's"
        if measure in (PERPLEXITY, LOGITS):
            judge.at_most(abs(theirs[measure]), quantity, abs(value))
        else:
            judge.at_least(max(theirs[measure], LEAST_COSINE * (measure == COSINE)), quantity, value)
    if not (ours.get(COSINE, 1) >= FAILING_COSINE and ours.get(PERPLEXITY, 0) <= FAILING_PERPLEXITY):
        raise WorkerError(f"{title}: Wick's results are wrong ({_words(ours)})")


def run(options: Options) -> Section:
    judge, speed_ups, time_rows, distance_rows = Judge("int8", []), [], [], []
    section = Section("Int8 beside the peers' (`int8`)", verdicts=judge.verdicts)
    try:
        with ExitStack() as owner:
            workers = {
                runner: owner.enter_context(worker(Session, f"int8_{runner}", options, warm=True))
                for runner in QUANTIZERS
            }
            for title in MODELS:
                progress.say(f"  {title}")
                distances = {
                    runner: process.ask("start", title, runner, runner not in PEERS and not options.warm)
                    for runner, process in workers.items()
                }
                seconds = _seconds(workers, options.rounds)
                peer = min(PEERS, key=seconds.__getitem__)
                speed_ups.append(seconds[peer] / seconds["wick"])
                time_rows.append([title, *map(duration, seconds.values()), f"{speed_ups[-1]:.2f}×"])
                distance_rows.append([title, ", ".join(distances[peer]), *map(_words, distances.values())])
                judge.at_least(LEAST_SPEED_UP, f"{title}: speed-up over {peer}", speed_ups[-1])
                _judge_distances(judge, title, distances["wick"], distances[peer])
        judge.at_least(LEAST_MEAN, "the speed-ups' geometric mean", geometric_mean(speed_ups))
    except WorkerError as error:
        section.failure = str(error)
    section.blocks += [
        "Saved models, on one photo, on 128 tokens, or for MiniLM on 8×32 tokens.",
        table(["Model", *QUANTIZERS, "Over the faster peer"], time_rows),
        "Against eager in float32, on the `accuracy` suite's text and photos. The cosine is the mean over "
        "hidden states or over logits, and the logits' error is relative to their standard deviation. "
        f"The peers and wick-samples are calibrated on one in {CALIBRATION_STEP} of these inputs. The "
        "targets are for wick, which has seen none.",
        table(["Model", "Measure", *QUANTIZERS], distance_rows),
    ]
    return section
