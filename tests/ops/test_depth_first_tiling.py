"""Convolutions that run a tile of rows at a time have the bits of those that run one by one."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick


class Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


def layer(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU6, **more):
    more.setdefault("padding", kernel // 2)
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_()
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, groups=groups, **more), norm, activation()
    )


def random_chain(seed):
    pick = random.Random(seed).choice
    channels, wide = pick([3, 8, 20]), pick([24, 40, 64])
    kernel, dilation = pick([1, 2, 3, 5]), pick([1, 1, 2])
    geometry = {"dilation": dilation, "padding": pick(range((kernel - 1) * dilation + 1))}
    model = nn.Sequential(
        layer(channels, wide, pick([1, 4]), pick([1, 1, 2]), activation=pick([nn.SiLU, nn.ReLU])),
        layer(wide, wide, kernel, pick([1, 2, 3]), pick([wide, wide, wide // 8]), nn.Hardswish, **geometry),
        layer(wide, wide, pick([1, 3]), groups=wide),
        layer(wide, 10),
    )
    return model, torch.randn(pick([4, 5]), channels, pick([127, 170]), pick([90, 101]))


def run_on_device(model, x, disabled, threads):
    """The result without and with packed weights, and the names of the kernels."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    wick._native.override_settings(None, disabled)
    try:
        with torch.no_grad(), wick.profile(None) as profile:
            results = [model(x).cpu() for _ in range(2)]
    finally:
        wick._native.override_settings(None, None)
        torch.set_num_threads(before)
    return results, [kernel.name for kernel in profile.kernels]


def check(model, x, precision="f32"):
    with torch.no_grad():
        expected = model.eval()(x)
    model, x = model.to(wick.device()), x.to(wick.device())
    wick.set_precision(model, precision)
    together, names = run_on_device(model, x, None, 3)
    apart, plain_names = run_on_device(model, x, "depth_first_tiling", 2)
    assert any("; conv" in name for name in names)
    assert not any("; conv" in name for name in plain_names)
    tolerance = 1e-4 if precision == "f32" else 5e-2
    assert_close(apart[0], expected, atol=tolerance, rtol=tolerance)
    assert all(torch.equal(result, apart[0]) for result in together)


@pytest.mark.parametrize("seed", range(12))
def test_random_geometries(seed):
    check(*random_chain(seed))


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_block_that_adds_its_input(precision):
    block = Residual(layer(16, 96), layer(96, 96, 3, groups=96), layer(96, 16, activation=nn.Identity))
    check(block, torch.randn(2, 16, 75, 45), precision)


class Gated(nn.Module):
    """The last epilogue reads a whole image."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(layer(8, 64), nn.Conv2d(64, 8, 3, padding=1, groups=8))

    def forward(self, x):
        gate = x.contiguous(memory_format=torch.channels_last)
        return self.body(gate).tanh() * gate


def test_a_formula_at_the_end_finds_its_operands():
    check(Gated(), torch.randn(2, 8, 90, 60))


def test_a_result_that_overwrites_the_input_is_not_written_early():
    block = nn.Sequential(layer(16, 96), layer(96, 96, 3, groups=96), layer(96, 16)).eval()
    x = torch.randn(2, 16, 75, 45).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        expected = block(x)
        torch.compile(lambda x: x.copy_(block(x)), backend="wick")(x)
    assert_close(x, expected)
