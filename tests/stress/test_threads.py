"""Eight Python threads at once. `make tsan` runs this file under ThreadSanitizer."""

import contextlib
import copy
import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick

THREADS = 8


@pytest.fixture(autouse=True)
def eager_switching(fresh_dynamo):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def together(work):
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def network():
    layers = [nn.Conv1d(8, 24, 3), nn.GELU(), nn.Linear(94, 128), nn.LayerNorm(128), nn.Softmax(-1)]
    return nn.Sequential(*layers)


def batches(number):
    """Threads meet both sizes that others have compiled and sizes that nobody has."""
    generator = torch.Generator().manual_seed(number)
    return [torch.randn(2 + (number + step) % 12, 8, 96, generator=generator) for step in range(16)]


@pytest.mark.parametrize("freeze", [False, True])
def test_one_compiled_function(freeze):
    model = network().requires_grad_(False)
    function = torch.compile(model, backend="wick", dynamic=True, options={"freeze": freeze})
    function(batches(0)[0])
    for number, results in enumerate(together(lambda number: [function(x) for x in batches(number)])):
        assert_close(results, [model(x) for x in batches(number)])
    assert wick.metrics.counters()["executions"] > 16 * THREADS


def test_the_first_call_of_a_compiled_function():
    model, x = network().requires_grad_(False), batches(0)[0]
    function = torch.compile(model, backend="wick")
    assert_close(together(lambda _: function(x)), [model(x)] * THREADS)
    assert wick.metrics.counters()["executions"] >= THREADS


def gradients(function, model, inputs):
    return [torch.autograd.grad(function(x).square().sum(), list(model.parameters())) for x in inputs]


def test_gradients_of_one_compiled_function():
    model = network()
    function = torch.compile(model, backend="wick", dynamic=True)
    gradients(function, model, batches(0)[:1])
    for number, results in enumerate(
        together(lambda number: gradients(function, model, batches(number)[:4]))
    ):
        assert_close(results, gradients(model, model, batches(number)[:4]), rtol=1e-3, atol=1e-4)


def test_one_model_on_the_device():
    model = network().requires_grad_(False)
    moved = copy.deepcopy(model).to(wick.device())

    def work(number):
        results = [moved(x.to(wick.device())) for x in batches(number)]
        if number % 2:
            wick.sync()
        return [result.cpu() for result in results]

    for number, results in enumerate(together(work)):
        assert_close(results, [model(x) for x in batches(number)])


def test_a_model_for_each_thread_trains_on_the_device():
    initial = network()

    def train(number, device):
        model = copy.deepcopy(initial).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x in batches(number)[:5]:
            optimizer.zero_grad()
            model(x.to(device)).square().sum().backward()
            optimizer.step()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    device = wick.device()
    for number, weights in enumerate(together(lambda number: train(number, device))):
        assert_close(weights, train(number, "cpu"), rtol=1e-3, atol=1e-4)


def test_no_write_to_a_shared_tensor_is_lost():
    total = torch.zeros(THREADS + 1, 300, device=wick.device())

    def work(number):
        for step in range(200):
            total[number].add_(1)
            total[-1].add_(1)
            if step % 50 == number:
                assert total[number, 0].item() == step + 1

    together(work)
    assert total[:, -1].tolist() == [200] * THREADS + [200 * THREADS]


def long_work(x):
    for _ in range(24):
        x = (x @ x).tanh()
    return x


@contextlib.contextmanager
def running(read):
    """Enters once another thread's barrier has taken all that is pending, and gives its future."""
    with ThreadPoolExecutor(1) as other:
        future = other.submit(read)
        while wick._native.device_pending() and not future.done():
            time.sleep(0.001)
        yield future


@pytest.fixture
def matrix():
    gc.collect()
    wick.sync()
    return torch.eye(700) * 2 + torch.randn(700, 700) / 1000


@pytest.mark.parametrize(
    "barrier", [lambda result: result.cpu(), lambda _: wick.sync()], ids=["read", "sync"]
)
def test_short_requests_and_steps_are_served_beside_a_long_program(matrix, barrier):
    weight = torch.ones(3).to(wick.device()).requires_grad_()
    optimizer, served = torch.optim.SGD([weight], 1), 0

    def serve():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
        wick.sync()
        return (weight * 2).tolist()

    assert serve() == [0] * 3
    with ThreadPoolExecutor(1) as requester:
        result = requester.submit(long_work, matrix.to(wick.device())).result()
    with running(lambda: barrier(result)) as future:
        while not future.done() and wick._native.device_describe(result.data_ptr())[1]:  # it is pending
            served += 1
            assert serve() == [-2 * served] * 3
    assert served > 5
    assert_close(result.cpu(), long_work(matrix))


def replayed_long_work(source, total):
    step = wick.replay(lambda: total.add_(long_work(source)).sum().item())
    for _ in range(4):
        step()
    wick.metrics.reset()
    return step


def test_short_requests_are_served_beside_a_long_replay(matrix):
    step = replayed_long_work(matrix.to(wick.device()), torch.zeros(700, 700).to(wick.device()))
    short, x, served = wick.replay(lambda x: x * 2), torch.ones(3).to(wick.device()), 0
    with ThreadPoolExecutor(1) as other:
        future = other.submit(step)
        while not future.done():
            assert short(x).tolist() == (x + 1).tolist()
            served += 1
    assert future.result() == pytest.approx(5 * long_work(matrix).sum().item(), rel=1e-3)
    assert served > 20


def test_threads_share_what_their_replays_read_and_write():
    total, factor = torch.zeros(300, 300).to(wick.device()), torch.eye(300).to(wick.device())

    def work(number):
        step = wick.replay(lambda: total.add_((factor @ factor).amax(0)))
        for call in range(30):
            step() if number % 2 else total.add_(1)
            if call % 3 == 0:
                factor.mul_(1)
                assert len(total[::50].cpu().unique()) == 1

    together(work)
    assert total.cpu().unique().tolist() == [30 * THREADS]
    assert wick.metrics.counters()["replays"] > 30


@pytest.mark.parametrize("use", ["read", "write", "overwrite the input", "drop", "index"])
def test_what_a_running_program_reads_and_writes_can_be_used(matrix, use):
    def before(device):
        source, total = matrix.to(device, copy=True), torch.ones(700, 700).to(device)
        total += long_work(source)
        return [source, total, total.argmax(1)]

    def after(tensors):
        source, total, indices = tensors
        if use == "write":
            total *= 2
        elif use == "overwrite the input":
            source += 1
        elif use == "drop":
            return tensors.clear()
        return (source[indices] if use == "index" else source + total).cpu()

    tensors, executions = before(wick.device()), wick.metrics.counters()["executions"]
    with running(wick.sync) as future:
        actual = after(tensors)
    future.result()
    assert_close(actual, after(before("cpu")))
    assert wick.metrics.counters()["executions"] - executions <= 3


@pytest.mark.parametrize("fails", ["the long one", "the short one"])
def test_a_failure_beside_another_program_undoes_only_its_own_threads_work(matrix, fails):
    def step(weight, source, is_bad):
        positions = (source[0, :3] * 0 + (8 if is_bad else 1)).long()
        weight.add_(weight[positions])

    ours, theirs = (torch.ones(3).to(wick.device()) for _ in range(2))
    with ThreadPoolExecutor(1) as other:
        other.submit(
            lambda: step(theirs, long_work(matrix.to(wick.device())), fails == "the long one")
        ).result()
        future = other.submit(wick.sync)
        while wick._native.device_pending() and not future.done():
            time.sleep(0.001)
        step(ours, matrix.to(wick.device()), fails == "the short one")
        with pytest.raises(IndexError, match="8") if fails == "the short one" else contextlib.nullcontext():
            ours.tolist()
        assert isinstance(future.exception(), IndexError if fails == "the long one" else type(None))
    assert (ours[0].item(), theirs[0].item()) == ((2, 1) if fails == "the long one" else (1, 2))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_has_the_results_of_a_program_that_ran_at_the_fork(matrix):
    result, expected = long_work(matrix.to(wick.device())), long_work(matrix)[0, 0].item()
    with running(wick.sync):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            torch.set_num_threads(1)
            os._exit(int(abs((result[0, 0] + 1).item() - expected - 1) > 1e-4))
    assert os.waitpid(child, 0)[1] == 0
    assert result[0, 0].item() == pytest.approx(expected, abs=1e-4)


def test_threads_run_a_model_of_changing_sizes_layer_by_layer_and_share_results():
    layers = nn.Sequential(
        *(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Tanh()) for _ in range(32))
    )
    moved, inputs = copy.deepcopy(layers).to(wick.device()), [torch.randn(rows, 32) for rows in range(2, 34)]
    latest = {}

    @torch.no_grad()
    def work(number):
        for index in range(number, len(inputs), THREADS):
            result = latest[index] = moved(inputs[index].to(wick.device())).add_(1)
            result.cpu()
            latest[max(list(latest))].mul_(1)

    together(work)
    with torch.no_grad():
        for index, result in latest.items():
            assert_close(result.cpu(), layers(inputs[index]) + 1, rtol=1e-2, atol=1e-2)
