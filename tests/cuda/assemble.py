"""Gives ptxas each kernel that the mock has loaded, for each architecture. Usage: assemble.py FOLDER"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from cuda.mock.calls import ptxas

ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
KERNELS_A_RUN = 100


def modules(folder):
    """Wick's distinct kernels, many to a module, since ptxas takes as long to start as for a kernel."""
    by_header = {}
    for path in sorted(folder.glob("*.ptx")):
        header, *kernels = re.split(r"\.visible \.entry wick_\d+", path.read_text())
        if kernels:
            by_header.setdefault(header, {}).update(dict.fromkeys(kernels))
    for header, distinct in by_header.items():
        kernels = [f".visible .entry wick_{number}{text}" for number, text in enumerate(distinct)]
        for first in range(0, len(kernels), KERNELS_A_RUN):
            yield header, kernels[first : first + KERNELS_A_RUN]


def complaints(job):
    (header, kernels), architecture = job
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(header + "".join(kernels))
        file.flush()
        command = [ptxas(), "--warning-as-error", f"-arch={architecture}", file.name, "-o", os.devnull]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{architecture}: {done.stderr[:2000]}\n" if done.returncode else ""


if __name__ == "__main__":
    found = [*modules(Path(sys.argv[1]))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = "".join(pool.map(complaints, product(found, ARCHITECTURES)))
    count = sum(len(kernels) for _, kernels in found)
    print(f"ptxas was given {count:,} kernels for {', '.join(ARCHITECTURES)}.")
    sys.exit(failures or (0 if count else "There is no kernel in that folder."))
