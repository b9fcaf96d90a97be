"""What other compilers get wrong about shapes."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import wick
from agreement import agree, agree_exactly, randn


def test_tensors_without_dimensions(run):
    cases = [
        lambda x: (x + x, x.sum(), x.mean(0), x.max(0), x.log_softmax(0), x.cumprod(-1), x.sort(), x.flip(0)),
        lambda x: (x[None], x.expand(2, 3), torch.stack([x, x]), x.repeat(2), x.t(), x.unfold(0, 1, 1)),
        lambda x: (
            x.gather(0, x.long() * 0),
            x.index_select(0, x.long() * 0),
            x.masked_fill(x > 0, 1),
            x.any(),
        ),
    ]
    agree(run, cases, torch.tensor(2.5, requires_grad=True))


def test_empty_tensors(run):
    cases = [
        lambda e, x: (
            e.exp(),
            e.sum(),
            e.sum(0),
            e.sum(1),
            e.mean(0),
            e.amax(1),
            e.all(0),
            e.any(),
            e.argmax(1),
        ),
        lambda e, x: (
            e.softmax(0),
            e.cumsum(0),
            e.sort(0),
            e.logsumexp(0),
            e.norm(dim=0),
            e.detach().prod(0),
        ),
        lambda e, x: (
            torch.cat([e, x, e]),
            e @ x.T,
            e.T @ e,
            x[e[:, 0].long()],
            x[2:2] + e,
            F.pad(e, (0, 0, 1, 1)),
        ),
        lambda e, x: (
            F.layer_norm(e, [3], x[0], x[1]),
            F.linear(e, x, x[:, 0]),
            x.index_add(0, e[:, 0].long(), e),
        ),
    ]
    agree(run, cases, torch.zeros(0, 3, requires_grad=True), randn(4, 3).requires_grad_())


def around_the_vector_widths(x):
    """What lies beyond the edge is NaN or large, so a lane too many shows in every result."""
    return [x + 1, x.sum(), x.sum(0), x.amax(1), x.argmin(1), (x < 50).all(), x.cumsum(1), x.T.contiguous()]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8], ids=str
)
def test_sizes_around_the_vector_width(dtype):
    widths = [width + step for width in (2, 8, 16, 32, 64, 256, 1024) for step in (-1, 0, 1)]
    wick.metrics.reset()
    for rows, width in itertools.product((1, 9), widths):
        whole = torch.full((rows + 1, width + 3), torch.nan if dtype.is_floating_point else 100).to(dtype)
        whole[:rows, 1 : width + 1] = torch.randint(-3, 1, (rows, width))
        ours, eagers = (
            around_the_vector_widths(x[:rows, 1 : width + 1]) for x in (whole.to(wick.device()), whole)
        )
        torch.testing.assert_close([y.cpu() for y in ours], eagers, msg=f"{rows} × {width}")
    assert wick.metrics.fallbacks() == {}


def test_a_write_stops_at_the_edge(run):
    def write(x):
        for row, width in enumerate((1, 7, 8, 9, 15, 17, 33)):
            x[row, 1 : 1 + width].mul_(2)
        return x

    agree_exactly(run, [write], randn(7, 40))


@pytest.mark.parametrize("size", [5, 6])
def test_ceil_mode_pooling_and_its_gradient(run, size):
    """With some of these, the last window would start in the padding, and so is dropped."""

    def pools(x):
        return [
            pool
            for kernel, stride, padding in ((2, 2, 1), (3, 2, 0), (3, 3, 1), (1, 4, 0))
            for pool in (
                F.max_pool2d(x, kernel, stride, padding, ceil_mode=True),
                F.avg_pool2d(x, kernel, stride, padding, ceil_mode=True),
                F.avg_pool2d(x, kernel, stride, padding, ceil_mode=True, count_include_pad=False),
            )
        ]

    cases = [
        pools,
        lambda x: (
            F.max_pool1d(x[0], 2, 3, 1, 2, ceil_mode=True),
            F.avg_pool1d(x[0], 3, 2, 1, ceil_mode=True),
        ),
        lambda x: (F.max_pool3d(x, 2, 2, 1, ceil_mode=True), F.avg_pool3d(x, 3, 2, 1, ceil_mode=True)),
    ]
    agree(run, cases, (randn(2, 3, size, size + 2) - 5).requires_grad_(), rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_with_dilation(run):
    """An even kernel with an odd dilation needs more padding on one side."""
    cases = [
        lambda x, w: [F.conv2d(x, w, padding="same", dilation=dilation) for dilation in (1, 2, 3, (3, 2))],
        lambda x, w: F.conv1d(x[:, :, 0], w[:, :, 0], padding="same", dilation=3),
        lambda x, w: F.conv2d(x, w[:, :1], padding="same", dilation=3, groups=4),
        lambda x, w: F.conv3d(x[:, None], w[:, None], padding="same", dilation=(1, 3, 2)),
    ]
    agree(
        run,
        cases,
        randn(2, 4, 7, 6).requires_grad_(),
        randn(4, 4, 3, 4).requires_grad_(),
        rtol=1e-4,
        atol=1e-4,
    )


def test_batch_norm_of_a_strided_input_into_out(on_device):
    """Eager scrambles the elements here, so its functional op is the judge."""

    def into_out(x):
        out = x.new_empty(x.shape), x.new_empty(3), x.new_empty(3)
        return torch.native_batch_norm(x.mT, None, None, None, None, True, 0.1, 1e-5, out=out)

    x = randn(2, 3, 4, 4)
    expected = torch.native_batch_norm(x.mT, None, None, None, None, True, 0.1, 1e-5)
    torch.testing.assert_close(tuple(on_device(into_out, x)), expected)


HUGE = 2**31 + 64


def corners(x):
    matrix, last = x.view(-1, 64), x.new_full((1,), HUGE - 1, dtype=torch.int64)
    return x.sum(), x.argmax(), matrix.amax(0), matrix[-1] * 2, x[last], matrix.T[-1, -2:] + 1, x.flip(0)[:2]


@pytest.mark.slow
def test_reading_more_than_2_to_the_31_elements(run):
    x = torch.zeros(HUGE, dtype=torch.int8)
    x[5], x[2**31], x[-1] = 1, 2, 3
    total, position, columns, row, taken, column, flipped = (y.tolist() for y in run(corners, x))
    assert (total, position, taken, column, flipped) == (6, HUGE - 1, [3], [1, 4], [3, 0])
    assert (columns, row) == ([2, 0, 0, 0, 0, 1, *[0] * 57, 3], [4, *[0] * 62, 6])
    assert wick.metrics.fallbacks() == {}


@pytest.mark.slow
def test_writing_more_than_2_to_the_31_elements(run):
    def write(row, index):
        return (row.expand(HUGE // 64, 64) + 1).view(-1).index_fill_(0, index, 100)

    y = run(write, torch.arange(64, dtype=torch.int8), torch.tensor([HUGE - 2]))
    assert y[-3:].tolist() == [62, 100, 64]
    assert torch.equal(y.view(-1, 64)[:-1:4099], torch.arange(1, 65, dtype=torch.int8).expand(8187, 64))
    assert wick.metrics.fallbacks() == {}


@pytest.mark.slow
def test_counting_past_2_to_the_31(run):
    def count(flag):
        return flag.expand(HUGE).sum(), flag.expand(HUGE).count_nonzero()

    assert [y.item() for y in run(count, torch.tensor([True]))] == [HUGE, HUGE]
