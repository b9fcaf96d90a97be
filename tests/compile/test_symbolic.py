"""Rules run once on symbolic sizes, and again only where a guard fails."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wick
from compile_checks import check, compiled
from wick import _function
from wick._compile import builder
from wick._ops import symbols


@pytest.fixture
def lowered(monkeypatch):
    """The targets of the nodes that Python has been asked to lower."""
    targets, lower = [], builder.lower
    monkeypatch.setattr(
        builder, "lower", lambda node, *a, **k: targets.append(node.target) or lower(node, *a, **k)
    )
    return targets


def attention(x):
    batch, length, _ = x.shape
    heads = x.view(batch, length, 3, -1).transpose(1, 2)
    mask = torch.arange(length)[:, None] >= torch.arange(length)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, mask)
    return F.layer_norm(mixed.transpose(1, 2).reshape(batch, length, -1) + x, (12,))


TABLE, KERNEL = torch.randn(40, 12), torch.randn(4, 2, 3, 3)
ANY_SIZE = {
    "attention": attention,
    "lookup": lambda x: x + TABLE[: x.shape[1]] + F.embedding(torch.arange(x.shape[1]), TABLE),
    "index": lambda x: x[:, torch.arange(x.shape[1]).flip(0)],
    "mean": lambda x: x.mean(1) * x.shape[0] + x.sum((0, 1)) / (x.shape[1] + 1),
    "cache": lambda x: torch.cat([x, x[:, -1:] * 2], 1).cumsum(1),
    "padding": lambda x: F.pad(x, (1, 2, 3, 0)).unfold(1, 3, 1).amax(-1),
    "scatter": lambda x: x.slice_scatter(x[:, 1:] * 2, 1, 0, x.shape[1] - 1),
    "image": lambda x: F.max_pool2d(F.conv2d(torch.stack([x, x], 1), KERNEL, padding=2), 2),
    "parts": lambda x: operator.mul(*x.chunk(2, -1)).permute(2, 0, 1).contiguous().flatten(1).softmax(-1),
    "masks": lambda x: (x @ x.mT).tril() + x.new_zeros(x.shape[1], 1),
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_a_new_size_runs_no_rule(name, lowered):
    function = ANY_SIZE[name]
    steady = compiled(function, dynamic=True)
    check(function, torch.randn(5, 7, 12), through=steady)
    assert lowered
    lowered.clear()
    # Sizes that equal others, and that lie on either side of them.
    for batch, length in [(3, 12), (12, 3), (4, 4), (13, 39), (15, 5)]:
        check(function, torch.randn(batch, length, 12), through=steady)
    assert lowered == []


def test_only_the_call_whose_guard_fails_is_lowered_again(lowered):
    def resized(x):
        return F.interpolate(x.exp(), scale_factor=0.5, mode="bilinear", antialias=True).tanh()

    steady = compiled(resized, dynamic=True)
    check(resized, torch.randn(2, 3, 9, 14), through=steady)
    lowered.clear()
    check(resized, torch.randn(2, 3, 10, 16), through=steady)
    assert set(lowered) <= {torch.ops.aten._upsample_bilinear2d_aa.default}


def test_an_error_names_the_size_of_its_own_call(lowered):
    steady = compiled(lambda x, index: x[index], dynamic=True)
    for size in (5, 9, 1000):
        with pytest.raises(
            IndexError, match=f"index 1234 is out of bounds for dimension 0 with size {size}$"
        ):
            steady(torch.zeros(size), torch.tensor([0, 1234]))
        assert size == 5 or not lowered
        lowered.clear()


def test_training_at_a_new_size_runs_no_rule(lowered):
    model = nn.Sequential(nn.Embedding(20, 12), nn.LayerNorm(12), nn.Linear(12, 12), nn.GELU())

    def loss(tokens):
        return F.cross_entropy(attention(model(tokens)).flatten(0, 1), tokens.flatten() % 12)

    steady = compiled(loss, dynamic=True)
    for step, shape in enumerate([(5, 7), (3, 12), (13, 4)]):
        tokens = torch.randint(20, shape)
        got, want = (torch.autograd.grad(run(tokens), model.parameters()) for run in (steady, loss))
        torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)
        assert step == 0 or not lowered
        lowered.clear()
    assert wick.metrics.fallbacks() == {}


class Formula:
    """A random function of two numbers, with branches and uses that pin, as the only call of a segment."""

    OPERATORS = (
        *(operator.add, operator.sub, operator.mul, symbols.smaller, symbols.larger, min, max),
        *(lambda a, b: a // b if b else a, lambda a, b: a % b if b else a, lambda a, b: a / b if b else a),
        *(lambda a, b: a if a < b else -b, lambda a, b: abs(a) if a == b else b, lambda a, b: int(a) + b),
        *(lambda a, b: a.__floor__() + b.__ceil__(), lambda a, b: symbols.real(a, single=True) * 0.1 - b),
    )

    def __init__(self, seed):
        pick = random.Random(seed)
        self.steps = [
            (pick.choice(self.OPERATORS), pick.randrange(n), pick.randrange(n)) for n in range(4, 9)
        ]
        self.lowerings = 0

    def __call__(self, *numbers):
        values = [*numbers, 3, 1]
        for function, first, second in self.steps:
            values.append(function(values[first], values[second]))
        return tuple(values[4:])

    def lower(self, call, operands):
        self.lowerings += 1
        graph = _function.CallGraph()
        for result in self(*(graph.number(*each)[1] for each in enumerate(operands))):
            graph.add_number_result(result)
        return graph.finish()


def test_a_tape_computes_what_python_does():
    pick, lowerings = random.Random(0), 0
    for seed in range(300):
        formula = Formula(seed)
        calls, results = [_function.Call(0, 0, 5, (0, 1))], [(term, False) for term in range(2, 7)]
        parameters = [_function.Parameter(_function.IS_SIZE)] * 2
        function = _function.of_segment(_function.Segment(formula, parameters, calls, results))
        for _ in range(20):
            numbers = [pick.choice([pick.randint(-9, 9), pick.randint(-(2**40), 2**40)]) for _ in range(2)]
            expected = formula(*numbers)
            if all(isinstance(each, float) or abs(each) < 2**63 for each in expected):
                assert [*map(repr, function(*numbers))] == [*map(repr, expected)], (seed, numbers)
        lowerings += formula.lowerings
    assert lowerings < 300 * 20 / 2
