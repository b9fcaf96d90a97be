"""`precision="int8"`: which layers it takes, and what their results may depend on."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import wick

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def in_int8(model, **options):
    moved = copy.deepcopy(model).to(wick.device())
    wick.set_precision(moved, **{"precision": "int8", **options})
    return lambda x: moved(x.to(wick.device())).cpu()


@pytest.fixture(params=["compiled", "on the device", "exported"])
def quantize(request, tmp_path):
    """Gives a function of one tensor."""

    def compiled(model, samples=None, **options):
        options["samples"] = samples and wick.calibrate(model, samples)
        return torch.compile(model, backend="wick", options={"precision": "int8", **options}, fullgraph=True)

    def exported(model, samples=None, **options):
        loaded = {}

        def call(x):
            if x.shape not in loaded:
                path = tmp_path / f"{len([*tmp_path.iterdir()])}.wick"
                wick.export(model, (x,), path, options={"precision": "int8", **options}, samples=samples)
                loaded[x.shape] = wick.load(path)
            return torch.from_numpy(loaded[x.shape](x.numpy()))

        return call

    return {"compiled": compiled, "on the device": in_int8, "exported": exported}[request.param]


def error(result, expected):
    return float((result - expected).float().norm() / expected.float().norm())


def network():
    return nn.Sequential(
        nn.Conv2d(3, 24, 5, stride=2, padding=2),
        nn.BatchNorm2d(24),
        nn.ReLU(),
        nn.Conv2d(24, 64, 3, padding=2, dilation=2),
        nn.SiLU(),
        nn.Conv2d(64, 96, 3, padding=1, groups=2),
        nn.Conv2d(96, 40, 1, stride=2),
        nn.Flatten(),
        nn.Linear(360, 50),
    ).eval()


def test_an_images_result_is_close_and_does_not_depend_on_its_neighbours(quantize):
    model, x = network(), torch.randn(3, 3, 12, 12)
    x[0] *= 1000
    x[1, 0, 0, 0] = torch.nan
    call = quantize(model)
    together = call(x)
    assert 1e-3 < error(together[2], model(x)[2]) < 3e-2
    assert together.isnan().all(1).tolist() == [False, True, False]
    assert torch.equal(together[2:], call(x[2:].clone()))
    assert not wick.metrics.fallbacks()


def test_outliers_cost_a_rows_other_channels_nothing(quantize):
    model, x = nn.Linear(384, 64), torch.randn(20, 384)
    x[::2, 5], x[:, 300] = 2000, -150
    model.weight[::2, [5, 300]] = 0
    assert error(quantize(model)(x)[:, ::2], model(x)[:, ::2]) < 3e-2


def test_huge_inputs_to_channels_that_barely_vary_cost_the_others_nothing(quantize):
    """As in GPT-2's last layer. What all outputs share is left out, as a softmax would."""
    model, x = nn.Linear(70, 200, bias=False), torch.randn(5, 70)
    for channel, centre, spread in ((3, 0.3, 1e-3), (40, 0, 1e-3), (69, -0.2, 0)):
        model.weight[:, channel] = centre + spread * model.weight[:, channel]
        x[:, channel] *= 500
    results = [call(x) for call in (quantize(model), model)]
    assert error(*results) < 1e-3
    assert error(*(result - result.mean(1, keepdim=True) for result in results)) < 3e-2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 45, 33) + torch.randn(3, 45, 1))

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("rows", [1, 7])
def test_each_matrix_of_a_batch_has_its_own_weight(quantize, rows):
    model, x = Experts(), torch.randn(3, rows, 45)
    assert 1e-3 < error(quantize(model)(x), model(x)) < 3e-2


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.gate = nn.Linear(64, 80), nn.Linear(64, 80), nn.Linear(64, 4)

    def forward(self, x):
        return (self.query(x) @ self.key(x).mT).tanh() @ self.gate(x)


def test_explain_shows_that_small_layers_and_products_of_activations_stay_in_float():
    model, x = Projections(), torch.randn(2, 40, 64)
    compiled = torch.compile(model, backend="wick", options={"precision": "int8"})
    compiled(x)
    report = wick.explain(compiled, x)
    assert not report.events
    assert "2 quantized and 3 in float" in str(report)
    assert "1 × float: matmul [80,64] → [80,4]" in str(report)
    assert 1e-3 < error(report.result, model(x)) < 5e-2


def test_quantized_weights_take_the_matrices_and_leave_the_convolutions_in_int8(quantize):
    model, x = network(), torch.randn(1, 3, 12, 12)
    assert torch.equal(quantize(model[:-1], weights="int4")(x), quantize(model[:-1])(x))
    last, rows = model[-1], model[:-1](x)
    assert torch.equal(
        quantize(last, weights="int4")(rows), quantize(last, weights="int4", precision="f32")(rows)
    )


def test_half_weights_and_inputs_are_quantized_too():
    model, x = nn.Linear(70, 40).half(), torch.randn(3, 70).half()
    result = torch.compile(model, backend="wick", options={"precision": "int8"})(x)
    assert result.dtype == torch.float16
    assert 3e-3 < error(result, model(x)) < 3e-2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(3000, 128), nn.Conv1d(128, 128, 3, padding=1)

    def forward(self, ids):
        return self.mix(self.table(ids).mT).mT @ self.table.weight.T


@pytest.mark.parametrize("kind", ["images", "words"])
def test_a_file_holds_only_the_quantized_weights_and_gives_the_backends_bits(kind, tmp_path):
    if kind == "images":
        model = nn.Sequential(
            nn.Conv2d(5, 128, 3, (2, 1), (1, 2)), nn.Conv2d(128, 256, 3, groups=2, bias=False)
        )
        model.append(nn.Conv2d(256, 1024, 1)).to(memory_format=torch.channels_last)
        x, other, sizes = torch.randn(2, 5, 9, 8), torch.randn(3, 5, 9, 11), {0: Dim.AUTO, 3: Dim.AUTO}
    else:
        model, x, other = Tied(), torch.randint(3000, (2, 5)), torch.randint(3000, (3, 9))
        sizes = {0: Dim.AUTO, 1: Dim.AUTO}
    path, options = tmp_path / "model.wick", {"precision": "int8"}
    wick.export(model, (x,), path, dynamic_shapes=(sizes,), options=options)
    assert path.stat().st_size < 1.3 * sum(each.numel() for each in model.parameters())
    result = wick.load(path)(other)
    assert torch.equal(result, torch.compile(model, backend="wick", options=options)(other))
    assert 3e-3 < error(result, model(other)) < 4e-2


def test_without_their_originals_weights_read_back_as_they_were_rounded():
    model, x = network(), torch.randn(1, 3, 12, 12)
    model[4] = nn.Conv2d(64, 64, 9, padding=4, groups=64)
    moved = copy.deepcopy(model).to(wick.device())
    wick.set_precision(moved, "int8", keep_originals=False)
    first = moved(x.to(wick.device())).cpu()
    assert torch.equal(first, moved(x.to(wick.device())).cpu())
    for index in (0, 3, 4, 5, 6, 8):
        assert 1e-3 < error(moved[index].weight.cpu(), model[index].weight) < 3e-2


@pytest.mark.parametrize("convolves", [False, True])
def test_samples_make_channels_of_unequal_sizes_closer(quantize, convolves):
    """Every fourth channel has large inputs and small weights, though not so small that this alone tells."""
    model = nn.Conv2d(128, 64, 1) if convolves else nn.Linear(128, 64)
    x = torch.randn(2, 128, 6, 6) if convolves else torch.randn(50, 128)
    x[:, ::4] *= 30
    model.weight[:, ::4] *= 0.4
    before, after = (error(quantize(model, samples=samples)(x), model(x)) for samples in (None, [x]))
    assert after < 0.7 * before


def test_large_depthwise_windows_take_int8_with_a_scale_for_each_channel(quantize):
    model = nn.Sequential(nn.Conv2d(32, 32, (8, 9), padding=(3, 4), groups=32, bias=False), nn.SiLU())
    x = torch.randn(2, 32, 20, 11) * 2.0 ** torch.arange(32).view(-1, 1, 1)
    x[1, 5, 0, 0] = torch.inf
    result, expected = quantize(model)(x), model(x)
    assert all(1e-3 < error(result[0, channel], expected[0, channel]) < 5e-2 for channel in range(32))
    assert result[1, 5].isnan().all()
    assert result.isnan().sum() == 20 * 11 - 11


@pytest.mark.parametrize(
    "arguments",
    [
        (32, 32, 7, 1, 3, 1, 32),
        (32, 32, 9, 2, 4, 1, 32),
        (24, 24, 9, 1, 4, 1, 24),
        (3, 64, 4, 4),
        (64, 256, 1),
    ],
    ids=["small depthwise", "strided depthwise", "uneven depthwise", "patch embedding", "shallow"],
)
def test_layers_that_would_not_gain_stay_in_float(arguments):
    model, x = nn.Conv2d(*arguments), torch.randn(1, arguments[0], 12, 12)
    assert error(in_int8(model)(x), model(x)) < 1e-5


class Block(nn.Module):
    """If it is fragile, its inputs lie far from zero, and its weights cancel that."""

    def __init__(self, convolves, is_fragile):
        super().__init__()
        self.offset = nn.Buffer(torch.tensor(300.0 * is_fragile))
        self.layer = nn.Conv1d(64, 64, 3, padding="valid") if convolves else nn.Linear(64, 64)
        self.layer.weight.data -= self.layer.weight.data.mean(1, keepdim=True)

    def forward(self, x):
        return 2 * self.layer(x + self.offset)


def blocks(convolves, fragile=(2,)):
    return nn.Sequential(*(Block(convolves, index in fragile) for index in range(4)))


@pytest.mark.parametrize("convolves", [False, True])
def test_samples_keep_the_layer_that_int8_hurts_in_float(quantize, convolves):
    model, x, other = blocks(convolves), *torch.randn(2, 1, 64, 64)
    call = quantize(model, samples=[other])
    assert 3e-3 < error(call(x), model(x)) < 5e-2
    assert "3 quantized and 1 in float" in str(wick.explain(call, x))
    assert error(in_int8(model)(x), model(x)) > 0.1


def test_calibration_names_the_weights_and_leaves_the_module_and_the_generator_alone():
    model, x = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(64), *blocks(False, (0, 3))), torch.randn(50, 64)
    model.insert(0, nn.ReLU(inplace=True))
    before, state, given = copy.deepcopy(model.state_dict()), torch.get_rng_state(), x.clone()
    found = wick.calibrate(model, iter([x, (x,), {"input": x}]))
    assert [*found.float_weights] == ["3.layer.weight", "6.layer.weight"]
    assert all(0.05 < harm < 2 for harm in found.float_weights.values())
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state(), x), (before, state, given))


def test_instances_that_share_a_graph_keep_their_own_precision():
    model, x = blocks(False, (1,)), torch.randn(20, 64)
    options = {"precision": "int8", "samples": wick.calibrate(model, [x])}
    call = torch.compile(lambda block, x: block(x), backend="wick", options=options)
    assert [error(call(block, x), block(x)) < 1e-3 for block in model] == [False, True, False, False]


def test_samples_reach_the_projections_inside_pytorchs_attention():
    model = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    found = wick.calibrate(model, [torch.randn(2, 9, 64)])
    assert all(found.importance(each) is not None for each in model.parameters() if each.dim() == 2)
    assert not found.float_weights


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_ordinary_layers_of_every_form_do_no_harm():
    class Forms(nn.Module):
        def __init__(self):
            super().__init__()
            self.same, self.line = nn.Conv2d(8, 32, (2, 3), padding="same"), nn.Conv1d(32, 32, 3, 2, 1, 2)
            self.experts, self.matrix = Experts(), nn.Parameter(torch.randn(45, 40))

        def forward(self, image, rows):
            added = torch.addmm(self.matrix[0], rows[0], self.matrix, beta=3, alpha=2)
            return self.line(self.same(image).flatten(1)), {
                "a": [self.experts(rows), added, rows @ self.matrix]
            }

    model = Forms()
    found = wick.calibrate(model, [(torch.randn(8, 6, 7), torch.randn(3, 5, 45))])
    assert all(found.importance(each) is not None for each in model.parameters() if each.dim() > 1)
    assert not found.float_weights


def test_samples_of_the_wrong_kind_are_refused(tmp_path):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    found = wick.calibrate(model, [x])
    for options, cause in (
        ({"precision": "int8", "samples": [x]}, "wick.calibrate"),
        ({"samples": found}, "need"),
    ):
        with pytest.raises(Exception, match=cause):
            torch.compile(model, backend="wick", options=options)(x)
    with pytest.raises(ValueError, match="another module"):
        wick.export(copy.deepcopy(model), (x,), tmp_path / "m", options={"precision": "int8"}, samples=found)
    with pytest.raises(TypeError, match="must be a list"):
        wick.calibrate(model, x)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        wick.calibrate(model.forward, [x])
