"""What a training step keeps in memory."""

import copy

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
