"""What the tests of sharding share."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback

import pytest
import torch

import wick
from wick import spmd
from wick.spmd import _devices, _programs


def on_devices(*counts):
    return pytest.mark.parametrize("devices", counts, indirect=True)


def line():
    count = spmd.device_count()
    return spmd.Mesh(range(count), (count,), ("x",))


def square():
    return spmd.Mesh(range(4), (2, 2), ("x", "y"))


def sharded(tensor, mesh, *spec):
    moved = tensor.detach().to(wick.device()).requires_grad_(tensor.requires_grad)
    return spmd.mark_sharding(moved, mesh, spec)


def last_costs():
    return _programs.take_last().costs


def assert_holds(tensor, expected, tiles):
    """The tensor is split so, and its shards and the whole have the expected values."""
    assert spmd.sharding_of(tensor).tiles == tiles
    for shard in spmd.local_shards(tensor):
        torch.testing.assert_close(shard.data, expected.detach()[shard.indices])
    torch.testing.assert_close(tensor.cpu(), expected)


def join_job(rank, count, store):
    """Makes a forked child one process of a job on this machine."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)


def _serve(function, arguments, answer):
    torch.set_num_threads(1)
    _devices._setup = None
    faulthandler.register(signal.SIGUSR1, sys.__stderr__)
    try:
        answer.send((function(*arguments), None))
    except BaseException:
        traceback.print_exc()  # The test may be waiting for another process, which waits for this one.
        answer.send((None, traceback.format_exc()))
    answer.recv()  # A process that ends resets its connections, so all stay until all have answered.


@contextlib.contextmanager
def forked(function, *argument_lists):
    """Calls the function in a fork for each list. Yields each process, with a function for its result."""
    context, children = multiprocessing.get_context("fork"), []

    def result_of(answer):
        if not answer.poll(240):
            for child, _ in children:
                if child.is_alive():
                    os.kill(child.pid, signal.SIGUSR1)
                    time.sleep(0.5)
            pytest.fail("a process hangs; the captured output has their stacks")
        result, failure = answer.recv()
        assert failure is None, failure
        return result

    # A child must not free this process's garbage: a Gloo group, for one, would wait there for its threads.
    gc.freeze()
    try:
        for arguments in argument_lists:
            ours, theirs = context.Pipe()
            child = context.Process(target=_serve, args=(function, arguments, theirs))
            child.start()
            theirs.close()
            children.append((child, lambda answer=ours: result_of(answer)))
        yield children
    finally:
        gc.unfreeze()
        for child, _ in children:
            child.kill()
            child.join()


def run_job(count, folder, function, *arguments, ranks=None):
    """The results of `function(rank, *arguments)` in a job of forked processes, from `ranks` or from all."""
    store = folder / f"store-{len(list(folder.glob('store-*')))}"
    store.touch()

    def main(rank):
        if count > 1:
            join_job(rank, count, store)
        return function(rank, *arguments)

    with forked(main, *([rank] for rank in range(count))) as children:
        return [children[rank][1]() for rank in ranks or range(count)]
