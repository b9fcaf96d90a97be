"""Reports on a build that counted its lines. Usage: line_coverage.py BUILD_DIRECTORY [--allocations]

It prints the share of lines that ran in each folder, or else the lines that allocate and did not run. A line
that is built for several instruction sets counts once. Files for another processor's are left out.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORE = ("src/", "python/wick/_native/")
LEAST_SHARE = 0.9
ALLOCATES = re.compile(r"\b(wk_(alloc\w*|resize|pool_take|arena_alloc)|WK_NEW)\(")


def counted_lines(build: Path) -> dict[tuple[str, int], bool]:
    """Whether each line ran, by file and number."""
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    notes = [path for path in build.rglob("*.gcno") if has_avx512 or "_avx512.dir" not in str(path)]
    command = ["gcov", "--json-format", "--stdout", *map(str, notes)]
    ran: dict[tuple[str, int], bool] = defaultdict(bool)
    for report in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
        for file in json.loads(report)["files"]:
            name = os.path.relpath(build / file["file"], ROOT)  # ccache makes paths relative to the build
            for line in file["lines"] if name.startswith(CORE) else ():
                ran[name, line["line_number"]] |= line["count"] > 0
    if not ran:
        sys.exit(f"{build} holds no counts; `make coverage` makes them")
    return ran


def report_allocations(ran: dict[tuple[str, int], bool]) -> int:
    sources = {name: (ROOT / name).read_text().splitlines() for name, _ in ran}
    allocations = sorted(place for place in ran if ALLOCATES.search(sources[place[0]][place[1] - 1]))
    missed = [place for place in allocations if not ran[place]]
    for name, number in missed:
        print(f"{name}:{number}: {sources[name][number - 1].strip()}")
    print(f"{len(allocations) - len(missed)} of {len(allocations)} lines that allocate were reached")
    return int(bool(missed))


def report_shares(ran: dict[tuple[str, int], bool]) -> int:
    folders = defaultdict(list)
    for (name, _), has_run in sorted(ran.items()):
        folders["/".join(name.split("/")[: 2 if name.startswith("src") else 3])].append(has_run)
    for folder, lines in [*folders.items(), ("all", list(ran.values()))]:
        print(f"{folder:22} {sum(lines):6} of {len(lines):6} lines {sum(lines) / len(lines):7.1%}")
    return int(sum(ran.values()) < LEAST_SHARE * len(ran))


if __name__ == "__main__":
    report = report_allocations if "--allocations" in sys.argv else report_shares
    sys.exit(report(counted_lines(Path(sys.argv[1]))))
