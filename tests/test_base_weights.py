"""Adapters train over quantized weights, whose bytes serve the gradients too."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import wick
from reduced import error
from wick import _native
from wick._debug import profiler

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Adapted(nn.Module):
    """A frozen matrix beside two that train. `is_transposed` stores it as Transformers' Conv1D does."""

    def __init__(self, inputs, outputs, is_transposed=False):
        super().__init__()
        weight = torch.randn(outputs, inputs) / inputs**0.5
        self.weight = nn.Parameter(weight.T.contiguous() if is_transposed else weight, requires_grad=False)
        self.down, self.up = nn.Linear(inputs, 32, bias=False), nn.Linear(32, outputs, bias=False)
        self.is_transposed = is_transposed

    def forward(self, x):
        return x @ (self.weight if self.is_transposed else self.weight.T) + self.up(self.down(x))


class Stack(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.first, self.square, self.last = Adapted(270, 400), Adapted(400, 400, True), Adapted(400, 250)
        self.checkpoints = checkpoints

    def inner(self, x):
        return self.last(self.square(x.tanh()).tanh())

    def forward(self, x):
        x = self.first(x)
        return checkpoint(self.inner, x, use_reentrant=False) if self.checkpoints else self.inner(x)


def gradients(model, x, call=None):
    x = x.to(next(model.parameters()).device).requires_grad_()
    result = (model if call is None else call)(x)
    weights = torch.linspace(-1, 2, result.shape[-1], device=x.device)
    trained = [x, *(each for each in model.parameters() if each.requires_grad)]
    return [each.cpu() for each in torch.autograd.grad((result * weights).sum(), trained)]


def on_device(model, weights):
    wick.set_precision(moved := copy.deepcopy(model).to(wick.device()), weights=weights, keep_originals=False)
    return moved, moved


def compiled(model, weights):
    return model, torch.compile(model, backend="wick", options={"weights": weights}, fullgraph=True)


def compiled_on_device(model, weights):
    moved, _ = on_device(model, weights)
    return moved, torch.compile(moved, backend="wick", fullgraph=True)


def dequantized(model, x, weights):
    """A copy on the CPU whose weights are those that inference reads."""
    moved, _ = on_device(model, weights)
    with torch.no_grad():
        moved(x.to(wick.device())).cpu()
    return moved.cpu()


def packs():
    return wick.metrics.counters()["weight_packs"]


each_front_end = pytest.mark.parametrize("reduce", [on_device, compiled, compiled_on_device])


@each_front_end
@pytest.mark.parametrize(("weights", "is_transposed"), [("int8", False), ("int4", True)])
def test_an_inputs_gradient_is_that_of_the_dequantized_weight(reduce, weights, is_transposed):
    layer, x = Adapted(300, 300, is_transposed), torch.randn(3, 11, 300)
    model, call = reduce(layer, weights)
    result, expected = gradients(model, x, call), gradients(dequantized(layer, x, weights), x)
    assert_close(result, expected, atol=1e-4, rtol=1e-4)
    assert error(result[0], gradients(layer, x)[0]) > 1e-3
    assert not wick.metrics.fallbacks()


@each_front_end
@pytest.mark.parametrize("checkpoints", [False, True])
def test_both_passes_share_one_quantized_form_of_each_frozen_weight(reduce, checkpoints):
    stack, x = Stack(checkpoints).requires_grad_(False), torch.randn(20, 270)
    expected = gradients(dequantized(stack, x, "int4"), x)
    (model, call), before = reduce(stack, "int4"), packs()
    # Only the forward pass's rounding of activations differs; quantizing the transposes would cost 5%.
    assert max(map(error, gradients(model, x, call), expected)) < 0.015
    assert packs() - before == 9


def test_training_on_the_device_keeps_no_floats_of_frozen_weights():
    stack, x = Stack(), torch.randn(8, 270)
    gc.collect()
    wick.sync()
    before, model = _native.pool_bytes_in_use(), copy.deepcopy(stack).to(wick.device())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.neg_()  # so that the pool counts its memory
    wick.set_precision(model, weights="int4", keep_originals=False)
    optimizer, losses = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.5), []
    for _ in range(4):
        loss = model(x.to(wick.device())).square().mean()
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        wick.sync()
    del loss
    frozen, trained = (sum(x.nbytes for x in stack.parameters() if x.requires_grad == own) for own in (0, 1))
    assert _native.pool_bytes_in_use() - before < 0.2 * frozen + 1.3 * trained
    assert losses[-1] < 0.9 * losses[0]


def test_weights_that_train_stay_exact_under_compile():
    layer, x = Adapted(64, 64).requires_grad_(), torch.randn(5, 64)
    assert_close(gradients(layer, x, compiled(layer, "int4")[1]), gradients(layer, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bits", [8, 4])
def test_compiled_training_saves_no_floats_of_torchaos_weights(bits):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(256, 192), nn.Tanh(), nn.Linear(192, 128)).requires_grad_(False)
    eight = ao.Int8WeightOnlyConfig(set_inductor_config=False)
    ao.quantize_(model, eight if bits == 8 else ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    x, saved = torch.randn(8, 256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        result = gradients(model, x, torch.compile(model, backend="wick", fullgraph=True))
    assert max(each.numel() for each in saved if each.is_floating_point()) <= 8 * 192
    assert_close(result, gradients(model, x))


def test_a_loss_over_a_quantized_vocabulary_is_tiled_with_the_same_bits(monkeypatch):
    monkeypatch.setattr(profiler, "_limits", lambda threads: profiler.Limits(1, 1))
    head, _ = on_device(nn.Linear(32, 4100).requires_grad_(False), "int4")
    hidden, labels = torch.randn(1100, 32), torch.randint(4100, (1100,)).to(wick.device())

    def step(disabled):
        x = hidden.to(wick.device()).requires_grad_()
        _native.override_settings(None, disabled)
        try:
            with wick.profile(None) as profile:
                nn.functional.cross_entropy(head(x), labels).backward()
                wick.sync()
        finally:
            _native.override_settings(None, None)
        return x.grad.cpu(), max(each.bytes for each in profile.kernels if "quantized" in each.name)

    (tiled, largest), (whole, whole_bytes) = step(None), step("loss_tiling")
    assert torch.equal(tiled, whole)
    assert largest < whole_bytes / 2
