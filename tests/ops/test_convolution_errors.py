"""A convolution's result takes no error from outside its window, whichever method its shape suggests."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wick

IMAGES, WEIGHT = (2, 48, 24, 24), (48, 48, 3, 3)


def all_three(x, weight, grad):
    """The convolution, and the gradients of its input and its weight."""
    geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    grads = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])
    return F.conv2d(x, weight, padding=1), *grads[:2]


def exactly(*operands):
    return [result.float() for result in all_three(*(each.double() for each in operands))]


def normal_operands():
    return torch.randn(IMAGES), torch.randn(WEIGHT) / 20, torch.randn(IMAGES) / 30


def test_sums_of_small_integers_are_exact(run):
    operands = [torch.randint(1, 9, shape) * torch.randn(shape).sign() for shape in (IMAGES, WEIGHT, IMAGES)]
    assert_close(run(all_three, *operands), exactly(*operands), rtol=0, atol=0)


def test_sums_of_positive_terms_are_accurate(run):
    operands = [torch.rand(IMAGES) ** 4000, torch.rand(WEIGHT), torch.rand(IMAGES)]
    assert_close(run(all_three, *operands), exactly(*operands), rtol=1e-3, atol=1e-30)


def test_windows_of_zeros_give_zero(run):
    x, weight, grad = normal_operands()
    x[:, :, 5:14, 6:13], grad[0, :, 9:, :11] = 0, 0
    x[:, 7, 1:] = 0
    for actual, expected in zip(run(all_three, x, weight, grad), exactly(x, weight, grad), strict=True):
        assert (expected == 0).any()
        assert torch.equal(actual == 0, expected == 0)


@pytest.mark.parametrize("fill", [-9999, 1e20])
def test_a_fill_value_reaches_only_its_windows(run, fill):
    x, weight, grad = normal_operands()
    x[0, 3, 0, 0] = x[1, 5, 10, 13] = fill
    grad[1, :, 9:12, 12:15] = 0
    assert_close(run(all_three, x, weight, grad), exactly(x, weight, grad), rtol=1e-4, atol=2e-5)


def test_a_causal_filter_does_not_see_the_future(run):
    x, weight, grad = normal_operands()
    weight.view(48, 48, 9)[..., 4:] = 0
    later = x.clone()
    later.view(2, 48, -1)[..., 250:] += 1
    first, second = (run(all_three, image, weight, grad)[0].flatten(2) for image in (x, later))
    assert torch.equal(first[..., :251], second[..., :251])


def test_the_switch_leaves_no_trace_of_other_windows(run):
    x, weight, grad = normal_operands()
    other = x.clone()
    other[:, :, 10:] += 1

    def upper_rows_agree():
        first, second = (run(all_three, image, weight, grad)[0] for image in (x, other))
        return torch.equal(first[:, :, :9], second[:, :, :9])

    assert not upper_rows_agree()
    wick._native.override_settings(None, "winograd")
    try:
        assert upper_rows_agree()
    finally:
        wick._native.override_settings(None, None)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (32, 1), (16, 4), (8, 8)])
@pytest.mark.parametrize(("geometry", "dilation"), [((1, 0, 0), 1), ((2, 1, 1), 1), ((1, (2, 0), 1), 2)])
def test_infinite_transposed_weights_meet_no_padding(on_device, channels, groups, geometry, dilation):
    x, weight = torch.randn(2, channels, 12, 12), torch.randn(channels, channels // groups, 3, 3)
    weight[1, 0, 0, 0], weight[2, -1, 2, 1] = torch.inf, torch.nan

    def transposed(x, weight):
        return F.conv_transpose2d(x, weight, None, *geometry, groups, dilation)

    assert_close(
        on_device(transposed, x, weight), transposed(x, weight), rtol=1e-4, atol=1e-4, equal_nan=True
    )
