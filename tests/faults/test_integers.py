"""What other compilers get wrong about integers."""

import pytest
import torch

from agreement import agree_exactly

SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS = [torch.uint8, *SIGNED]


def extremes(dtype):
    info = torch.iinfo(dtype)
    return torch.tensor(
        [info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max, 0, 1, 7], dtype=dtype
    )


def test_small_types_widen_in_sums(run):
    def sums(*tensors):
        return [(x.sum(), x.cumsum(0), x[:3].prod(), x.sum(dtype=x.dtype)) for x in tensors]

    full = [torch.full((300,), torch.iinfo(dtype).max, dtype=dtype) for dtype in INTEGERS]
    agree_exactly(run, [sums], *full, torch.ones(300, dtype=torch.bool))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_overflow_wraps_after_every_op(run, dtype):
    cases = [
        lambda x, y: (x + y, x - y, x * y, -x, x.abs(), x**3, x << 3, x.square()),
        # Each of these differs if the first result stays in a wider register.
        lambda x, y: ((x + y) > x, (x * y) >> 1, (x + y) // 2, (-x).float(), (x * 3).long(), (x + y).amax(0)),
    ]
    agree_exactly(run, cases, extremes(dtype), extremes(dtype)[:, None])


def test_narrowing_keeps_the_low_bits(run):
    cases = [lambda x: [x.to(dtype).long() for dtype in (*INTEGERS, torch.bool)]]
    agree_exactly(run, cases, torch.tensor([-1, 128, 256, 257, -129, 2**15, 2**31, 2**32, 2**63 - 1]))


def test_int64_never_passes_through_a_float(run):
    cases = [
        lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 3, x % (2**53 + 1)),
        lambda x, y: (x == 2**53 + 1, x > 2**53, x + (2**53 + 1), x.clamp(max=2**53 + 1), x.maximum(y)),
        lambda x, y: (x.argmax(), x.cumsum(0), x @ x, x.sort(), x.new_full((2,), 2**62 + 1), torch.gcd(x, y)),
        lambda x, y: torch.arange(2**53, 2**53 + 5, device=x.device),
    ]
    x = torch.tensor([2**53, 2**53 + 1, 2**62 + 1, 2**63 - 2, 2**63 - 1, -(2**63) + 1])
    agree_exactly(run, cases, x, torch.tensor([[1], [3], [-7], [2**53 + 1]]))


def test_floor_division_and_remainder_follow_the_signs(run):
    def divisions(*tensors):
        pairs = [(x, x[x.shape[0] // 2 + 1 :, None] * sign) for x in tensors for sign in (1, -1)]
        return [(x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")) for x, y in pairs]

    def by_numbers(*tensors):
        return [(x // number, x % number) for x in tensors[::3] for number in (4, -4, 3, -1)]

    tensors = [torch.arange(-7, 8).to(dtype) for dtype in (*SIGNED, torch.float32)]
    agree_exactly(run, [divisions, by_numbers], *tensors)


def test_shifts_by_too_much(run):
    cases = [lambda x, n: [(y << n.to(y.dtype), y >> n.to(y.dtype)) for y in map(x.to, INTEGERS)]]
    agree_exactly(
        run, cases, torch.tensor([[-100], [1], [100]]), torch.tensor([-1, 0, 7, 8, 16, 31, 32, 63, 64])
    )


def test_shifts_in_place(run):
    agree_exactly(run, [lambda x: x.__ilshift__(3), lambda x: x.__irshift__(x % 9)], extremes(torch.int8))


def test_flags_stay_zero_or_one(run):
    cases = [lambda x, y: [z.int() for z in (x + y, x * y, ~x, x.maximum(y), x.int().mul(2).bool(), x > y)]]
    agree_exactly(run, cases, torch.tensor([False, True]), torch.tensor([[False], [True]]))


def test_mixed_integers_promote_as_in_eager(run):
    cases = [
        lambda small, signed: (small + signed, small - signed, small < signed, small / signed),
        lambda small, signed: (small + 200, small - 201, small * signed[0].long(), small == -56, small > -1),
        lambda small, signed: (
            small.add(small, alpha=-2),
            small.new_full((2,), -1),
            small.sub(small, alpha=3),
        ),
    ]
    agree_exactly(
        run, cases, torch.tensor([200, 3], dtype=torch.uint8), torch.tensor([-100, 127]).to(torch.int8)
    )
