"""Convolutions, norms and resizes of any form take no slow detours, as the steps that ran show."""

import re

import pytest
import torch
import torch.nn.functional as F

from agreement import agree, channels_last, randn

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def steps(run, monkeypatch, capfd):
    """`steps(function, *arguments)` checks the result against eager's, and gives a line for each step."""
    monkeypatch.setenv("WICK_DEBUG", "times")

    def steps(function, *arguments):
        capfd.readouterr()
        agree(run, [function], *arguments, **CLOSE)
        return re.findall(r" us  (.*)", capfd.readouterr().err)

    return steps


def volume(*shape):
    return randn(*shape).contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("kernel", [(3, 1, 1), (1, 3, 3), (1, 1, 1)])
def test_a_separable_3d_convolution_copies_nothing_and_has_its_epilogue(steps, kernel):
    def block(x, weight, bias):
        return (F.conv3d(x, weight, bias, padding="same") + x).relu()

    (step,) = steps(block, volume(2, 9, 5, 4, 6), volume(9, 9, *kernel), randn(9))
    assert "conv+bias+residual+clamp" in step


def test_a_1d_convolution_has_its_activation(steps):
    lines = steps(lambda x, w, b: F.gelu(F.conv1d(x, w, b, 2)), randn(2, 7, 51), randn(7, 7, 3), randn(7))
    assert any("conv+bias+gelu" in line for line in lines)


def test_an_epilogue_follows_any_view_of_a_convolution(run):
    cases = [
        lambda x, w, b: (F.conv2d(x, w).permute(0, 2, 3, 1) + b + x).relu(),
        lambda x, w, b: F.conv2d(x, w).transpose(1, 2) + b[:, None, None],
        lambda x, w, b: F.conv2d(x, w).transpose(1, 2) + b[:, None],
        lambda x, w, b: (F.conv2d(x, w).transpose(0, 3) + x).transpose(1, 2).tanh(),
        lambda x, w, b: F.conv2d(x, w).reshape(4, 2, 8, 4) + b,
        lambda x, w, b: F.conv2d(x, w).reshape(16, 4, 4) + b[:, None],
        lambda x, w, b: F.conv2d(x, w).flip(1) + b[:, None, None],
        lambda x, w, b: F.conv2d(x, w)[:1].expand(4, 4, 4, 4) + x,
        lambda x, w, b: F.pixel_shuffle(F.conv2d(x, w), 2).sigmoid(),
    ]
    agree(run, cases, randn(4, 4, 4, 4), randn(4, 4, 1, 1), randn(4), **CLOSE)


def test_convolutions_along_depth_and_their_gradients(run):
    cases = [
        lambda x, w: F.conv3d(x, w, None, (2, 1, 1), (1, 0, 0), (1, 2, 1), 2),
        lambda x, w: F.conv3d(x, w, None, 1, (2, 0, 0), (2, 1, 1), 2),
        lambda x, w: F.conv_transpose3d(x, w, None, (2, 1, 1), (1, 0, 0), (1, 0, 0)),
        lambda x, w: F.conv_transpose3d(x, w, None, (2, 1, 1), 0, (0, 1, 0), 1, 2),
    ]
    agree(run, cases, randn(2, 6, 7, 3, 5).requires_grad_(), randn(6, 3, 3, 1, 1).requires_grad_(), **CLOSE)


def test_depthwise_convolutions_with_a_multiplier_and_their_gradients(run):
    cases = [
        lambda x, w: F.conv2d(x, w[:12], None, 2, 1, 1, 6),
        lambda x, w: F.conv2d(x, w, None, 1, 4, 2, 6),
        lambda x, w: F.conv1d(x[:, :, 0], w[:, :, 0], groups=6),
        lambda x, w: F.conv_transpose2d(x, w[:6], None, 2, 1, 1, 3),
    ]
    agree(run, cases, randn(2, 6, 7, 21).requires_grad_(), randn(18, 1, 3, 5).requires_grad_(), **CLOSE)


def test_images_of_one_channel_are_pooled_together(run):
    cases = [lambda x: F.avg_pool2d(x, 3, 2, 1), lambda x: F.max_pool2d(x, 2, return_indices=True)]
    agree(run, cases, randn(19, 1, 6, 9).requires_grad_(), **CLOSE)


def test_a_norm_over_each_channel_reads_a_channels_last_image_in_order(steps):
    lines = steps(lambda x: F.group_norm(x, 32), channels_last(randn(1, 32, 70, 71)))
    assert lines and not any("; loop" in line for line in lines)


def test_a_resize_writes_the_layout_that_its_reader_needs(steps):
    def head(x, weight):
        return F.conv2d(F.interpolate(x, (40, 44), mode="bilinear"), weight)

    lines = steps(head, randn(1, 7, 10, 11), randn(1, 7, 1, 1))
    assert not any(line.startswith("loop [1,7,40,44]") for line in lines)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_the_margins_of_images_are_written_with_their_middles(steps, mode):
    lines = steps(lambda x: F.pad(x, (2, 1, 1, 3), mode) * 2, randn(7, 23, 29, 31))
    assert [line.count("loop") for line in lines] == [9, 1]


@pytest.mark.parametrize(("size", "patch", "dilation"), [(19, 8, 1), (31, 8, 2), (1, 1, 1)])
def test_the_weight_gradient_of_patches_or_of_one_pixel_is_a_matrix_product(steps, size, patch, dilation):
    def gradient(x, grad):
        return torch.nn.grad.conv2d_weight(x, (5, 3, patch, patch), grad, patch, dilation=dilation)

    side = (size - dilation * (patch - 1) - 1) // patch + 1
    lines = steps(gradient, randn(2, 3, size, size), randn(2, 5, side, side))
    assert any("matmul" in line for line in lines)
    assert not any("conv_weight_grad" in line for line in lines)
