"""Convolution, pooling and resizing beyond float32 images; grid sampling, and wide matrix products."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import wick
from agreement import agree, agree_exactly, channels_last, randn

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def leaves(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]


def test_convolution_of_volumes(run):
    cases = [
        lambda x, w: F.conv3d(x, w, w[:, 0, 0, 0, 0], (2, 1, 2), (1, 0, 2), (1, 2, 1), groups=2),
        lambda x, w: F.conv3d(x[:, 1:3], w, None, (1, 2, 1), (2, 1, 0), (2, 1, 1)),
        lambda x, w: F.conv_transpose3d(x, w, None, (2, 1, 1), (1, 0, 1), (1, 0, 0), groups=2),
    ]
    agree(run, cases, *leaves((2, 4, 5, 6, 7), (4, 2, 3, 2, 3)), **CLOSE)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_float64_convolution(on_device, rank):
    conv, transposed = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")
    cases = [
        lambda x, w: (conv(x, w, None, 2, 1, 2, 2), conv(x[:0], w, groups=2)),
        lambda x, w: (transposed(x, w, None, 2, 1, 1, 2), transposed(x, w, None, 1, 0, 2, 1, 3)),
    ]
    agree(
        on_device, cases, *leaves((2, 4, *(5, 6, 7)[:rank]), (4, 2, *(3, 2, 3)[:rank]), dtype=torch.float64)
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int32, torch.uint8], ids=str)
def test_wide_products(on_device, dtype):
    a, b = (torch.randint(-(2**40), 2**40, shape) for shape in ((2, 13, 300), (2, 300, 141)))
    a, b = (each.to(dtype) / 2**40 if dtype.is_floating_point else each.to(dtype) for each in (a, b))
    agree(on_device, [lambda a, b: (a @ b, b.mT @ a.mT, a[0, :, ::2] @ b[1, ::2, :5])], a, b)


def pools(x):
    return [
        F.max_pool3d(x, (2, 3, 2), (2, 1, 3), 1, (1, 2, 1), ceil_mode=True, return_indices=True),
        F.adaptive_max_pool3d(x, (2, 9, 5), return_indices=True),
        F.adaptive_max_pool2d(x[0], (4, 5), return_indices=True),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pooling_of_volumes_and_adaptive_pooling(run, dtype):
    cases = [
        pools,
        lambda x: [F.avg_pool3d(x, 3, 2, 1, True, counts) for counts in (False, True)],
        lambda x: (F.adaptive_avg_pool3d(x, (3, 4, 20)), F.avg_pool2d(x[0], 2, divisor_override=3)),
    ]
    agree(run, cases, *leaves((2, 3, 5, 7, 19), dtype=dtype))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_maxima_of_ties_and_nans(on_device, memory_format):
    x = torch.tensor([1, 1, 0, -math.inf, -math.inf, 0, 1, math.nan])[torch.randint(8, (2, 9, 4, 6, 11))]
    cases = [pools, lambda x: pools(x.nan_to_num(0, neginf=-math.inf))]
    agree_exactly(on_device, cases, x.contiguous(memory_format=memory_format))


def test_pooling_of_integers_and_empty_batches(on_device):
    cases = [
        lambda x: (
            F.max_pool2d(x, 2, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1),
            F.conv2d(x, x[..., :2, :3]),
        ),
        lambda x: (F.avg_pool2d(x[:0].float(), 2), F.adaptive_max_pool2d(x[:0].float(), 4)),
    ]
    agree_exactly(on_device, cases, torch.randint(-(2**55), 2**55, (2, 3, 6, 7)))


def test_fractional_pooling_and_unpooling(run):
    def pooled_and_unpooled(x, samples):
        y, index = F.max_pool3d(x, 2, return_indices=True)
        return F.max_unpool3d(y, index, 2, output_size=x.shape[2:])

    cases = [
        lambda x, u: F.fractional_max_pool3d(x, 2, (3, 4, 6), return_indices=True, _random_samples=u),
        lambda x, u: F.fractional_max_pool2d(x[:, :, 0], (3, 2), (3, 7), _random_samples=u[..., :2].clone()),
        pooled_and_unpooled,
    ]
    agree(run, cases, *leaves((2, 3, 5, 7, 11)), torch.rand(2, 3, 3))


def test_unpooling_refuses_a_bad_index(run):
    with pytest.raises(RuntimeError, match="invalid max index: 16"):
        run(lambda x, index: F.max_unpool2d(x, index, 2), torch.ones(2, 2, 2), torch.full((2, 2, 2), 16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_resizing(on_device, dtype):
    def resized(x):
        options = itertools.product(("bilinear", "bicubic"), (False, True), (False, True), ((5, 40), (17, 4)))
        return [
            F.interpolate(x, size, None, mode, aligns, antialias=aa) for mode, aligns, aa, size in options
        ]

    cases = [resized, lambda x: resized(channels_last(x)), lambda x: F.interpolate(x, (7, 31))]
    agree(on_device, cases, *leaves((2, 3, 12, 19), dtype=dtype), **CLOSE)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("trains", [False, True])
def test_compiled_resizing_keeps_eagers_values_and_layout(fresh_dynamo, dynamic, trains):
    def resized(x):
        return F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(
            x, (3, 9), mode="nearest-exact"
        )

    def compiled(function, *arguments):
        return torch.compile(function, backend="wick", dynamic=dynamic)(*arguments)

    x = channels_last(randn(2, 4, 5, 7)).requires_grad_(trains)
    agree(compiled, [resized], x)
    if not trains:
        with wick.profile(None) as profile:
            assert compiled(resized, x)[0].stride() == resized(x)[0].stride()
        assert "resample" in str(profile)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(on_device, mode):
    options = list(itertools.product(("zeros", "border", "reflection"), (False, True)))
    cases = [lambda x, grid: [F.grid_sample(x, grid, mode, *each) for each in options]]
    agree(on_device, cases, *leaves((2, 3, 5, 8), (2, 4, 9, 2)), **CLOSE)
    agree(on_device, cases, *leaves((1, 2, 1, 3), (1, 1, 7, 2), dtype=torch.float64))
    edges = torch.cat([torch.linspace(-2, 2, 33), torch.tensor([-1 / 3, 0.2, 0.6])])
    agree(on_device, cases, randn(1, 2, 5, 4), torch.cartesian_prod(edges, edges)[None, None], **CLOSE)
    if mode != "bicubic":
        agree(on_device, cases, *leaves((2, 3, 4, 5, 6), (2, 3, 2, 4, 3)), **CLOSE)


def test_grid_sample_of_nan(run):
    grid = torch.tensor([[[[math.nan, 0], [0, math.inf], [0.5, 1e30]]]])
    cases = [lambda x, grid: F.grid_sample(x, grid, align_corners=False)]
    agree(run, cases, channels_last(randn(1, 3, 4, 4)), grid)
