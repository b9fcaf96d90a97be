"""Compares two versions of Wick: the result bits and the schedules of models and of random programs.

A version is a built tree, a file that --save wrote, or a commit, which is built in a temporary folder. Both
run this tree's cases. The exit status is 1 if bits differ, and with --schedules also if a schedule does.
"""

import argparse
import difflib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MOST_CASES_SHOWN, MOST_LINES_SHOWN = 20, 12

# By name, as fingerprints.py prints them.
Cases = dict[str, Any]


def build(commit: str, tree: Path) -> None:
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        sys.exit(f"compare: {commit} is no file, folder or commit")
    print(f"Building {commit}", file=sys.stderr)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
    for arguments in (
        ["-S", ".", "-B", "build/release", "-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"],
        ["--build", "build/release", "--target", "_native", "--parallel", str(os.cpu_count())],
        ["--install", "build/release", "--component", "python", "--prefix", "python"],
    ):
        step = subprocess.run(["cmake", *arguments], cwd=tree, capture_output=True, text=True)
        if step.returncode:
            sys.exit(f"compare: {commit} does not build\n{step.stdout[-2000:]}{step.stderr[-2000:]}")


def run_cases(tree: Path, options: argparse.Namespace) -> str:
    if not any((tree / "python/wick").glob("_native*.so")):
        sys.exit(f"compare: {tree} is no built tree; run `make build` there")
    path = os.pathsep.join(map(str, (tree.resolve() / "python", ROOT, ROOT / "tests")))
    settings = {
        "PYTHONPATH": path,
        "PYTHONHASHSEED": "0",
        "WICK_DEBUG": "times",
        "OMP_WAIT_POLICY": "passive",
    }
    command = [sys.executable, str(ROOT / "scripts/fingerprints.py"), f"--only={options.only}"]
    command += ["--quick"] * options.quick
    run = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        last = list(parse(run.stdout))[-1:] or ["its start"]
        sys.exit(f"compare: the run in {tree} ended with status {run.returncode} after {last[0]}")
    return run.stdout


def dump(version: str, options: argparse.Namespace) -> str:
    if Path(version).is_file():
        return Path(version).read_text()
    if Path(version).is_dir():
        return run_cases(Path(version), options)
    with tempfile.TemporaryDirectory() as tree:
        build(version, Path(tree))
        return run_cases(Path(tree), options)


def parse(text: str) -> Cases:
    return {case["name"]: case for case in map(json.loads, text.splitlines())}


def distance(old: list[float], new: list[float]) -> float:
    """The largest difference, as a share of the largest element."""
    if len(old) != len(new):
        return math.inf
    gaps = [abs(a - b) for a, b in zip(old, new, strict=True) if repr(a) != repr(b)]
    scale = max((abs(a) for a in old if math.isfinite(a)), default=0) or 1
    return max((math.inf if math.isnan(gap) else gap / scale for gap in gaps), default=0)


def bits_change(old: Cases, new: Cases) -> str | None:
    changed = [key for key in old | new if old.get(key, {}).get("bits") != new.get(key, {}).get("bits")]
    if not changed:
        return None
    if "error" in changed:
        before, after = (
            "{bits}: {text}".format_map(x["error"]) if "error" in x else "ran" for x in (old, new)
        )
        return f"{before} -> {after}"
    far = max(distance(*(x.get(key, {}).get("sample", []) for x in (old, new))) for key in changed)
    return f"{', '.join(changed[:4])}; sampled elements are up to {far:.1e} of the largest apart"


def schedule_change(old: list[str], new: list[str], most_lines: int) -> str | None:
    lines = [
        line for line in difflib.unified_diff(old, new, n=0) if not line.startswith(("---", "+++", "@@"))
    ]
    if not lines:
        return None
    return f"{len(lines)} of {len(old)} + {len(new)} lines" + "".join(
        f"\n    {x}" for x in lines[:most_lines]
    )


def report(title: str, changes: dict[str, str | None]) -> bool:
    """Whether anything changed."""
    changed = [f"  {name}: {change}" for name, change in changes.items() if change]
    print(f"{title}: {len(changed)} of {len(changes)} cases differ", *changed[:MOST_CASES_SHOWN], sep="\n")
    return bool(changed)


def compare(old: Cases, new: Cases, options: argparse.Namespace) -> int:
    shared = [name for name in new if name in old and re.search(options.only, name)]
    names = [name for name in shared if old[name]["given"] == new[name]["given"]]
    if not names:
        sys.exit("compare: the two have no case in common")
    if len(names) < len(shared):
        print(f"{len(shared) - len(names)} cases are left out, as the two were given different inputs")
    if raising := [
        name for name in names if "error" in old[name]["results"] and "error" in new[name]["results"]
    ]:
        print(f"{len(raising)} cases raise in both, as invalid programs do; the first is {raising[0]}")
    most_lines = MOST_LINES_SHOWN * options.schedules
    bits = {name: bits_change(old[name]["results"], new[name]["results"]) for name in names}
    schedules = {
        name: schedule_change(old[name]["schedule"], new[name]["schedule"], most_lines) for name in names
    }
    bits_differ, schedules_differ = report("Bits", bits), report("Schedules", schedules)
    return int(bits_differ or (schedules_differ and options.schedules))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", help="this tree, unless --save is given")
    parser.add_argument("--quick", action="store_true", help="a few models and programs, and no download")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the cases whose names match it")
    parser.add_argument("--schedules", action="store_true", help="show how schedules differ, and fail if so")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the dump of the last version named")
    options = parser.parse_args()
    versions = [options.old] if options.save and not options.new else [options.old, options.new or str(ROOT)]
    dumps = [dump(version, options) for version in versions]
    if options.save:
        options.save.write_text(dumps[-1])
    return compare(parse(dumps[0]), parse(dumps[1]), options) if len(dumps) == 2 else 0


if __name__ == "__main__":
    sys.exit(main())
