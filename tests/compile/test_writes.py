"""Functions that write to their inputs."""

import pytest
import torch
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter, double


def test_an_input_is_updated_in_place_by_the_one_program():
    x = torch.randn(4, 6)[:, ::2]
    version = x._version
    assert check(lambda x, y: x.mul_(2).add_(y), x, torch.randn(3)) is x
    assert counter("executions") == 1
    assert x._version > version


def test_reads_before_and_after_a_write_see_their_own_values():
    def function(x):
        row = x[0]
        before = row + 1
        x.t().mul_(3)
        return before, row + 1

    check(function, torch.randn(3, 3))


def test_inputs_can_be_swapped_and_flipped():
    def function(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old.flip(0))

    check(function, torch.randn(50), torch.randn(50))


def test_a_write_waits_for_a_fallback_that_reads_the_old_value():
    def function(x):
        doubled = double(double(x) + x)
        x.add_(1)
        return doubled * x

    check(function, torch.randn(5), fallbacks={"wick_test::double": 2})


def test_a_cache_is_not_copied_on_its_way_past_a_fallback():
    def function(cache, position, row):
        cache.index_copy_(0, position, row)
        return double(cache.sum(0)) + cache[0]

    arguments = torch.zeros(1000, 8), torch.tensor([3]), torch.randn(1, 8)
    check(function, *arguments, fallbacks={"wick_test::double": 1})
    steady = compiled(function)
    wick._native.clear_program_cache()
    with torch.profiler.profile(profile_memory=True) as profile:
        steady(*arguments)
    assert max(event.cpu_memory_usage for event in profile.events()) < arguments[0].nbytes


def shift(target, source):
    target.add_(1)
    return target * source


@pytest.mark.parametrize("traced_apart", [False, True])
def test_inputs_that_overlap(traced_apart):
    function = compiled(shift)
    if traced_apart:
        function(torch.zeros(4), torch.zeros(4))
    actual, expected = torch.arange(6.0), torch.arange(6.0)
    assert_close(function(actual[:4], actual[2:]), shift(expected[:4], expected[2:]))
    assert_close(actual, expected)


def test_inputs_that_interleave():
    actual, expected = torch.arange(8.0).view(4, 2), torch.arange(8.0).view(4, 2)
    assert_close(compiled(shift)(actual[:, 0], actual[:, 1]), shift(expected[:, 0], expected[:, 1]))
    assert_close(actual, expected)
    assert wick.metrics.fallbacks() == {}


def test_a_write_to_an_expanded_tensor_is_refused():
    with pytest.raises(RuntimeError, match="more than one element"):
        compiled(lambda x: x.add_(1))(torch.zeros(1).expand(3))


def test_changes_of_an_inputs_shape():
    def function(x):
        return x.t_().unsqueeze_(0).mul_(2) + 1

    check(function, torch.randn(2, 3), through=compiled(function, fullgraph=False))
