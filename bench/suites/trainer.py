"""Transformers' Trainer on both front ends, beside eager."""

from contextlib import ExitStack
from statistics import median

from bench.entry import Options
from bench.process import WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.suites._fine_tuning import BATCH, LENGTH, FineTuning
from bench.suites._workers import worker
from bench.targets import Judge

RUNNERS = ("eager", "wick", "wick-device")
STEPS_IN_A_TURN = 3


def measure(options: Options, section: Section) -> None:
    judge = Judge("trainer", [])
    with ExitStack() as owner:
        workers = {
            name: owner.enter_context(worker(FineTuning, f"trainer_{name}", options)) for name in RUNNERS
        }
        samples: dict[str, list[float]] = {name: [] for name in RUNNERS}
        for name, process in workers.items():
            process.ask("start", name)
        for _ in range(max(1, options.rounds // STEPS_IN_A_TURN)):
            for name, process in workers.items():
                samples[name] += process.ask("step_seconds", STEPS_IN_A_TURN)
        rows = []
        for name, process in workers.items():
            speed_up = median(samples["eager"]) / median(samples[name])
            rows.append(
                [
                    name,
                    duration(median(samples[name])),
                    f"{speed_up:.2f}×",
                    str(process.ask("peak_bytes") >> 20),
                ]
            )
            if name != "eager":
                judge.at_least(1.3, f"{name}: speed-up over eager", speed_up)
                if not process.ask("resumes_exactly"):
                    section.failure = f"{name}: a resumed run ends with other weights"
    section.verdicts += judge.verdicts
    section.blocks.append(table(["Runner", "A step", "Speed-up", "Peak MiB"], rows))


def run(options: Options) -> Section:
    section = Section("Fine-tuning DistilBERT with `Trainer` (`trainer`)")
    section.blocks.append(
        f"{BATCH} padded texts of {LENGTH} tokens, with Trainer's defaults: dropout, clipping and fused "
        "AdamW. A run that resumes from a checkpoint must end with the bits of an uninterrupted one."
    )
    try:
        measure(options, section)
    except WorkerError as error:
        section.failure = str(error)
    return section
