"""What lies within the stated limits works, on a small stack too. What lies beyond is refused at once.

No recursion may grow with the graph, so long chains of ops run on a small stack.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import wick


def test_more_than_eight_dimensions_fall_back(run):
    x = torch.randn([2] * 9)
    assert_close(run(lambda x: x.exp().sum(4), x), x.exp().sum(4))
    assert wick.metrics.fallbacks()


def test_eight_dimensions_are_native(run):
    x = torch.randn([2] * 8)
    assert_close(run(lambda x: (x.mT.exp() + x).sum(4), x), (x.mT.exp() + x).sum(4))
    assert wick.metrics.fallbacks() == {}


def test_a_storage_of_256_gibibytes_is_refused():
    with pytest.raises((MemoryError, ValueError), match="256 GiB"):
        torch.empty(1 << 36, device=wick.device())


@pytest.mark.parametrize("size", [1 << 20, 1 << 30])
def test_a_result_beyond_all_memory_is_refused(run, size):
    def outer_product(x):
        return x.expand(size)[:, None] + x.expand(size)

    with pytest.raises((MemoryError, RuntimeError, ValueError), match="alloc|memory|GiB|too many|overflow"):
        run(outer_product, torch.ones(1))
    assert run(torch.neg, torch.ones(1)).tolist() == [-1]


def on_a_small_stack(function):
    before = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()
    finally:
        threading.stack_size(before)


def written(x):
    x = x.clone()
    x[1].neg_()
    return x


LINKS = {
    "element-wise": lambda x: 1 - x,
    "views": lambda x: x.flip(0).t(),
    "writes": written,
    "reductions": lambda x: x - x.amax(0),
    "joins": lambda x: torch.cat([x[1:], x[:1]]),
}


@pytest.mark.parametrize("length", [2_500, pytest.param(60_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_on_the_device(link, length):
    def chain(x):
        for _ in range(length):
            x = LINKS[link](x)
        return x

    def drop_one_and_run_one():
        chain(x.to(device))
        return chain(x.to(device)).cpu()

    x, device = torch.arange(9.0).view(3, 3), wick.device()
    assert_close(on_a_small_stack(drop_one_and_run_one), chain(x))


def test_the_gradient_of_slices_of_slices():
    def gradient(x):
        inner = x = x.detach().requires_grad_()
        for _ in range(2_000):
            inner = inner[1:]
        (inner.sum() + x[0] + x[1]).backward()
        return x.grad.cpu()

    x, device = torch.ones(2_010), wick.device()
    assert_close(on_a_small_stack(lambda: gradient(x.to(device))), gradient(x))


@pytest.mark.parametrize("length", [1_200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_long_compiled_graph(length, fresh_dynamo):
    """Longer than Python's limit on recursion."""

    def chain(x):
        for step in range(length):
            x = -x if step % 3 else x.t()
        return x

    x = torch.arange(9.0).view(3, 3)
    assert_close(on_a_small_stack(lambda: torch.compile(chain, backend="wick", fullgraph=True)(x)), chain(x))
    assert wick.metrics.fallbacks() == {}
