"""Errors are raised near their cause, and cost no more than they must."""

import pytest
import torch
from torch.nn import functional

import wick
from device_helpers import computed, pending


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + x.T,
        lambda x: x @ x,
        lambda x: x @ x.T.double(),
        lambda x: x.sum(2),
        lambda x: x.view(4),
        lambda x: x[2],
        lambda x: x.long().add_(0.5),
        lambda x: x & x,
        lambda x: x.byte().fill_(3).fill_(300),
        lambda x: torch.cat([x, x.T]),
        lambda x: x.new_empty(-1),
        lambda x: x.as_strided((9,), (1,)),
        lambda x: functional.conv2d(x[None, None], x.new_ones(1, 1, 5, 5)),
        lambda x: x.item(),
    ],
)
def test_a_bad_call_raises_what_eager_does(device, call):
    x = torch.ones(2, 3)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(x)
    with pytest.raises(expected.type):
        call(x.to(device))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, cpu: x + cpu,
        lambda x, cpu: cpu @ x,
        lambda x, cpu: cpu.add_(x),
        lambda x, cpu: cpu[0, 0].add_(x[0, 0]),
        lambda x, cpu: torch.cat([x, cpu]),
        lambda x, cpu: torch.exp(x, out=cpu),
        lambda x, cpu: torch._foreach_add([x], [cpu]),
        lambda x, cpu: functional.conv2d(cpu[None, None], x[None, None]),
    ],
)
def test_mixing_devices(device, call):
    with pytest.raises(RuntimeError, match=r"Expected all tensors to be on the same device.*wick:0 and cpu"):
        call(torch.ones(2, 2, device=device), torch.ones(2, 2))


def test_there_is_one_device(device):
    for call in (lambda: torch.ones(2, device="wick:1"), lambda: torch.ones(2).to("wick:1")):
        with pytest.raises(RuntimeError, match="only wick:0"):
            call()


def test_a_bad_index_spoils_only_what_depends_on_it(device):
    x = torch.arange(4.0, device=device)
    before = x * 2
    bad = x.index_select(0, computed([1, 77], device))
    dependent, after = bad + 1, x + 1
    with pytest.raises(IndexError, match=r"index_select.*77"):
        wick.sync()
    assert pending() == 0
    assert (before.tolist(), after.tolist()) == ([0, 2, 4, 6], [1, 2, 3, 4])
    for use in (bad.cpu, dependent.tolist, dependent.exp, dependent.unique, lambda: dependent.unique(dim=0)):
        with pytest.raises(IndexError, match=r"earlier call.*index_select.*77"):
            use()
    assert dependent.fill_(3).tolist() == [3, 3]


def test_a_bad_index_is_reported_even_if_its_result_is_dropped(device):
    torch.ones(4, device=device)[computed([9], device)].exp()
    with pytest.raises(IndexError, match="9"):
        wick.sync()
    wick.sync()


def test_the_first_of_two_failures_is_raised(device):
    x = torch.ones(4, device=device)
    results = [x[computed([index], device)] for index in (11, 22)]
    with pytest.raises(IndexError, match="11"):
        wick.sync()
    with pytest.raises(IndexError, match="22"):
        results[1].cpu()


def test_a_failed_write_leaves_the_old_value(device):
    cache = torch.zeros(4, 2).to(device)
    cache[0] = 1
    cache.index_copy_(0, computed([1, 4], device), torch.ones(2, 2, device=device))
    with pytest.raises(IndexError, match="index_copy"):
        cache.cpu()
    assert cache.tolist() == [[1, 1], [0, 0], [0, 0], [0, 0]]


def test_a_tensor_too_large_for_memory(device):
    with pytest.raises((MemoryError, RuntimeError)):
        torch.ones(1 << 50, device=device)
    assert torch.ones(2, device=device).tolist() == [1, 1]


def test_each_allocation_may_fail(device):
    def work():
        x = torch.arange(12.0).view(3, 4).to(device)
        x.T[1] += 1
        return (x @ x.T).unique(dim=0).unique().sum().item()

    expected, allowed = work(), 0
    while True:
        wick._native.clear_program_cache()
        wick._native.fail_allocation_after(allowed)
        try:
            assert work() == expected
        except MemoryError:
            pass
        finally:
            never_failed = wick._native.fail_allocation_after(-1)
        if never_failed:
            break
        assert work() == expected
        allowed += 1
    assert allowed > 20
