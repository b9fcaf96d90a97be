"""Eight Python threads at once. `make tsan` runs this file under ThreadSanitizer."""

import copy
import sys
import threading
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
