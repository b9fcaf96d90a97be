"""What the benchmark ran on: the processor, its measured limits, and the packages' versions."""

import json
import platform
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PACKAGES = ("torch", "torchvision", "onnxruntime", "openvino", "torch-wick")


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


def has_bfloat16(avx2: bool) -> bool:
    """Whether runners can use a dot product of bfloat16s. Without one they compute in float32."""
    return not avx2 and not {"avx512_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def describe_machine(peak_program: Path, threads: int, avx2: bool) -> Machine:
    """`peak_program` is built from bench/c/peak.c."""
    lines = subprocess.check_output([peak_program, str(threads)], text=True).splitlines()
    versions = {package: metadata.version(package) for package in PACKAGES}
    limits = [Limits(**json.loads(line)) for line in lines]
    return Machine(processor_name(), threads, versions, [x for x in limits if not avx2 or x.isa != "avx512"])
