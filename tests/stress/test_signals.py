"""Ctrl-C, fork and exit, each in the middle of work."""

import os
import signal
import threading
import time

import pytest
import torch
from torch.testing import assert_close

import wick
from device_helpers import run_script

LAYERS = 60


def deep(x, weight):
    for _ in range(LAYERS):
        x = (x @ weight).tanh()
    return x


def operands():
    return torch.randn(640, 640), torch.randn(640, 640) / 50


@pytest.fixture
def press_ctrl_c():
    """Sends SIGINT once this thread has computed for some milliseconds, however busy the machine is."""

    def send(clock, start):
        while time.clock_gettime(clock) < start + 0.02:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    def press():
        clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=send, args=(clock, time.clock_gettime(clock)), daemon=True).start()

    handler, threads = signal.signal(signal.SIGINT, signal.default_int_handler), torch.get_num_threads()
    torch.set_num_threads(1)
    yield press
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, handler)


def executions():
    return wick.metrics.counters()["executions"]


def test_ctrl_c_stops_the_device_and_loses_nothing(press_ctrl_c):
    x, weight = operands()
    result = deep(x.to(wick.device()), weight.to(wick.device()))
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        wick.sync()
    assert executions() == 0
    assert_close(result.cpu(), deep(x, weight))


def test_ctrl_c_stops_a_compiled_function_before_it_writes(press_ctrl_c, fresh_dynamo):
    x, weight = operands()
    function, total = torch.compile(lambda total: total.add_(deep(x, weight) + 1), backend="wick"), x * 0
    function(total)
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        function(total)
    assert executions() == 1
    assert_close(total, deep(x, weight) + 1)
    assert_close(function(total), 2 * deep(x, weight) + 2)


def test_a_program_that_has_overwritten_an_input_finishes_first(press_ctrl_c):
    x, weight = operands()
    moved, moved_weight = x.to(wick.device()), weight.to(wick.device())
    deep(moved.add_(1), moved_weight).cpu()
    result = deep(moved.add_(1), moved_weight)
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        wick.sync()
        time.sleep(5)
    assert executions() == 2
    assert_close((moved.cpu(), result.cpu()), (x + 1 + 1, deep(x + 1 + 1, weight)))


def test_a_handler_of_the_users_does_not_stop_a_program(press_ctrl_c):
    x, weight = operands()
    torch.ones(2, device=wick.device()).cpu()
    calls = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: calls.set())
    result = deep(x.to(wick.device()), weight.to(wick.device()))
    press_ctrl_c()
    assert_close(result.cpu(), deep(x, weight))
    assert calls.wait(60)


def test_forks_while_another_thread_computes_and_an_exit_with_work_pending():
    """The children avoid what hangs PyTorch there: a parallel op, and the guards of the thread's function."""
    script = """
        import os, threading, time, torch, wick
        x, device = torch.ones(300, 300), wick.device()
        ours = torch.compile(lambda x: (x @ x).sum(0), backend="wick")
        threads = torch.compile(lambda x: (x @ x).sum(0), backend="wick")

        def both(compiled=ours):
            moved = x.to(device)
            return compiled(x)[0].item(), (moved @ moved).sum(0)[0].item()

        def keep_busy():
            while not done.is_set():
                both(threads)

        assert both() == both(threads) == (90_000, 90_000)
        pending = x.to(device) * 3
        done, thread = threading.Event(), threading.Thread(target=keep_busy, daemon=True)
        thread.start()
        for _ in range(8):
            time.sleep(0.003)
            if (child := os.fork()) == 0:
                os._exit(both() != (90_000, 90_000) or pending[1, 2].item() != 3)
            assert os.waitpid(child, 0)[1] == 0
        print(pending[1, 2].item())
        done.set()
        thread.join()

        hours_of_work = torch.ones(8000, 8000, device=device)
        for _ in range(1000):
            hours_of_work = hours_of_work @ hours_of_work
    """
    assert run_script(script) == "3.0\n"
