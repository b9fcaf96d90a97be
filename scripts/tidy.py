"""Runs clang-tidy, on all cores, over the files of a CMake build. Usage: tidy.py BUILD_DIRECTORY"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def tidy(database: str, file: str) -> bool:
    run = subprocess.run(["clang-tidy", "--quiet", "-p", database, file], capture_output=True, text=True)
    if run.returncode:
        print(run.stdout or run.stderr, end="", flush=True)
    return run.returncode == 0


def main(build: Path) -> int:
    # A kernel is built once for each instruction set, from the same source: checking the last is enough.
    commands = {entry["file"]: entry for entry in json.loads((build / "compile_commands.json").read_text())}
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        clean = sum(pool.map(partial(tidy, database), commands))
    print(f"clang-tidy: {clean} of {len(commands)} files are clean")
    return int(clean != len(commands))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
