"""`precision="int8"` beside the int8 of ONNX Runtime, and of OpenVINO with NNCF: speed, and the distance from
float32 on real inputs. The peers' quantized files are always kept. With --warm so are Wick's, and the peers'
distances."""

import json
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn

from bench import progress
from bench.entry import SECONDS_PER_TURN, Options
from bench.exported import kept
from bench.process import Worker, WorkerError
from bench.report import duration, table
from bench.suites import Section, accuracy
from bench.suites._int8_models import CROPS_OF_A_PHOTO, MODELS, PASSAGES, PEERS, QUANTIZERS, SATURATES, Model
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


def _distances(title: str, call: Callable[[Tensor], Tensor]) -> dict[str, float]:
    """From eager in float32."""
    model = MODELS[title]
    inputs = model.inputs()
    name = f"int8-{title}-{len(inputs)}.pt"
    reference = kept(name, lambda path: torch.save(_outcome(model, model.build(), inputs), path))
    found, exact = _outcome(model, call, inputs), torch.load(reference)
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


class Session:
    @torch.no_grad()
    def start(self, title: str, runner: str, is_warm: bool) -> Any:
        """Loads the quantized model, and returns its distances."""
        model, quantizer, is_ours = MODELS[title], QUANTIZERS[runner], runner not in PEERS
        name = f"int8-{title}{quantizer.suffix}"
        samples = torch.load(kept(f"int8-{title}-samples.pt", lambda path: torch.save(model.samples(), path)))
        path = kept(name, lambda path: quantizer.write(model, samples, path), is_ours and not is_warm)
        self.call, self.input = quantizer.load(path), samples[0]
        distances = kept(
            f"{name}-{CROPS_OF_A_PHOTO}-{PASSAGES}-{SATURATES}.json",
            lambda path: path.write_text(json.dumps(_distances(title, self.call))),
            is_ours or not is_warm,
        )
        return json.loads(distances.read_text())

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
    styles = {COSINE: ".4f", LOGITS: ".1%", SAME_CLASS: ".1%", PERPLEXITY: "+.1%"}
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
                    runner: process.ask("start", title, runner, options.warm)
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
        f"Against eager in float32, on {PASSAGES} passages of the `accuracy` suite's text or "
        f"{CROPS_OF_A_PHOTO * len(accuracy.PHOTOS)} crops of its photos. The cosine is the mean over "
        "hidden states or over logits, and the logits' error is relative to their standard deviation. "
        "The peers and wick-samples are calibrated on a few passages or crops of the same. The "
        "targets are for wick, which has seen none.",
        table(["Model", "Measure", *QUANTIZERS], distance_rows),
    ]
    return section
