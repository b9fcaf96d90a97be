"""Checks PyTorch's operator and module samples against eager. Run again, it goes on where it stopped.

`make opinfo` takes every entry of PyTorch's `op_db` and `module_db`, and the `_foreach_` entries, in each of
its dtypes, through both front ends. It makes each sample's call as it is, with non-contiguous tensors, with
infinities and NaNs among the values, in place and with `out=`, and it makes the entry's invalid calls. It
compares with eager the results, gradients, dtypes, shapes, strides, aliasing, writes to inputs and types of
exceptions.

    make opinfo                                                        # everything; writes docs/coverage.md
    make opinfo ARGS="'sort|nn.Conv.*' --dtype float32 --front-end device"
    make opinfo ARGS="--samples 8 --variants 2 --dtype bfloat16 int64"
    make opinfo ARGS="--redo failed --table"

Each entry runs in a worker process, so a crash fails that entry alone. Results go to `build/opinfo.jsonl` as
they come, and a second run skips those that the same code has produced. The device takes about a tenth of the
time of `torch.compile`, where tracing dominates. `make test` runs a seeded slice.

The tolerance is that of `torch.testing.assert_close` for the dtype, or the widest that the entry declares for
the CPU. `tests/opinfo/exceptions.py` has each exception with its reason and bound, and docs/coverage.md the
entries that need it.

`tests/ops/test_real_calls.py` records the aten calls that these samples make under `vmap`, derivatives of
first and second order and forward mode. It checks each call's rule against eager: as it is, with operands of
other shapes and dtypes, with Python numbers for tensors, and at the ends of `float32`'s range.

`tests/faults` has what samples miss: overflow, ties, signed zeros, edges of vectors, huge tensors, and
indices that repeat or are out of range.
"""

import argparse
import logging
import os
import re
import sys
from pathlib import Path

import torch

from opinfo import checks, report, sweep
from opinfo.entries import ENTRIES, Limits
from opinfo.front_ends import FRONT_ENDS

ROOT = Path(__file__).parents[2]


def parse():
    parser = argparse.ArgumentParser(prog="make opinfo ARGS=...", description=__doc__)
    add = parser.add_argument
    add("names", nargs="?", default=".*", help="a pattern for whole names, such as 'sort|nn.Conv.*'")
    add("--dtype", nargs="+", choices=report.DTYPES, default=report.DTYPES, metavar="DTYPE")
    add("--front-end", nargs="+", choices=FRONT_ENDS, default=list(FRONT_ENDS))
    add("--samples", type=int, default=0, metavar="N", help="take at most N samples of an entry")
    add("--variants", type=int, default=0, metavar="N", help="and the other forms of at most N of those")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many processes to use")
    add(
        "--redo",
        choices=("none", "failed", "fallbacks", "stale", "all"),
        default="stale",
        help="which finished jobs run again; by default those from other code or with other options",
    )
    add("--journal", type=Path, default=ROOT / "build/opinfo.jsonl")
    add(
        "--table", action="store_true", help="write docs/coverage.md from the journal, even after a selection"
    )
    return parser.parse_args()


def is_due(record, redo, stamp):
    if record is None or redo == "all":
        return True
    if redo == "stale":
        return any(record[name] != value for name, value in stamp.items())
    has_fallbacks = any(record["fallbacks"].values())
    return redo != "none" and bool(record["failed"] or (redo == "fallbacks" and has_fallbacks))


def main():
    options = parse()
    logging.disable()  # PyTorch logs each invalid call that it traces
    limits = Limits(options.samples, options.variants)
    stamp = {"code": sweep.fingerprint(), "limits": list(limits), "seed": options.seed}
    journal = sweep.Journal(options.journal)
    jobs = [
        sweep.Job(name, dtype, front_end)
        for dtype in options.dtype
        for front_end in options.front_end
        for name, entry in ENTRIES.items()
        if re.fullmatch(options.names, name) and entry.supports(getattr(torch, dtype))
    ]
    if not jobs:
        sys.exit(f"No entry matches {options.names!r} in these dtypes.")
    due = [job for job in jobs if is_due(journal.records.get(job), options.redo, stamp)]
    print(f"{len(due)} of {len(jobs)} jobs to run", flush=True)

    def check(job):
        return checks.check(
            ENTRIES[job.entry], getattr(torch, job.dtype), job.front_end, limits, options.seed
        )

    for done, (job, record) in enumerate(sweep.run(check, due, options.jobs), 1):
        journal.add(job, record | stamp)
        print(f"[{done}/{len(due)}] {report.line(job, record)}", flush=True)

    records = {job: journal.records[job] for job in jobs}
    print(report.summary(records))
    if options.table or len(sys.argv) == 1:
        (ROOT / "docs/coverage.md").write_text(report.page(journal.records))
    failed = [report.line(job, record) for job, record in records.items() if record["failed"]]
    sys.exit("\n".join([f"{len(failed)} jobs failed:", *failed]) if failed else 0)


try:
    main()
except KeyboardInterrupt:
    sys.exit("Interrupted. The same command goes on from here.")
