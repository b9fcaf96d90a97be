"""Products whose weights are dequantized from bytes, as in torchao, read those bytes and keep their bits."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick
from wick import _native, _quantized

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture(autouse=True)
def no_grad(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # A profile writes its page there.
    with torch.no_grad():
        yield


def products_of(call):
    with wick.profile() as profile:
        result = call()
    assert not wick.metrics.fallbacks()
    return result, {kernel.name.split()[0] for kernel in profile.kernels if "matmul" in kernel.name}


def grouped(data, scales, points):
    return ((data.view(*scales.shape[:2], -1).float() - points) * scales).flatten(1)


WEIGHTS = {
    "plain": lambda data, scales, points: data.float(),
    "by group": grouped,
    "by column": lambda data, scales, points: scales[:, 0] * data.float(),
    "stored transposed": lambda data, scales, points: data.view(data.shape[::-1]).float().T,
    "misaligned": lambda data, *_: data.flatten()[1:].unfold(0, *data.shape[1:] * 2).float(),
}


@pytest.mark.parametrize("isa", _native.supported_isas())
@pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)
def test_the_bits_are_those_of_a_product_with_the_floats(weight, isa):
    _native.override_settings(isa, None)
    try:
        for rows, columns, groups, size in (1, 200, 11, 100), (2, 7, 3, 4), (3, 64, 4, 32), (98, 150, 20, 28):
            x, data = torch.randn(rows, groups * size), torch.randint(-128, 128, (columns, groups * size))
            grids = torch.rand(columns, groups, 1), torch.randn(columns, groups, 1)
            x, *parts = (each.to(wick.device()) for each in (x, data.to(torch.int8), *grids))
            floats = weight(*parts)
            wick.sync()
            result, names = products_of(lambda: (x @ weight(*parts).T).cpu())  # noqa: B023
            assert names == {"affine_matmul"}
            assert torch.equal(result, (x @ floats.T).cpu())
            assert_close(result, x.cpu() @ floats.cpu().T, atol=0.02, rtol=1e-4)
    finally:
        _native.override_settings(None, None)


@pytest.mark.parametrize("grid", [(6, 1), (1, 24), (6, 24)])
def test_other_formulas_keep_their_values(grid):
    def products(x, data, scales):
        weights = data.float() * scales, (data.float() - scales) * 2, (scales - data.float()) * scales
        return [(x @ each.T).cpu() for each in (*weights, data.to(torch.uint8).float())]

    given = torch.randn(2, 24), torch.randint(-128, 128, (6, 24), dtype=torch.int8), torch.rand(grid)
    moved = [each.to(wick.device()) for each in given]
    assert_close(products(*moved), products(*given), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("bits", [8, 4])
def test_torchaos_models_on_both_front_ends_and_from_a_file(bits, tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(256, 192), nn.ReLU(), nn.Linear(192, 40)).eval()
    floats, x = sum(each.nbytes for each in model.parameters()), torch.randn(2, 256)
    ao.quantize_(
        model,
        ao.Int8WeightOnlyConfig(set_inductor_config=False)
        if bits == 8
        else ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    )
    wick.export(model, (x,), tmp_path / "model.wick")
    assert (tmp_path / "model.wick").stat().st_size < floats / 3
    moved = copy.deepcopy(model).to(wick.device())
    for call in (
        lambda: moved(x.to(wick.device())).cpu(),
        lambda: torch.compile(model, backend="wick", fullgraph=True)(x),
        lambda: wick.load(tmp_path / "model.wick")(x),
    ):
        result, names = products_of(call)
        assert names == {"affine_matmul"}
        assert_close(result, model(x))


def packed_nibbles(columns, channels, group, dtype=torch.float32):
    nibbles = torch.randint(16, (columns, channels), dtype=torch.int32)
    grid = torch.randn(channels // group, columns, 2).to(dtype)
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1), grid


@pytest.mark.parametrize("isa", _native.supported_isas())
def test_pytorchs_packed_int4_weights_are_read_as_they_lie(isa):
    product = torch.ops.aten._weight_int4pack_mm_for_cpu
    _native.override_settings(isa, None)
    try:
        for rows, columns, channels, group in (1, 208, 1280, 256), (3, 16, 32, 32), (98, 176, 1152, 128):
            given = torch.randn(rows, channels), *packed_nibbles(columns, channels, group)
            x, weight, grid = (each.to(wick.device()) for each in given)
            result, names = products_of(lambda: product(x, weight, group, grid).cpu())  # noqa: B023
            assert names == {"nibble_matmul"}
            assert_close(result, product(*given[:2], group, given[2]), atol=2e-3, rtol=1e-5)
    finally:
        _native.override_settings(None, None)


@pytest.mark.parametrize(("block", "is_split"), [(32, True), (64, True), (16, False), (32, False)])
@pytest.mark.parametrize("rows", [2, 7])
def test_int4_weights_that_another_processor_has_packed(block, is_split, rows):
    nibbles, grid, x = torch.randint(16, (176, 64)), torch.randn(2, 176, 2), torch.randn(rows, 64)
    parts = []
    for part in nibbles.split(block):
        low, high = part.chunk(2) if is_split and len(part) == block else (part[::2], part[1::2])
        parts.append((low + 16 * high).T.flatten())
    packed = torch.cat(parts).to(torch.uint8).view(176, 32)
    scales, offsets = grid.permute(2, 1, 0).repeat_interleave(32, -1)
    layouts = tuple((each.dtype, tuple(each.shape), each.stride()) for each in (x, packed, grid))
    (result,) = _quantized._kernel("nibble_matmul", layouts, (block, is_split))(x, packed, grid)
    assert_close(result, x @ ((nibbles - 8) * scales + offsets).T, atol=1e-3, rtol=1e-5)


def test_int4_operands_that_eager_refuses_give_its_error():
    x, weight, grid = (each.to(wick.device()) for each in (torch.randn(64, 2), *packed_nibbles(32, 64, 32)))
    for source, group, cause in (x.T, 32, "contiguous"), (x.T.contiguous(), 16, "qGroupSize"):
        with pytest.raises(RuntimeError, match=cause):
            torch.ops.aten._weight_int4pack_mm_for_cpu(source, weight, group, grid).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchaos_opaque_int4_on_each_front_end(dtype, tmp_path):
    int4 = pytest.importorskip("torchao.prototype.quantization.int4")
    model, x = nn.Linear(256, 80, dtype=dtype).eval(), torch.randn(2, 3, 256, dtype=dtype)
    model.weight = nn.Parameter(int4.Int4OpaqueTensor.from_hp(model.weight, [1, 64]), requires_grad=False)
    wick.export(model, (x,), tmp_path / "model.wick")
    for call in (
        lambda: torch.compile(model, backend="wick", fullgraph=True)(x),
        lambda: wick.load(tmp_path / "model.wick")(x),
        lambda: copy.deepcopy(model).to(wick.device())(x.to(wick.device())).cpu(),
    ):
        result, names = products_of(call)
        assert names == {"nibble_matmul"}
        assert_close(result, model(x), **({"atol": 1e-2, "rtol": 1e-2} if dtype == torch.bfloat16 else {}))
