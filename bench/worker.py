"""The process that holds one runner with one workload, and answers the parent's requests."""

import importlib
import pkgutil
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench import memory
from bench.runners import RUNNERS, Variant
from bench.steps import Training, make_step
from bench.workloads import WORKLOADS, Built, Kind

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO would report its import.


class Session:
    """Each public method is a request."""

    def start(self, workload: str, runner: str, variant: Variant, threads: int) -> float:
        """Sets the runner up and warms it. Returns the seconds from a plain model to its first result."""
        torch.set_num_threads(threads)
        self.workload = WORKLOADS[workload]
        for module in RUNNERS[runner].modules:
            importlib.import_module(module)
        model, inputs = self._build()
        memory.reset_peak()
        self.bytes_before = memory.peak_data_bytes()

        start = time.perf_counter()
        self.step = make_step(self.workload.kind, RUNNERS[runner].set_up(variant), variant, model, inputs)
        self.step.seconds()
        first_call = time.perf_counter() - start

        for _ in range(RUNNERS[runner].warm_up_steps - 1):
            self.step.seconds()
        self.warm_counters = self._counters()
        return first_call

    def sample(self, seconds: float) -> list[float]:
        """Times steps for that long, after one that refills the caches and wakes the threads."""
        self.step.seconds()
        end = time.perf_counter() + seconds
        samples = [self.step.seconds()]
        while time.perf_counter() < end:
            samples.append(self.step.seconds())
        return samples

    def memory(self) -> tuple[int, int]:
        """The process's peak so far, and what steady steps need beyond the plain model and its inputs."""
        process_peak = memory.peak_bytes()
        memory.reset_peak()
        for _ in range(2):
            self.step.seconds()
        return process_peak, max(0, memory.peak_data_bytes() - self.bytes_before)

    def metrics(self) -> dict[str, float]:
        """What Wick says of itself; nothing for a peer."""
        if not self.warm_counters:
            return {}
        from wick import metrics

        before = metrics.counters()
        self.step.seconds()
        after = metrics.counters()
        return {
            "compiles": after["compiles"],
            "late_compiles": after["compiles"] - self.warm_counters["compiles"],
            "compile_seconds": metrics.timers()["compile"],
            "fallbacks": sum(metrics.fallbacks().values()),
            "ops_per_step": after.get("recorded_ops", 0) - before.get("recorded_ops", 0),
        }

    def results(self) -> dict[str, Any]:
        if isinstance(self.step, Training):
            self.step.restart(self._build()[0])
        return {name: tensor.numpy() for name, tensor in self.step.results().items()}

    def flops(self) -> int:
        """Two for each multiply-add of direct convolutions and matmuls; backward counts as two forwards."""
        model, inputs = self._build()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(*inputs)
        return int(counter.get_total_flops()) * (3 if self.workload.kind is Kind.TRAINING else 1)

    def _build(self) -> Built:
        torch.manual_seed(0)
        return self.workload.build()

    @staticmethod
    def _counters() -> dict[str, int]:
        return importlib.import_module("wick.metrics").counters() if "wick" in sys.modules else {}


def serve(connection: Connection, session: object) -> None:
    while True:
        try:
            request, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(session, request)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), pkgutil.resolve_name(sys.argv[2])() if sys.argv[2] else Session())
