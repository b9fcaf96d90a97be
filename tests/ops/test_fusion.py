"""The pieces of a transformer fuse into their neighbours: each test counts the steps that really ran."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wick


@pytest.fixture
def steps(run, monkeypatch, capfd):
    """`steps(function, *arguments)` checks the result against eager's, and gives a line for each step."""
    monkeypatch.setenv("WICK_DEBUG", "times")

    def steps(function, *arguments):
        capfd.readouterr()
        result = run(function, *arguments)
        lines = re.findall(r"(?:loop \[|%\d+: ).*", capfd.readouterr().err)
        assert_close(result, function(*arguments), rtol=1e-4, atol=1e-4)
        assert wick.metrics.fallbacks() == {}
        return lines

    return steps


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


@pytest.mark.parametrize("tokens", [1, 19])
def test_a_rotary_embedding_is_one_loop_that_stores_only_its_result(steps, tokens):
    def rotary(projected, cos, sin):
        x = projected.view(1, tokens, 3, 32).transpose(1, 2)
        return x * cos.unsqueeze(1) + rotate_half(x) * sin.unsqueeze(1)

    (loop,) = steps(
        rotary, torch.randn(1, tokens, 96), torch.randn(1, tokens, 32), torch.randn(1, tokens, 32)
    )
    assert len(set(re.findall(r"store\((%\d+)", loop))) == 1


def test_a_rotation_into_its_own_input_reads_the_old_values(run):
    def rotate(x, sin):
        x.copy_(rotate_half(x) * sin)
        return x + 0

    x, sin = torch.randn(9, 32), torch.randn(32)
    assert_close(run(rotate, x.clone(), sin), rotate(x, sin))


def test_a_residual_and_an_rms_norm_are_one_pass(steps):
    def norm(x, skip, weight):
        x = x + skip
        return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))

    # The number of rows is prime, so the last block of them is shorter.
    (tiled,) = steps(norm, torch.randn(131, 192), torch.randn(131, 192), torch.randn(192))
    assert tiled.count("loop") == 3


def test_a_projection_takes_the_residual_and_the_layer_norm_is_one_pass(steps):
    def output(x, weight, bias, skip):
        return F.layer_norm(F.linear(x, weight, bias) + skip, (192,), bias, bias)

    product, tiled = steps(
        output, torch.randn(128, 24), torch.randn(192, 24), torch.randn(192), torch.randn(128, 192)
    )
    assert "matmul+bias+residual" in product
    assert tiled.count("loop") > 1


def test_a_gated_activation_needs_no_loop(steps):
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    first, second = steps(gated, torch.randn(2, 35, 8), torch.randn(250, 8), torch.randn(250, 8))
    assert "matmul+silu" in first
    assert "matmul+mul" in second


def test_a_gelu_that_is_spelled_out_ends_the_product(steps):
    def layer(x, weight, bias):
        x = torch.addmm(bias, x, weight)
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))

    (product,) = steps(layer, torch.randn(13, 8), torch.randn(8, 37), torch.randn(37))
    assert re.search(r"matmul\+bias\S*\+tanh", product)


def test_a_convolution_takes_any_activation(steps):
    def mish(x, weight):
        x = F.conv2d(x, weight, padding=1)
        return x * torch.tanh(torch.log1p(torch.exp(x)))

    lines = steps(mish, torch.randn(2, 8, 9, 9), torch.randn(20, 8, 3, 3) / 8)
    assert any("conv+exp+log1p+tanh+mul" in line for line in lines)


def test_softmax_less_its_mean_after_two_activations_is_one_pass(steps):
    def gated_softmax(x, y):
        z = F.gelu(x * y + 0.5) * torch.sigmoid(y)
        return (z - z.mean(-1, keepdim=True)).softmax(-1)

    assert len(steps(gated_softmax, torch.randn(256, 100), torch.randn(256, 100))) == 1


def test_a_gather_of_elements_joins_the_loop_that_uses_it(steps):
    lines = steps(
        lambda table, index: table.gather(1, index).exp() + 1, torch.randn(7, 11), torch.randint(11, (7, 45))
    )
    assert any(re.search(r"loop .* gather\(.* exp", line) for line in lines)


def test_a_fused_gather_still_refuses_a_bad_index(run):
    with pytest.raises((IndexError, RuntimeError), match="11"):
        run(lambda table, index: table.gather(1, index).exp(), torch.randn(7, 11), torch.full((7, 45), 11))


def test_a_fused_gather_into_its_own_table_reads_the_old_values(run):
    def shuffle(x, index):
        x[1:] = x[index] * 2
        return x + 0

    x, index = torch.randn(300), torch.randperm(299)
    assert_close(run(shuffle, x.clone(), index), shuffle(x, index))


@pytest.mark.parametrize("source", [0, 5, 6, 8, 9, 13])
def test_columns_move_in_place_unless_they_overlap(run, source, monkeypatch, capfd):
    def moved(x):
        y = x.exp()
        y[:, 7:9] = y[:, source : source + 2].clone()
        return y

    monkeypatch.setenv("WICK_DEBUG", "times")
    x = torch.randn(40 + source, 15)
    assert_close(run(moved, x), moved(x))
    assert ("cannot be in place" in capfd.readouterr().err) == (source in (6, 8))
