"""What the benchmark ran on: the processor, its measured limits, and the packages' versions."""

import json
import platform
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PACKAGES = ("torch", "torchvision", "onnxruntime", "torch-wick")


@dataclass(frozen=True)
class Limits:
    isa: str
    threads: int
    flops_per_second: float
    bytes_per_second: float


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    versions: dict[str, str]
    limits: list[Limits]

    @property
    def flops_per_second(self) -> float:
        return max(limit.flops_per_second for limit in self.limits)

    @property
    def bytes_per_second(self) -> float:
        return max(limit.bytes_per_second for limit in self.limits)


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def describe_machine(peak_program: Path, threads: int) -> Machine:
    """`peak_program` is built from bench/c/peak.c."""
    lines = subprocess.check_output([peak_program, str(threads)], text=True).splitlines()
    versions = {package: metadata.version(package) for package in PACKAGES}
    return Machine(processor_name(), threads, versions, [Limits(**json.loads(line)) for line in lines])
