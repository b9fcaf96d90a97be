"""Quantized weights: their error, and that they are alike on both front ends and in a file."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import wick
from reduced import compiled, each_front_end, error, on_device, perceptron
from wick import _native, _quantized

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

each_width = pytest.mark.parametrize("weights", ["int8", "int4"])
# Bounds on the relative error.
ERRORS = {"int8": (1e-3, 2e-2), "int4": (1e-2, 2e-1)}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Language(nn.Module):
    """Has a weight of each width, one that is stored transposed, one that is computed, and a tied table."""

    def __init__(self, words=700):
        super().__init__()
        self.table, self.up = nn.Embedding(words, 64), nn.Linear(64, 128)
        self.down = nn.Parameter(torch.randn(128, 64) / 8)
        self.halves = nn.ParameterList(torch.randn(32, 64) / 8 for _ in range(2))

    def forward(self, words):
        x = self.table(words)
        x = x + self.up(x).relu() @ self.down
        return nn.functional.linear(x @ torch.cat([*self.halves]), self.table.weight)


@each_width
def test_a_language_model_has_the_same_bits_on_both_front_ends_and_from_a_file(weights, tmp_path):
    model, words, path = Language(), torch.randint(700, (2, 9)), tmp_path / "model.wick"
    sizes = ({0: Dim("batch"), 1: Dim("length")},)
    wick.export(
        model, (torch.randint(700, (3, 4)),), path, dynamic_shapes=sizes, options={"weights": weights}
    )
    result = wick.load(path)(words)
    assert ERRORS[weights][0] < error(result, model(words)) < ERRORS[weights][1]
    assert torch.equal(compiled(model, weights=weights)(words), result)
    # The device quantizes no computed weight.
    assert error(on_device(model, weights=weights)(words), model(words)) < ERRORS[weights][1]
    with pytest.raises(IndexError, match="700 is out of bounds"):
        wick.load(path)(torch.full((2, 2), 700))


@pytest.mark.parametrize(("weights", "bits"), [("int8", 9), ("int4", 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_holds_each_weight_once_and_only_quantized(weights, bits, dtype, tmp_path):
    model, words, path = Language(4000).to(dtype), torch.randint(4000, (2, 9)), tmp_path / "model.wick"
    programs = {
        name: torch.export.export(model, (x,)) for name, x in (("many", words), ("one", words[:1, :1]))
    }
    wick.export(programs, path, options={"weights": weights})
    assert 8 * path.stat().st_size < bits * sum(each.numel() for each in model.parameters())
    assert error(wick.load(path).many(words), model(words)) < ERRORS[weights][1]


class Batches(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.experts = nn.Parameter(torch.randn(96, 200)), nn.Parameter(torch.randn(3, 200, 96))

    def forward(self, x):
        return torch.bmm(torch.bmm(x, self.shared.expand(len(x), -1, -1)), self.experts)


def test_batches_of_products_are_quantized(tmp_path):
    model, x, path = Batches(), torch.randn(3, 5, 96), tmp_path / "model.wick"
    wick.export(model, (x,), path, options={"weights": "int4"})
    assert path.stat().st_size < 4 * 96 * 200
    result = wick.load(path)(x)
    assert 1e-2 < error(result, model(x)) < 2e-1
    assert all(torch.equal(reduce(model, weights="int4")(x), result) for reduce in (compiled, on_device))


@each_front_end
def test_a_vocabulary_is_quantized_and_keeps_its_padding_and_a_small_table_stays_exact(reduce):
    vocabulary, small, words = nn.Embedding(700, 64), nn.Embedding(100, 64), torch.arange(100)
    vocabulary.weight.add_(1)[7] = 0
    call = reduce(vocabulary, weights="int4")
    assert 1e-3 < error(call(words), vocabulary(words)) < 3e-2
    assert not call(words)[7].any()
    assert torch.equal(reduce(small, weights="int4")(words), small(words))
    with pytest.raises(IndexError):
        call(words + 650)


def test_a_tied_table_is_quantized_once():
    model, words = Language(), torch.randint(700, (2, 9))
    before = wick.metrics.counters()["weight_packs"]
    compiled(model, weights="int4")(words)
    assert wick.metrics.counters()["weight_packs"] - before == 4


def rounded(weight, name, importance=None):
    format, (columns, channels) = _native.FORMATS.index(name), weight.shape
    data = _quantized.quantize(weight[None], format, importance)
    return _quantized.embedding(torch.arange(columns), data, format, columns, channels, torch.float32)


def test_the_search_beats_the_scale_that_spans_a_run():
    runs = torch.randn(256, 8, 32)
    scales = runs.gather(2, runs.abs().argmax(2, keepdim=True)) / -8
    plain = (runs / scales).round().clamp(-8, 7) * scales
    assert error(rounded(runs.flatten(1), "int4"), runs.flatten(1)) < 0.97 * error(plain, runs)


def test_columns_and_channels_of_any_size_keep_their_digits():
    sizes = 10 ** torch.randint(-12, 12, (64, 1)).float() * 10 ** torch.randint(-3, 3, (96,)).float()
    weight = torch.randn(64, 96)
    assert error(rounded(weight * sizes, "int8") / sizes, weight) < 2e-2


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_weight_that_is_not_finite_spoils_its_column_alone(value):
    weight = torch.randn(40, 64)
    weight[3, 5] = value
    result, others = rounded(weight, "int8"), torch.arange(40) != 3
    assert result[3].isnan().all()
    assert error(result[others], weight[others]) < 1e-2


@each_front_end
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_are_quantized_too(reduce, dtype):
    model, x = perceptron().to(dtype), torch.randn(3, 70, dtype=dtype)
    result = reduce(model, weights="int4")(x)
    assert result.dtype == dtype
    assert 2e-2 < error(result, model(x)) < 2e-1


@each_front_end
@pytest.mark.parametrize(("weights", "most"), [("int8", 2e-2), ("int4", 2e-1)])
def test_huge_inputs_to_channels_that_barely_vary_cost_the_others_nothing(reduce, weights, most):
    """As in GPT-2's last layer. What all outputs share is left out, as a softmax would."""
    model, x = nn.Linear(70, 200, bias=False), torch.randn(5, 70)
    for channel, centre, spread in ((3, 0.3, 1e-3), (40, 0, 1e-3), (69, -0.2, 0)):
        model.weight[:, channel] = centre + spread * model.weight[:, channel]
        x[:, channel] *= 500
    results = (call(x) for call in (reduce(model, weights=weights), model))
    assert error(*(result - result.mean(1, keepdim=True) for result in results)) < most


@each_front_end
def test_what_is_not_finite_spoils_its_row_alone_and_zeros_stay(reduce):
    model, x = nn.Linear(64, 32, bias=False), torch.randn(4, 64)
    x[0, 3], x[1, 40], x[2] = torch.nan, torch.inf, 0
    result = reduce(model, weights="int8")(x)
    assert result.isnan().all(1).tolist() == [True, True, False, False]
    assert not result[2].any()


def test_quantized_weights_follow_an_update():
    model, x = perceptron(), torch.randn(2, 70)
    call = compiled(model, weights="int8")
    call(x)
    model[2].weight.neg_()
    assert error(call(x), model(x)) < 2e-2


def test_samples_lower_the_error_on_inputs_like_them(tmp_path):
    model, sizes = nn.Linear(128, 128), torch.randn(128).mul(1.5).exp()
    model.weight.normal_()
    x, samples = torch.randn(50, 128) * sizes, [torch.randn(64, 128) * sizes]
    wick.export(model, (x,), tmp_path / "model.wick", options={"weights": "int4"}, samples=samples)
    result = wick.load(tmp_path / "model.wick")(x)
    assert error(result, model(x)) < 0.7 * error(compiled(model, weights="int4")(x), model(x))
    moved = on_device(model, weights="int4", samples=samples)
    assert error(moved(x), result) < 0.2 * error(result, model(x))
