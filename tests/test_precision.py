"""Reduced precision: only where it is asked for, within its error, and alike on both front ends."""

import copy
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import wick
from reduced import compiled, each_front_end, error, on_device, perceptron

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

# Without a dot product for it, bfloat16 changes nothing. The system tells, and not the code under test.
ROUNDS = bool({"avx512_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split())) and os.environ.get(
    "WICK_ISA"
) not in ("avx2", "portable")
LEAST_ROUNDING = 1e-3 if ROUNDS else 0

# Bounds on the relative error.
CHOICES = {
    "bf16": ({"precision": "bf16"}, LEAST_ROUNDING, 1e-2),
    "w8a8": ({"precision": "int8"}, 3e-3, 3e-2),
    "int8": ({"weights": "int8"}, 1e-3, 2e-2),
    "int4": ({"weights": "int4"}, 2e-2, 2e-1),
}
each_choice = pytest.mark.parametrize(("options", "least", "most"), CHOICES.values(), ids=CHOICES)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@each_choice
@each_front_end
@pytest.mark.parametrize("rows", [1, 29])
def test_the_error_is_bounded_and_every_call_has_the_same_bits(reduce, rows, options, least, most):
    model, x = perceptron(), torch.randn(rows, 70)
    call = reduce(model, **options)
    first = call(x)
    if rows == 1 and options.get("precision") == "bf16":
        least, most = 0, 1e-6  # Memory sets the pace, so it stays float32.
    assert least <= error(first, model(x)) <= most
    assert all(torch.equal(call(x), first) for _ in range(2))
    assert not wick.metrics.fallbacks()


@each_choice
def test_the_front_ends_agree_and_leave_other_users_of_the_weights_exact(options, least, most):
    model, x = perceptron(), torch.randn(29, 70)
    assert torch.equal(compiled(model, freeze=True, **options)(x), on_device(model, **options)(x))
    assert error(compiled(model, freeze=True)(x), model(x)) < 1e-6
    assert error(on_device(model)(x), model(x)) < 1e-6


@each_front_end
def test_convolutions_follow_precision_and_not_weights(reduce):
    model, x = nn.Conv2d(33, 40, 3, stride=2, padding=1), torch.randn(2, 33, 9, 9)
    assert error(reduce(model, weights="int4")(x), model(x)) < 1e-6
    both = reduce(model, weights="int4", precision="bf16")(x)
    assert torch.equal(both, reduce(model, precision="bf16")(x))
    assert LEAST_ROUNDING <= error(both, model(x)) < 1e-2


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 64)

    def forward(self, words):
        return (x := self.table(words)) @ x.T


@each_front_end
def test_small_tables_and_products_of_activations_are_not_quantized(reduce):
    model, words = Scores(), torch.randint(50, (40,))
    assert error(reduce(model, weights="int4")(words), model(words)) < 1e-6


@each_front_end
def test_a_few_channels_stay_exact_as_rotary_positions_need(reduce):
    model, x = nn.Linear(1, 64), torch.arange(4000.0)[:, None]
    assert error(reduce(model, precision="bf16", weights="int8")(x), model(x)) < 1e-6


def test_on_the_device_a_call_keeps_the_precision_that_it_was_recorded_with():
    model, x = perceptron(), torch.randn(2, 70)
    moved, y = copy.deepcopy(model).to(wick.device()), x.to(wick.device())
    wick.set_precision(moved, weights="int4")
    rough = moved(y)
    wick.set_precision(moved)
    exact = moved(y)
    wick.sync()
    assert error(exact.cpu(), model(x)) < 1e-6 < 2e-2 < error(rough.cpu(), model(x))


def test_training_in_bfloat16_has_gradients_near_eagers():
    model, x = perceptron(), torch.randn(64, 70)
    with torch.enable_grad():
        losses = [call(x).square().sum() for call in (compiled(model, precision="bf16"), model)]
        gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    assert all(LEAST_ROUNDING <= each < 2e-2 for each in map(error, *gradients))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "precision must be one of 'f32', 'bf16', 'int8', not 'fp8'"),
        ({"weights": 8}, "weights must be one of None, 'int8', 'int4', not 8"),
        ({"weights": ["int8"]}, "weights must be one of"),
    ],
)
@each_front_end
def test_a_bad_choice_is_named(reduce, options, message):
    with pytest.raises(Exception, match=message):
        reduce(perceptron(), **options)(torch.randn(2, 70))


def test_misuses_are_named():
    with pytest.raises(Exception, match="cannot go with freeze=False"):
        compiled(perceptron(), weights="int8", freeze=False)(torch.randn(2, 70))
    with pytest.raises(ValueError, match=r"0\.weight is on cpu"):
        wick.set_precision(perceptron(), "bf16")
    with pytest.raises(TypeError, match="not a Tensor"):
        wick.set_precision(torch.ones(2, 2), "bf16")
