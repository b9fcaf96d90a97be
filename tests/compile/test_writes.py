"""Functions that write to their inputs."""

import random

import pytest
import torch
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter, double
from wick._compile import writes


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


PLACES = {
    "shifted by 1": lambda x: (x[:4], x[1:5]),
    "shifted by 2": lambda x: (x[:4], x[2:6]),
    "apart": lambda x: (x[:4], x[4:8]),
    "two storages on one memory": lambda x: (x[:4], torch.from_dlpack(x)[3:7]),
}


@pytest.mark.parametrize("first", PLACES)
def test_each_call_has_overlaps_of_its_own(first):
    function = compiled(shift)
    for name in (first, *PLACES):
        wick.metrics.reset()
        actual, expected = torch.arange(8.0), torch.arange(8.0)
        assert_close(function(*PLACES[name](actual)), shift(*PLACES[name](expected)))
        assert_close(actual, expected)
        assert wick.metrics.fallbacks() == ({} if name == "apart" else {"graph with overlapping inputs": 1})


def test_overlap_is_exact_for_random_views():
    generator, memory = random.Random(0), torch.zeros(1024, dtype=torch.uint8)

    def view():
        rank, dtype = generator.randrange(4), generator.choice((torch.uint8, torch.int16, torch.int32))
        shape, strides = ([generator.randrange(most) for _ in range(rank)] for most in (5, 12))
        return memory.view(dtype).as_strided(shape, strides, generator.randrange(12))

    def addresses(x):
        places = torch.arange(1024).as_strided(x.shape, x.stride(), x.storage_offset()).flatten().tolist()
        return {place * x.itemsize + byte for place in places for byte in range(x.itemsize)}

    for _ in range(2000):
        first, second = view(), view()
        assert writes.overlap((first, second), (True, False)) == bool(addresses(first) & addresses(second))


@pytest.mark.parametrize("size", [0, 64])
def test_a_storage_is_resized_after_its_last_reader(size):
    def consume(x, other):
        result = double(x.exp()) + x[1:].sum()
        other.add_(x)
        x.untyped_storage().resize_(size)
        return result

    x, other = torch.arange(6.0), torch.ones(6)
    assert_close(compiled(consume)(x, other), consume(torch.arange(6.0), torch.ones(6)))
    assert x.untyped_storage().size() == size and torch.equal(other, torch.arange(6.0) + 1)


def test_a_storage_that_is_filled_used_and_freed():
    def gather(weight, shard, x):
        weight.untyped_storage().resize_(weight.nbytes)
        weight.copy_(shard)
        result = x @ weight
        weight.untyped_storage().resize_(0)
        return result

    weight, shard, x = torch.empty(4, 4), torch.randn(4, 4), torch.randn(2, 4)
    weight.untyped_storage().resize_(0)
    assert_close(compiled(gather)(weight, shard, x), x @ shard)
    assert weight.untyped_storage().size() == 0


@pytest.mark.parametrize("on_device", [False, True])
def test_inputs_that_interleave(on_device):
    function, expected = compiled(shift), torch.arange(8.0).view(4, 2)
    actual = expected.to(wick.device() if on_device else "cpu", copy=True)
    assert_close(function(actual[:, 0], actual[:, 1]).cpu(), shift(expected[:, 0], expected[:, 1]))
    assert wick.metrics.fallbacks() == {}
    assert_close(function(actual[:, 1], actual[:, 1]).cpu(), shift(expected[:, 1], expected[:, 1]))
    assert_close(actual.cpu(), expected)


def test_a_write_to_an_expanded_tensor_is_refused():
    with pytest.raises(RuntimeError, match="more than one element"):
        compiled(lambda x: x.add_(1))(torch.zeros(1).expand(3))


def test_changes_of_an_inputs_shape():
    def function(x):
        return x.t_().unsqueeze_(0).mul_(2) + 1

    check(function, torch.randn(2, 3), through=compiled(function, fullgraph=False))
