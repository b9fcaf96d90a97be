"""Random numbers on the device."""

import contextlib
import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import wick
from device_helpers import count

DRAWS = {
    "rand": lambda device, **options: torch.rand(200, device=device, **options),
    "randn": lambda device, **options: torch.randn(200, device=device, **options),
    "randint": lambda device, **options: torch.randint(1000, (200,), device=device, **options),
    "bernoulli_": lambda device, **options: torch.empty(200, device=device).bernoulli_(0.5, **options),
    "randperm": lambda device, **options: torch.randperm(200, device=device, **options),
    "multinomial": lambda device, **options: torch.ones(200, device=device).multinomial(50, **options),
    "complex": lambda device, **options: torch.randn(200, dtype=torch.complex64, device=device, **options),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


@each_draw
def test_draws_follow_the_seed_and_the_saved_state(device, draw):
    cpu_state = torch.get_rng_state()
    first = draw(device).cpu()
    state = torch.wick.get_rng_state()
    second = draw(device).cpu()
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)

    torch.wick.set_rng_state(state)
    assert torch.equal(draw(device).cpu(), second)
    torch.manual_seed(0)
    assert torch.equal(draw(device).cpu(), first)
    torch.manual_seed(2**64 - 1)
    assert not torch.equal(draw(device).cpu(), first)


@each_draw
def test_a_cpu_generator_stands_in_for_the_devices(device, draw):
    state, generator = torch.wick.get_rng_state(), torch.Generator().manual_seed(3)
    first, second = (draw(device, generator=generator).cpu() for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(draw(device, generator=generator.manual_seed(3)).cpu(), first)
    assert torch.equal(torch.wick.get_rng_state(), state)


def test_a_cached_program_gives_new_values(device):
    x = torch.ones(4000).to(device)
    masks = [torch.nn.functional.dropout(x, 0.25).cpu() for _ in range(4)]
    assert (count("compiles"), wick.metrics.fallbacks()) == (1, {})
    assert len({tuple(mask.tolist()) for mask in masks}) == 4
    assert all(0.2 < (mask == 0).float().mean() < 0.3 for mask in masks)


def test_values_do_not_depend_on_barriers(device):
    def draw(barrier):
        torch.manual_seed(5)
        first = torch.rand(10, device=device)
        barrier()
        second = torch.randn(10, device=device)
        return second.tolist(), first.tolist()

    assert draw(wick.sync) == draw(lambda: None)


def test_a_wrong_state_is_refused(device):
    with pytest.raises(TypeError, match="16-byte"):
        torch.wick.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_without_arguments_on_the_device_replays_its_dropout(device, use_reentrant):
    weight = torch.ones(64, device=device, requires_grad=True)
    dummy = torch.ones(1, requires_grad=True)
    result = checkpoint(
        lambda _: torch.dropout(weight, 0.5, True).square(), dummy, use_reentrant=use_reentrant
    )
    state = torch.wick.get_rng_state()
    result.sum().backward()
    assert torch.equal(weight.grad, 2 * result)
    assert torch.equal(torch.wick.get_rng_state(), state)


def test_checkpoints_of_fake_and_meta_tensors_still_run(device):
    for place, mode in (("cpu", FakeTensorMode()), ("meta", contextlib.nullcontext())):
        with mode:
            x = torch.ones(3, device=place, requires_grad=True)
            checkpoint(torch.sin, x, use_reentrant=False).sum().backward()
            assert x.grad.shape == (3,)


@each_draw
def test_the_device_has_generators_of_its_own(device, draw):
    generator = torch.Generator(device).manual_seed(3)
    assert (generator.device, isinstance(generator, torch.Generator)) == (device, True)
    twins = [generator.clone_state(), copy.deepcopy(generator), torch.Generator(device="wick").manual_seed(3)]
    first, second = (draw(device, generator=generator).cpu() for _ in range(2))
    assert not torch.equal(first, second)
    for twin in twins:
        assert twin.device == device
        assert torch.equal(draw(device, generator=twin).cpu(), first)
    assert type(torch.Generator()) is type(torch.Generator("cpu")) is torch.Generator
