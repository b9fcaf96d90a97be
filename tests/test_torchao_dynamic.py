"""Models that torchao or PT2E have quantized run on the kernels for bytes, with their own arithmetic."""

import copy

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn

import wick

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

ops = torch.ops.quantized_decomposed
BOUNDS = {torch.int8: (-128, 127), torch.uint8: (0, 255)}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def compiled(function):
    return torch.compile(function, backend="wick", fullgraph=True)


def on_device(function):
    moved = copy.deepcopy(function).to(wick.device()) if isinstance(function, nn.Module) else function
    return lambda *inputs: moved(*(x.to(wick.device()) for x in inputs)).cpu()


each_front_end = pytest.mark.parametrize("run", [compiled, on_device])


def random_bytes(*shape, dtype=torch.int8):
    return torch.randint(BOUNDS[dtype][0], BOUNDS[dtype][1] + 1, shape, dtype=dtype)


@each_front_end
@pytest.mark.parametrize("shape", [(1, 70, 33), (19, 5, 100), (3, 0, 4)])
def test_int_mm_is_exact(run, shape):
    rows, depth, columns = shape
    a, b = random_bytes(rows, depth), random_bytes(columns, depth)
    a[0], b[0] = -128, -128
    result = run(lambda a, b: torch._int_mm(a, b.T))(a, b)
    assert result.dtype == torch.int32
    assert torch.equal(result, a.int() @ b.int().T)
    assert not wick.metrics.fallbacks()


@each_front_end
def test_torchaos_dynamic_int8_has_eagers_bits(run):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model, x = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 40)), torch.randn(2, 9, 64)
    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    call = run(model)
    assert torch.equal(call(x), model(x))
    assert not wick.metrics.fallbacks()
    assert sum(event.kind == "barrier" for event in wick.explain(call, x).events) <= 1


@pytest.mark.parametrize("dtype", BOUNDS)
def test_quantizing_and_dequantizing_have_eagers_bits(dtype):
    def round_trips(x, scales, points):
        grids = {
            (ops.quantize_per_tensor, ops.dequantize_per_tensor): (0.013, 7),
            (ops.quantize_per_tensor.tensor, ops.dequantize_per_tensor.tensor): (scales[:1], points[:1]),
            (ops.quantize_per_channel, ops.dequantize_per_channel): (scales, points, 1),
        }
        rest = (*BOUNDS[dtype], dtype)
        return [back(there(x, *grid, *rest), *grid, *rest) for (there, back), grid in grids.items()]

    arguments = torch.randn(30, 5, 40), torch.rand(5, dtype=torch.float64) / 50, torch.randint(50, (5,))
    assert all(map(torch.equal, compiled(round_trips)(*arguments), round_trips(*arguments)))
    assert not wick.metrics.fallbacks()


class Layer(nn.Module):
    """As `convert_pt2e` writes one."""

    def __init__(self, function, shape, dtype, grids):
        super().__init__()
        self.function, self.dtype, self.grids = function, dtype, grids
        self.register_buffer("weight", random_bytes(*shape))
        self.register_buffer("scales", torch.rand(shape[0]) / 100)
        self.register_buffer("points", torch.randint(-9, 9, shape[:1]))
        self.register_buffer("bias", torch.randn(shape[0]))

    def forward(self, x):
        rest = (*BOUNDS[self.dtype], self.dtype)
        if self.grids == "dynamic":
            grid = x.abs().max() / 100, self.points[0].abs()
            x = ops.dequantize_per_tensor.tensor(
                ops.quantize_per_tensor.tensor(x, *grid, *rest), *grid, *rest
            )
        else:
            x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.03, 11, *rest), 0.03, 11, *rest)
        if self.grids == "per tensor":
            weight = ops.dequantize_per_tensor(self.weight, 0.01, 0, -128, 127, torch.int8)
        else:
            weight = ops.dequantize_per_channel(
                self.weight, self.scales, self.points, 0, -128, 127, torch.int8
            )
        return self.function(x, weight, self.bias)


def strided_convolution(x, weight, bias):
    return nn.functional.conv2d(x, weight, bias, 2, 1)


LAYERS = {
    "linear": (nn.functional.linear, (20, 9), torch.uint8, "per channel"),
    "dynamic": (nn.functional.linear, (20, 9), torch.int8, "dynamic"),
    "convolution": (strided_convolution, (20, 6, 3, 3), torch.uint8, "per channel"),
    "per tensor": (strided_convolution, (20, 6, 3, 3), torch.int8, "per tensor"),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_dequantized_layer_multiplies_bytes(layer, tmp_path):
    model, x = Layer(*layer), torch.randn(2, 6, 9, 9)
    with wick.profile(None) as profile:
        torch.testing.assert_close(compiled(model)(x), model(x), atol=1e-4, rtol=1e-5)
    products = [kernel for kernel in profile.kernels if "conv" in kernel.name or "matmul" in kernel.name]
    # Floats would take four bytes for each element of the source and the weight.
    assert (
        0
        < max(kernel.bytes for kernel in products)
        < 4 * model(x).numel() + 2 * (x.numel() + model.weight.numel())
    )
    assert not wick.metrics.fallbacks()
    wick.export(model, (x,), tmp_path / "model.wick")
    loaded = torch.from_numpy(wick.load(tmp_path / "model.wick")(x.numpy()))
    torch.testing.assert_close(loaded, model(x), atol=1e-4, rtol=1e-5)
