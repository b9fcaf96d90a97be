"""What a training step keeps in memory."""

import copy
import random

import pytest
import torch
from torch import nn

import wick
from wick._debug import profiler

WIDTH, ROWS, LAYERS = 512, 256, 24


def network():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS))
    )


def step(model, x, clips):
    model.zero_grad()
    model(x).sin().mean().backward()
    if clips:
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)


def assert_same_gradients(ours, eager):
    for mine, theirs in zip(ours.parameters(), eager.parameters(), strict=True):
        if theirs.requires_grad:
            assert (mine.grad.cpu() - theirs.grad).norm() < 1e-3 * theirs.grad.norm()


@pytest.mark.parametrize("clips", [False, True])
def test_activations_lie_where_gradients_will(device, monkeypatch, clips):
    monkeypatch.setattr(profiler, "_limits", lambda threads: profiler.Limits(1, 1))
    eager, x = network(), torch.randn(ROWS, WIDTH)
    ours = copy.deepcopy(eager).to(device)
    with wick.profile(None) as profile:
        step(ours, x.to(device), clips)
    step(eager, x, clips)
    assert_same_gradients(ours, eager)
    arena = max(at + size for program in profile._programs for at, size, _, _ in program.buffers)
    activations = 2 * LAYERS * x.nbytes
    assert arena < activations / 3


def test_frozen_layers_are_not_packed_for_both_passes(device):
    eager, x = network()[:3].requires_grad_(False), torch.randn(ROWS, WIDTH)
    eager[0].requires_grad_(True)
    ours = copy.deepcopy(eager).to(device)
    for _ in range(4):
        step(ours, x.to(device), clips=False)
        wick.sync()
    step(eager, x, clips=False)
    assert_same_gradients(ours, eager)
    assert wick.metrics.counters()["weight_packs"] <= 1  # the first layer's, which has no backward product


ROW_PARTS = {
    "select": lambda x, index, i: x[i],
    "slice": lambda x, index, i: x[i : i + 3],
    "index": lambda x, index, i: x[index[i : i + 3]],
    "embedding": lambda x, index, i: nn.functional.embedding(index[i : i + 3], x),
}


@pytest.mark.parametrize("kind", ROW_PARTS)
def test_a_long_loop_over_rows_adds_to_those_rows_alone(device, kind):
    def gradient(x, index):
        x = x.requires_grad_()
        sum((ROW_PARTS[kind](x, index, i) * 3).sum() for i in range(2500)).backward()
        return x.grad.cpu()

    x, index = torch.randn(2500, 16), torch.randint(2500, (2500,)) // 2
    assert torch.equal(gradient(x.to(device), index.to(device)), gradient(x, index))
    assert wick.metrics.counters()["automatic_barriers"] > 0
    assert wick.metrics.counters()["compiles"] < 20


@pytest.mark.parametrize("seed", range(6))
def test_sums_of_padded_slices_keep_the_signs_of_their_zeros(device, seed):
    """Each sum is made twice, since positions that change become inputs of the program."""
    draw = random.Random(seed)
    zeros = torch.full((32, 2), -0.0)
    for _ in range(6):
        kinds = [draw.choice(["slice"] * 6 + ["half", "index", "dense"]) for _ in range(draw.randint(2, 5))]
        sizes = [draw.choice([2, 2, 2, 3]) for _ in kinds]
        for _ in range(2):
            starts = [draw.choice([0, 0, 1, 2, 4]) for _ in kinds]

            def total(x, kinds=kinds, sizes=sizes, starts=starts):
                terms = []
                for kind, size, start in zip(kinds, sizes, starts, strict=True):
                    term = torch.zeros_like(x) if kind != "dense" else x
                    if kind == "index":
                        term[torch.tensor([start, 5], device=x.device)] = x[:2]
                    elif kind != "dense":
                        start, size = (start % 2 * 16, 16) if kind == "half" else (start, size)
                        term[start : start + size] = x[:size]
                    terms.append(term)
                result = sum(terms[1:], terms[0])
                del term, terms
                return result.cpu().view(torch.int32)

            values = torch.where(torch.rand(32, 2) < 0.7, zeros, torch.randn(32, 2))
            assert torch.equal(total(values.to(device)), total(values))
