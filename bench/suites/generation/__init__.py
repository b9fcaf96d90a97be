"""`wick.generate` through its whole loop, beside llama.cpp, CTranslate2 and faster-whisper. Each peer runs
once with each of its settings, and the fastest go on. The converted models are always kept, and take 8 GB."""

import compileall
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from bench import language, progress
from bench.entry import Options
from bench.process import ROOT, Worker, WorkerError
from bench.report import duration, table
from bench.suites import Section
from bench.suites._workers import worker
from bench.suites.generation import listeners, models, writers
from bench.targets import Judge

Runner = tuple[str, str]  # an engine, and one of its settings
Engines = Mapping[str, tuple[type, Sequence[str]]]

WICK: Runner = "wick", ""
WRITERS: Engines = {
    "wick": (writers.Wick, [""]),
    "llama.cpp": (writers.Llama, ["flash attention", "plain attention"]),
    "CTranslate2": (writers.CTranslate2, ["oneDNN", "MKL"]),
}
LISTENERS: Engines = {
    "wick": (listeners.Wick, [""]),
    "faster-whisper": (listeners.FasterWhisper, ["oneDNN", "MKL"]),
}
PRECISIONS = "float32", "int8", "int4"
SHORT, LONG, BATCH, TOKENS = 128, 2048, 8, 17
PACKING_PROMPTS = 32  # After the first, each packs a part of the weights.
LEAST_STREAM, LEAST_BATCH, LEAST_READING, LEAST_SPEECH = 1.15, 1.5, 1.5, 1.3
MOST_FIRST, MOST_COMMAND, MOST_COMPILE = 1.5, 0.3, 0.01  # seconds
_CHECKED_TOKENS = 8


def _prompts(seed: int, length: int, rows: int = 1) -> writers.Prompts:
    """The rows differ in their last token."""
    common = random.Random(seed).choices(range(1000, 20000), k=length - 1)
    return [[*common, 500 + row] for row in range(rows)]


def _step_seconds(times: Sequence[float]) -> float:
    """The first step also reads the prompt."""
    return (times[-1] - times[0]) / (len(times) - 1)


def _contenders(times: Mapping[Runner, Sequence[float]]) -> list[Runner]:
    """Leaves out a setting that both reads and writes at under half the speed of its engine's other."""

    def beats(one: Runner, other: Runner) -> bool:
        pairs = (times[one][0], times[other][0]), (_step_seconds(times[one]), _step_seconds(times[other]))
        return one[0] == other[0] and all(2 * first < second for first, second in pairs)

    return [runner for runner in times if not any(beats(each, runner) for each in times)]


class Suite:
    def __init__(self, options: Options) -> None:
        self._options, self.judge, self._seed = options, Judge("generation", []), 0
        self._workers: dict[Runner, Worker] = {}
        self.writing: list[list[str]] = []
        self.speech: list[list[str]] = []
        self.starting: list[list[str]] = []

    @contextmanager
    def running(self, engines: Engines) -> Iterator[None]:
        with ExitStack() as owner:
            self._workers = {
                (engine, variant): owner.enter_context(
                    worker(session, f"generation_{engine}_{variant}", self._options, warm=True)
                )
                for engine, (session, variants) in engines.items()
                for variant in variants
            }
            yield

    def _race(
        self, trials: Mapping[Runner, float], sample: Callable[[Worker], float], rounds: int
    ) -> dict[Runner, float]:
        """The median seconds of each engine, with the setting that was fastest on trial."""
        best = {runner[0]: runner for runner in sorted(trials, key=trials.__getitem__, reverse=True)}
        samples: dict[Runner, list[float]] = {runner: [] for runner in best.values()}
        for _ in range(max(rounds, 1)):
            for runner, times in samples.items():
                times.append(sample(self._workers[runner]))
        return {runner: median(times) for runner, times in samples.items()}

    def _row(
        self,
        words: list[str],
        seconds: Mapping[Runner, float],
        engines: Engines,
        least: float,
        tokens: int = 0,
    ) -> list[str]:
        peer = min(seconds.keys() - {WICK}, key=seconds.__getitem__)
        speed_up = seconds[peer] / seconds[WICK]
        self.judge.at_least(least, f"{', '.join(words)}: speed-up over {peer[0]}", speed_up)
        cells = dict.fromkeys(engines, "")
        for (engine, variant), each in seconds.items():
            figure = f"{tokens / each:.1f}" if tokens else duration(each)
            cells[engine] = f"{figure} ({variant})" if variant else figure
        row = [*words, *cells.values(), f"{speed_up:.2f}×"]
        progress.say(f"  {'; '.join(filter(None, row))}")
        return row

    def load(self, title: str, precision: str) -> None:
        """CTranslate2 has no int4 on CPUs."""
        self._case = [title, precision]
        self._runners = [each for each in self._workers if precision != "int4" or each[0] != "CTranslate2"]
        for runner in self._runners:
            self._workers[runner].ask("start", title, precision, runner[1])

    def write(self, length: int, rows: int = 1) -> None:
        """Also times reading the prompt, for one row."""
        prompts, rounds = _prompts(0, length, rows), self._options.rounds
        trials = {each: self._workers[each].ask("write", prompts, TOKENS, rows > 1) for each in self._runners}
        self._check({runner: tokens[:_CHECKED_TOKENS] for runner, (_, tokens) in trials.items()})
        self._runners = _contenders({runner: times for runner, (times, _) in trials.items()})
        seconds = self._race(
            {runner: _step_seconds(times) for runner, (times, _) in trials.items()},
            lambda each: _step_seconds(each.ask("write", prompts, TOKENS, True)[0]),
            rounds // 3,
        )
        task = f"{'One stream' if rows == 1 else f'A batch of {rows}'} after {length}"
        least = LEAST_STREAM if rows == 1 else LEAST_BATCH
        self.writing.append(self._row([*self._case, task], seconds, WRITERS, least, rows))
        if rows == 1:
            for _ in range(PACKING_PROMPTS if length == SHORT else 0):
                self._read(self._workers[WICK], length)
            firsts = {runner: times[0] for runner, (times, _) in trials.items()}
            seconds = self._race(
                firsts, lambda each: self._read(each, length), rounds // (3 if length < LONG else 8)
            )
            words = [*self._case, f"Reading {length}"]
            self.writing.append(self._row(words, seconds, WRITERS, LEAST_READING, length))

    def _read(self, process: Worker, length: int) -> float:
        self._seed += 1
        return float(process.ask("write", _prompts(self._seed, length), 1, False)[0][0])

    def _check(self, tokens: Mapping[Runner, list[int]]) -> None:
        if fallbacks := self._workers[WICK].ask("counts")[1]:
            raise WorkerError(f"Wick fell back: {fallbacks}")
        if self._case[1] == "float32" and [*tokens.values()].count(tokens[WICK]) < 2:
            raise WorkerError(f"{self._case[0]}: no peer writes Wick's tokens in float32: {tokens}")

    def _start_figure(self, words: str, seconds: float, most: float) -> None:
        self.judge.at_most(most, f"{words}, s", seconds)
        self.starting.append([words, duration(seconds)])
        progress.say(f"  {': '.join(self.starting[-1])}")

    def start(self) -> None:
        """For a process that has not generated yet."""
        process, compiling = self._workers[WICK], []
        self._start_figure("From a loaded model to its first token", self._read(process, 32), MOST_FIRST)
        process.ask("write", _prompts(0, 32), 3, False)
        for length in 7, 50, 127, 129, 300:
            before = process.ask("counts")[0]
            self._read(process, length)
            compiling.append(process.ask("counts")[0] - before)
        self._start_figure("The longest compile for a new length", max(compiling), MOST_COMPILE)

    def command(self) -> None:
        wick, path = [sys.executable, "-m", "wick"], self._options.directory / "cache/generation.wick"
        if not (self._options.warm and path.exists()):
            _succeed(
                subprocess.run(
                    [*wick, "export", language.SMOLLM, path, "--weights=int4"], capture_output=True
                )
            )
        words: list[str | Path] = [*wick, "generate", path, "Why is the sky blue?", "--max-new-tokens=1"]

        def first_text() -> float:
            start = time.perf_counter()
            with subprocess.Popen(
                [*words, f"--threads={self._options.threads}"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
            ) as process:
                assert process.stdout
                process.stdout.read(1)
                seconds, (_, errors) = time.perf_counter() - start, process.communicate()
            _succeed(subprocess.CompletedProcess(words, process.returncode, stderr=errors))
            return seconds

        seconds = median(first_text() for _ in range(5))
        self._start_figure(
            "From starting `wick generate`, in int4, to its first token", seconds, MOST_COMMAND
        )

    def listen(self, precision: str) -> None:
        for (_, variant), process in self._workers.items():
            process.ask("start", precision, variant)
            process.ask("listen")
        trials = {runner: process.ask("listen") for runner, process in self._workers.items()}
        seconds = self._race(
            {runner: each for runner, (each, _) in trials.items()},
            lambda each: each.ask("listen")[0],
            self._options.rounds // 3,
        )
        texts = {trials[runner][1] for runner in seconds}
        self.judge.at_most(1, f"{models.WHISPER}, {precision}: different texts", len(texts))
        self.speech.append(self._row([models.WHISPER, precision], seconds, LISTENERS, LEAST_SPEECH))
        if len(texts) > 1 and precision == "float32":
            raise WorkerError(f"Whisper's texts differ in float32: {texts}")


def _succeed(done: subprocess.CompletedProcess[Any]) -> None:
    if done.returncode:
        raise WorkerError(f"the wick command failed: {done.stderr.decode()[-200:]}")


def _measure(suite: Suite) -> None:
    compileall.compile_dir(ROOT / "python/wick", quiet=2)  # as pip does
    with suite.running(WRITERS):
        for title in models.SMALL, models.LARGE:
            for precision in PRECISIONS:
                suite.load(title, precision)
                if not suite.starting:
                    suite.start()
                suite.write(SHORT)
                suite.write(SHORT, BATCH)
                if title == models.SMALL:
                    suite.write(LONG)
                if (title, precision) == (models.SMALL, "int8"):  # Its prompts take long to read.
                    suite.write(LONG, BATCH)
    suite.command()
    with suite.running(LISTENERS):
        for precision in PRECISIONS[:2]:
            suite.listen(precision)


def run(options: Options) -> Section:
    suite = Suite(options)
    section = Section("Generating text and transcribing speech (`generation`)", verdicts=suite.judge.verdicts)
    try:
        _measure(suite)
    except (WorkerError, OSError) as error:
        section.failure = str(error)
    section.blocks += [
        "Tokens a second with a greedy search, each handed to Python as it comes. In float32 every cache is "
        "float32. Otherwise Wick's and llama.cpp's are float16, and llama.cpp has Q8_0 or Q4_0 weights. "
        f"{models.LARGE} has random weights.",
        table(["Model", "Weights", "Task", *WRITERS, "Over the faster peer"], suite.writing),
        "From the samples of a 30-second recording to their text.",
        table(["Model", "Precision", *LISTENERS, "Over the peer"], suite.speech),
        f"Starting, with {models.SMALL}.",
        table(["What", "Time"], suite.starting),
    ]
    return section
