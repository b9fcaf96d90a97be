"""Runs the conformance suites: conformance.py FOLDER [SUITE...]

It fails if any of their tests does, but for one that PyTorch itself has broken, before Wick is called.
"""

import re
import subprocess
import sys

# The test wants "two devices" in the error for a convolution across devices. Dynamo raises that error while
# it traces with fake tensors, whatever the backend, and PyTorch 2.14 words it otherwise.
EXCUSED_SUITE = "dynamo"
EXCUSED_TEST = "FAIL: test_mixed_cpu_tensor "
PYTORCHS_WORDING = "different from other tensors on"


def is_excused(output: str) -> bool:
    failures = re.findall(r"^(?:FAIL|ERROR): .*", output, re.MULTILINE)
    return (
        output.endswith(f"suites that failed: {EXCUSED_SUITE}\n")
        and re.search(r"^FAILED \(failures=1(, skipped=\d+)?\)$", output, re.MULTILINE) is not None
        and [failure.startswith(EXCUSED_TEST) for failure in failures] == [True]
        and PYTORCHS_WORDING in output
    )


def main(folder: str, *suites: str) -> int:
    lines = []
    command = [f"{folder}/run", *suites]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if run.returncode != 0 and is_excused("".join(lines)):
        print(
            "The one failure is test_mixed_cpu_tensor, which expects an older PyTorch's wording of an error."
        )
        return 0
    return run.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
