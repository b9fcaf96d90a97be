"""Runs random programs against eager for a while, and prints each that fails, shrunk.

The program fuzzer tells a fault from rounding by disturbing eager's own roundings: a result may stray as far
as eager's then does. It keeps NaN and infinity out of the few ops where eager's own kernels disagree. What it
reports is still to be read: it may be such a case, or one where Wick rounds less than eager.
"""

import argparse
import faulthandler
import logging
import multiprocessing
import os
import sys
import time
import warnings

import torch

import wick
from fuzz import judging, programs, shrinking, training
from wick.spmd import _devices

# Each front end's share of the time.
SHARES = {"device": 4, "sharded": 2, "compile": 3, "dynamic": 1, "training": 1}
SECONDS_PER_PROGRAM = 600


def parse():
    parser = argparse.ArgumentParser(prog="make fuzz-programs ARGS=...", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1000, help="the first; each program takes the next")
    parser.add_argument("--count", type=int, default=sys.maxsize, help="stop after this many seeds")
    parser.add_argument("--front-end", nargs="+", choices=SHARES, default=list(SHARES))
    return parser.parse_args()


def check_training(seed):
    loop = training.draw(seed)
    if not training.fault(loop, wick.device()):
        return False
    loop = training.shrink(loop, wick.device())
    print(
        f"=== --seed {seed} --front-end training: {training.fault(loop, wick.device())}\n{loop}", flush=True
    )
    return True


def check(seed, front_end):
    """Whether the program counts, and whether it failed."""
    devices = programs.DEVICES if front_end == "sharded" else 1
    if wick.spmd.device_count() != devices:
        _devices.configure(devices)
    if front_end == "training":
        return True, check_training(seed)
    program = programs.draw(seed, front_end)
    try:
        found = judging.fault(program)
    except judging.InvalidProgram:
        return False, False
    if found:
        program, found = shrinking.shrink(program, found, judging.fault)
        print(f"=== --seed {seed} --front-end {front_end}: {found}\n{program}", flush=True)
    return True, bool(found)


def work(options, deadline, state):
    """`state` outlives a crash: the seed, the front end, the failures, and each front end's programs."""
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("ignore")
    wick.device()
    torch.set_num_threads(2)
    spent = dict.fromkeys(options.front_end, 0.0)
    while time.time() < deadline and state[0] - options.seed < options.count:
        faulthandler.dump_traceback_later(SECONDS_PER_PROGRAM, exit=True)
        front_end, start = min(spent, key=lambda name: spent[name] / SHARES[name]), time.time()
        state[1] = list(SHARES).index(front_end)
        counts, failed = check(state[0], front_end)
        state[0] += 1
        state[2] += failed
        state[3 + state[1]] += counts
        spent[front_end] += time.time() - start


def main():
    options = parse()
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    deadline, context = time.time() + 60 * options.minutes, multiprocessing.get_context("fork")
    state = context.Array("q", [options.seed, 0, 0, *[0] * len(SHARES)], lock=False)
    while True:
        worker = context.Process(target=work, args=(options, deadline, state))
        worker.start()
        worker.join()
        if worker.exitcode == 0:
            break
        print(f"=== --seed {state[0]} --front-end {list(SHARES)[state[1]]}: crashed", flush=True)
        state[0] += 1
        state[2] += 1
    counts = ", ".join(f"{count:,} {name}" for name, count in zip(SHARES, state[3:], strict=True))
    print(f"{sum(state[3:]):,} programs ({counts}); {state[2]} failed. The next seed is {state[0]}.")
    return int(state[2] > 0)


sys.exit(main())
