"""Ctrl-C, fork and exit, each in the middle of work."""

import ast
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import wick
from device_helpers import run_script
from wick._device import instrumentation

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


def interrupt_training(front_end, presses):
    source = Path(__file__).with_name("interrupted_training.py").read_text()
    return ast.literal_eval(run_script(source, front_end, presses, timeout=1800))


@pytest.mark.parametrize("front_end", ["device", "compile"])
def test_ctrl_c_at_random_moments_of_training_loses_nothing(front_end):
    assert interrupt_training(front_end, 60).keys() >= {"forward", "backward"}


@pytest.mark.slow
@pytest.mark.parametrize("front_end", ["device", "compile", "compile on the device"])
def test_a_thousand_presses_of_ctrl_c_lose_nothing(front_end):
    assert interrupt_training(front_end, 1000).keys() >= {"forward", "backward", "optimizer"}


def test_any_handler_may_raise_in_views_streams_and_backward():
    """Those use the device's guard, from places where C++ may not throw."""
    script = """
        import random, signal, torch, wick
        x = torch.ones(4, 6, device=wick.device(), requires_grad=True)

        def work():
            x.view(6, 4).t().unsqueeze(0).sum().backward()
            with torch.Stream(device=x.device):
                x.grad = None

        def time_out(*_):
            raise TimeoutError

        work()
        signal.signal(signal.SIGALRM, time_out)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                for _ in range(100_000):
                    work()
                raise SystemExit("an exception was lost")
            except TimeoutError:
                pass
    """
    run_script(script)


def test_ctrl_c_waits_for_work_that_cannot_be_left_half_done(press_ctrl_c):
    wick.device()
    steps = []

    def work(last):
        signal.raise_signal(signal.SIGINT)
        steps.extend(step for step in range(last))

    with pytest.raises(KeyboardInterrupt):
        wick._native.call_uninterrupted(work, last=3)
        time.sleep(5)
    assert steps == [0, 1, 2]


def test_a_handlers_exit_is_not_lost_in_a_listener():
    def listener(_):
        raise SystemExit(3)

    x = torch.ones(2, device=wick.device()) + 1
    instrumentation.listen(listener)
    try:
        with pytest.raises(SystemExit, match="3"):
            wick.sync()
            time.sleep(0)
    finally:
        instrumentation.stop_listening(listener)
    assert x.tolist() == [2, 2]


def test_ctrl_c_while_the_device_registers_leaves_it_whole():
    script = """
        import signal, torch, wick
        from wick._device import pinning
        signal.signal(signal.SIGINT, signal.default_int_handler)
        install = pinning.install
        pinning.install = lambda library: (signal.raise_signal(signal.SIGINT), install(library))
        try:
            wick.device()
        except KeyboardInterrupt:
            print(torch.ones(2, device=wick.device()) + 1)
    """
    assert run_script(script) == "tensor([2., 2.], device='wick:0')\n"


def test_a_child_that_is_first_to_import_wick_avoids_its_parents_threads():
    script = """
        import os, signal, torch
        torch.set_num_threads(2)
        torch.ones(2_000_000).sum()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            import wick
            x = torch.ones(400, 400, device=wick.device())
            os._exit((x @ x).sum().item() != 400**3)
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(script) == "0\n"


def test_the_device_works_in_exit_handlers_and_destructors():
    script = """
        import atexit, io, sys

        def finish(size):
            layer = torch.nn.Linear(size, 3).to(device)
            optimizer = torch.optim.Adam(layer.parameters())
            batch = torch.ones(1, 1, 2, size, device=device)
            attended = torch.nn.functional.scaled_dot_product_attention(batch, batch, batch, dropout_p=0.5)
            layer(attended).softmax(-1).std().mul(batch.renorm(2, 0, 1).sum()).backward()
            optimizer.step()
            torch.save(layer.state_dict(), io.BytesIO())
            total = torch.full((2,), float(size), device=device).sum().item()
            print(torch.linalg.det(torch.eye(size, device=device)), total)

        atexit.register(finish, 5)
        import torch, wick
        device = wick.device()
        finish(4)

        class Logger:
            def __del__(self):
                print(self.losses.mean().item(), self.losses.cumsum(0).cpu().tolist())
                print(self.losses[1:].unique().tolist(), self.losses.std().item())

        logger = Logger()
        logger.losses = torch.ones(2, device=device) * 3
    """
    assert run_script(script).splitlines() == [
        "tensor(1., device='wick:0') 8.0",
        "tensor(1., device='wick:0') 10.0",
        "3.0 [3.0, 6.0]",
        "[3.0] 0.0",
    ]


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
