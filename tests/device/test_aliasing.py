"""Views and in-place ops alias as eager's do."""

import math
import random

import pytest
import torch

import wick
from device_helpers import assert_equal, count


def random_dim(rng, x):
    return rng.randrange(x.dim())


def any_window(rng, x):
    """An `as_strided` anywhere in the storage, whose elements may overlap."""
    room = x.untyped_storage().nbytes() // x.element_size()
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    strides = [rng.randint(0, 5) for _ in shape]
    spare = room - 1 - sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    offset = rng.randint(0, spare)
    return lambda t: t.as_strided(shape, strides, offset)


def random_view(rng, x):
    dim, other = random_dim(rng, x), random_dim(rng, x)
    size = x.shape[dim]
    start, step, length = rng.randrange(size), rng.randint(1, 2), rng.randint(1, size)
    order = rng.sample(range(x.dim()), x.dim())
    factor = rng.choice([n for n in range(1, 7) if x.numel() % n == 0])
    return rng.choice(
        [
            lambda t: t.permute(order),
            lambda t: t[(slice(None),) * dim + (slice(start, None, step),)],
            lambda t: t.select(dim, start),
            lambda t: t.reshape(factor, -1),
            lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], 2, *t.shape[dim:]),
            lambda t: t.unfold(dim, length, step),
            lambda t: t.diagonal(0, dim, other),
            lambda t: t.split(length, dim)[-1],
            lambda t: t.data,
            any_window(rng, x),
        ]
    )


def is_free_of_overlap(x):
    positions = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride(), x.storage_offset())
    return positions.unique().numel() == x.numel()


def assign_data(t, other):
    t.data = other


def resize(t, shape):
    """Memory that `resize_` adds is not initialised, so this fills it."""
    old = t.untyped_storage().nbytes() // t.element_size()
    t.resize_(shape)
    t.new_empty(0).set_(t.untyped_storage())[old:] = 0


def random_step(rng, x, other):
    """A function of two tensors, which may return a new one for the pool. Values stay small whole numbers."""
    number, dim = rng.randint(-4, 4), random_dim(rng, x)
    view = random_view(rng, x)
    host = torch.randint(-9, 9, x.shape[::-1]).permute(*reversed(range(x.dim())))
    shape = [rng.randint(1, 6), rng.randint(1, 6)]
    steps = [lambda t, _: view(t)] * 8 + [
        lambda t, _: t * 2 % 7,
        lambda t, _: t.clone(),
        lambda t, _: t.contiguous(),
        lambda t, _: t.sort(dim).values,
        lambda t, _: t.unique(return_inverse=True)[1].to(t.dtype),  # reads a count
        lambda t, _: t.fill_(number),
        lambda t, _: t.transpose_(0, dim),
        lambda t, u: t.set_(u),
        assign_data,
        lambda t, _: resize(t, shape),
    ]
    if is_free_of_overlap(x):
        steps += 2 * [
            lambda t, _: t.add_(number),
            lambda t, _: t.neg_(),
            lambda t, _: t.copy_(host),
            lambda t, _: t.copy_(t.flip(dim)),
            lambda t, u: t.sub_(u.amax()),
            lambda t, u: torch.add(t.clone(), u.amin(), out=t),
            lambda t, _: t.index_fill_(dim, torch.tensor([0], device=t.device), number),
            lambda t, _: t.nextafter_(t.clone()),
            lambda t, _: t.view(torch.int32).bitwise_xor_(-(2**31)).view(torch.float32),
        ]
    if (
        is_free_of_overlap(x)
        and x.shape == other.shape
        and x.untyped_storage() is not other.untyped_storage()
    ):
        steps += 8 * [lambda t, u: t.copy_(u), lambda t, u: t.add_(u)]
    return rng.choice(steps)


def geometry(x):
    """The stride of a dimension of size 1 places no element."""
    return x.storage_offset(), [
        (size, size > 1 and stride) for size, stride in zip(x.shape, x.stride(), strict=True)
    ]


def run_program(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.randint(2, 4) for _ in range(rng.randint(2, 4))]
    eager = [torch.randint(-9, 9, shape).float() for _ in range(2)]
    lazy = [x.to(device) for x in eager]
    for _ in range(50):
        i, j = rng.randrange(len(eager)), rng.randrange(len(eager))
        try:
            step = random_step(rng, eager[i], eager[j])
            expected = step(eager[i], eager[j])
        except (RuntimeError, ValueError):
            continue  # not every step suits every tensor
        actual = step(lazy[i], lazy[j])
        if expected is not None and expected is not eager[i]:
            assert geometry(actual) == geometry(expected)
            if 0 < expected.dim() <= 6 and 0 < expected.numel() <= 1000:
                eager.append(expected)
                lazy.append(actual)
        chance = rng.random()
        if chance < 0.08:
            wick.sync()
        elif chance < 0.2:
            assert_equal(lazy[j], eager[j])
        elif chance < 0.35 and len(eager) > 2:
            del eager[j], lazy[j]
    for actual, expected in zip(lazy, eager, strict=True):
        assert_equal(actual, expected)
        assert geometry(actual) == geometry(expected)


@pytest.mark.parametrize("seed", range(100))
def test_random_programs(device, seed):
    run_program(seed, device)


@pytest.mark.slow
def test_many_random_programs(device):
    for seed in range(100, 1000):
        run_program(seed, device)


def both(device, *shape):
    x = torch.arange(float(math.prod(shape))).view(shape)
    return x.to(device), x


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[:, 0].add_(x[:, 1]),
        lambda x: x[::2].copy_(x[1::2]),
        lambda x: x[:2].mul_(x[2:]),
        lambda x: x.add_(x),
        lambda x: x.__setitem__(1, x[1].add_(1)),
        lambda x: x[0, :1].expand(3).fill_(9),
        lambda x: x.T[1:].zero_(),
        lambda x: x.copy_(x.flip(0, 1)),
        lambda x: torch._foreach_add_([x, x], 1),
        lambda x: torch._foreach_mul_([x[0], x[1]], [x[1], x[0]]),
    ],
)
def test_writes_within_one_storage_are_recorded(device, write):
    actual, expected = both(device, 4, 4)
    write(actual)
    write(expected)
    assert count("executions") == 0
    assert_equal(actual, expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x[0].expand(2, 4).add_(1),
        lambda x: x[0].expand(2, 4).copy_(torch.ones(2, 4)),
        lambda x: x.index_copy_(0, torch.arange(4, device=x.device), x),
    ],
)
def test_overlapping_writes_are_refused_as_in_eager(device, write):
    actual, expected = both(device, 4, 4)
    for x in (actual, expected):
        with pytest.raises(RuntimeError, match="single memory location"):
            write(x)
    assert_equal(actual, expected)


def test_views_of_other_dtypes(device):
    actual, expected = both(device, 3, 4)
    for x in (actual, expected):
        x.view(torch.int16)[1] += 128
        x.view(torch.float64)[2] *= -1
        torch.view_as_complex(x.view(6, 2))[0] *= 2j
        x += x.view(torch.int32) % 2
    assert_equal(actual, expected)


def test_a_view_of_another_dtype_on_an_odd_number_of_bytes(device):
    expected = torch.arange(7, dtype=torch.uint8)
    actual = expected.to(device)
    for x in (actual, expected):
        x[:4].view(torch.int32).add_(1)
    assert_equal(actual, expected)


def test_views_follow_a_storage_that_grows(device):
    x = torch.arange(4.0, device=device)
    view = x[1:3]
    x.resize_(2, 50)[0, 1] = 9
    assert view.tolist() == [9, 2]
    assert view.untyped_storage().nbytes() == 400


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("size", [0, 2, 6, 20])
@pytest.mark.parametrize("function", [torch.exp, torch.linalg.pinv])
def test_out_tensors_are_resized(device, function, size):
    actual, expected = both(device, 2, 3)
    out = torch.zeros(size, device=device)
    assert function(actual, out=out) is out
    torch.testing.assert_close(out.cpu(), function(expected))


def address_of(tensor):
    return wick._native.device_peek(tensor).data_ptr()


def test_a_dead_buffer_is_updated_in_place(device):
    cache = torch.zeros(512, 8).to(device)
    address = address_of(cache)
    cache.index_copy_(0, torch.tensor([3, 5], device=device), torch.ones(2, 8, device=device))
    cache[7] = 2
    cache.mul_(2)
    assert address_of(cache) == address
    assert cache.sum().item() == 64


def test_a_buffer_that_is_still_needed_is_not_overwritten(device):
    x = torch.ones(64).to(device)
    doubled, snapshot = x * 2, x.clone()
    x.add_(5)
    assert (x[0].item(), doubled[0].item(), snapshot[0].item()) == (6, 2, 1)


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x: torch.slice_scatter(x, x[:1] + 100, 0, 1, 2),
        lambda x: torch.select_scatter(x, x[0] + 100, 0, 1),
        lambda x: torch.diagonal_scatter(x, x.diagonal() + 100),
        lambda x: torch.ops.aten.copy(x, x + 100),
    ],
)
def test_a_scatter_into_a_view_keeps_the_storage_around_it(device, scatter):
    whole = torch.arange(24.0).view(8, 3)
    actual, expected = scatter(whole.to(device)[2:5, :2]), scatter(whole[2:5, :2])
    assert (actual.stride(), actual.storage_offset()) == (expected.stride(), expected.storage_offset())
    assert_equal(actual.as_strided((24,), (1,), 0), expected.as_strided((24,), (1,), 0))
