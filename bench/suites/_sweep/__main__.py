"""Runs a part of the sweep. Each model's results are saved in the folder, and the report covers them all."""

import argparse
import importlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch

import wick
from bench.suites._sweep import peers, ranking
from bench.suites._sweep.architectures import ARCHITECTURES, HELD_OUT
from bench.suites._sweep.trial import TOLERANCES, trial
from wick import _native


def prepare_to_fork(*libraries: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for library in ("torchvision", "timm", "transformers.modeling_utils", *libraries):
        importlib.import_module(library)


def in_a_fork(name: str, work: Callable[[], None]) -> int:
    """Its exit status. A fork has the libraries imported, and cannot harm the next model."""
    if child := os.fork():
        _, status, usage = os.wait4(child, 0)
        print(f"{name}: {usage.ru_utime + usage.ru_stime:.1f} s of CPU", file=sys.stderr)
        return os.waitstatus_to_exitcode(status)
    try:
        work()
    except BaseException:
        traceback.print_exc(limit=-3)
        os._exit(1)
    os._exit(0)


def profile(folder: Path, names: list[str], modes: list[str]) -> None:
    prepare_to_fork()
    torch.ones(1, device=wick.device()).add(1).item()
    limits = _native.measure_limits(1)

    def run(name: str) -> None:
        for mode, found in trial(ARCHITECTURES[name], modes).items():
            (folder / f"{name}.{mode}.json").write_text(json.dumps({**found, "limits": limits}))

    for name in names:
        if status := in_a_fork(name, partial(run, name)):
            failure = {"failure": f"the process ended with status {status}"}
            (folder / f"{name}.{modes[0]}.json").write_text(json.dumps(failure))


def export(folder: Path, names: list[str], count: int) -> None:
    """The first `count` that all exporters take."""
    folder.mkdir(exist_ok=True)
    for name in names:
        if count and (
            peers.is_exported(name, folder) or not in_a_fork(name, partial(peers.export, name, folder))
        ):
            count -= 1


def compare(folder: Path, names: list[str], count: int, rounds: int) -> None:
    exported = [name for name in names if peers.is_exported(name, folder)][:count]
    for name in exported:
        (folder / f"{name}.json").write_text(json.dumps(peers.measure(name, folder, rounds)))
    if exported:
        print(ranking.standings(ranking.load_times(folder)), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.suites._sweep", description=__doc__)
    parser.add_argument("action", choices=["profile", "export", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=["*"], help="names or glob patterns")
    parser.add_argument("--mode", choices=list(TOLERANCES), help="for profile; default: both")
    parser.add_argument(
        "--seed", type=int, default=peers.SEED, help="draws the models for export and compare"
    )
    parser.add_argument("--rounds", type=int, default=5, help="for compare")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for compare")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)

    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if any(fnmatch(name, each) for each in given.models)]

    names = chosen(peers.shuffled(given.seed))
    draws = [
        (given.folder, names, peers.DRAWN),
        (given.folder / ranking.HELD_OUT_FOLDER, chosen(HELD_OUT), len(HELD_OUT)),
    ]
    if given.action == "profile":
        profile(given.folder, names, [given.mode] if given.mode else list(TOLERANCES))
        print(*ranking.report(ranking.load(given.folder)), sep="\n\n")
    elif given.action == "export":
        prepare_to_fork("torch.onnx", "torch._dynamo", "wick._export")
        for draw in draws:
            export(*draw)
    else:
        torch.set_num_threads(given.threads)
        for draw in draws:
            compare(*draw, given.rounds)


main()
