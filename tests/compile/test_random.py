"""Random ops on CPU tensors."""

import pytest
import torch
import torch.nn.functional as F

import wick
from compile_checks import check, compiled, counter


def many_draws(x):
    x = F.dropout(x + 1, 0.3) + torch.rand(x.shape)
    x = x * torch.randn_like(x) + torch.randint(5, x.shape[-1:])
    return F.dropout2d(x, 0.5) + torch.empty_like(x).uniform_(2, 3) + torch.empty_like(x).normal_()


@pytest.mark.parametrize("dynamic", [False, True])
def test_values_are_eagers_and_the_program_is_not_cut(dynamic):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    check(many_draws, x, through=compiled(many_draws, dynamic=dynamic))
    assert (counter("executions"), counter("random_draws")) == (1, 7)


def test_dropout_has_eagers_bits():
    check(lambda x: F.dropout(x, 0.1), torch.randn(1000), rtol=0, atol=0)


def test_draws_keep_their_order_around_one_that_needs_values():
    def function(x):
        first = torch.rand(8)
        second = torch.bernoulli((x + first).sigmoid())
        return torch.rand(8) + second, torch.rand(3)

    check(function, torch.randn(8), fallbacks={"aten::bernoulli": 1})


def test_the_generator_moves_as_in_eager():
    x, function = torch.randn(2, 3, 4, 5), compiled(many_draws)
    states = []
    for run in (many_draws, function, function):
        torch.manual_seed(2)
        run(x)
        states.append(torch.get_rng_state())
    assert torch.equal(states[0], states[1]) and torch.equal(states[0], states[2])


def test_fused_values_are_fresh_and_reproducible():
    function = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), options={"fused_random": True})
    x = torch.ones(10_000)
    torch.manual_seed(3)
    masks = [*function(x), *function(x)]
    torch.manual_seed(3)
    assert torch.equal(function(x)[0], masks[0])
    assert len({tuple(mask.tolist()) for mask in masks}) == 4
    assert all(abs((mask == 0).float().mean() - 0.25) < 0.02 for mask in masks)
    assert counter("random_draws") == 3


def test_a_draw_like_an_expanded_tensor():
    check(lambda x: torch.bernoulli(x.expand(4, 6), 0.5) + torch.rand_like(x.expand(4, 6)), torch.randn(6))


def test_a_draw_that_is_only_returned_needs_no_program_and_keeps_its_turn():
    def between(x):
        return x + torch.rand_like(x), torch.randn_like(x), x * torch.rand(3)

    x = torch.ones(3, 4).T
    for function, programs in ((lambda x: (torch.rand_like(x),), 0), (between, 2)):
        wick.metrics.reset()
        torch.manual_seed(5)
        actual = torch.compile(function, backend="wick")(x)
        torch.manual_seed(5)
        torch.testing.assert_close(actual, function(x), rtol=0, atol=0, check_stride=True)
        assert wick.metrics.counters()["executions"] == programs and not wick.metrics.fallbacks()
