"""Compiling for the GPU, and comparing with eager on the CPU."""

import copy

import torch
from torch.utils._pytree import tree_map_only

import wick


def counter(name):
    return wick.metrics.counters()[name]


def moved(tree, device="cuda"):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), tree)


def compiled(function, **keywords):
    torch.compiler.reset()
    return torch.compile(function, backend="wick", fullgraph=True, **keywords)


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(moved(actual, "cpu"), moved(expected, "cpu"), **tolerances)


def check(function, *arguments, **tolerances):
    """Its results, and its arguments afterwards."""
    on_gpu = moved(arguments)
    assert_close((compiled(function)(*on_gpu), on_gpu), (function(*arguments), arguments), **tolerances)


def train_both(model, batches, **keywords):
    """Each step's loss, and then the state, compiled on the GPU and in eager on the CPU."""
    outcomes = []
    for own in (copy.deepcopy(model).cuda(), model):
        run, losses = model if own is model else compiled(own, **keywords), []
        optimizer = torch.optim.SGD(own.parameters(), 0.1, foreach=False)
        for x, target in batches if own is model else moved(batches):
            optimizer.zero_grad()
            losses.append(torch.nn.functional.cross_entropy(run(x), target))
            losses[-1].backward()
            optimizer.step()
        outcomes.append((losses, own.state_dict()))
    return outcomes


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 5)
        self.layer = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens)).mean(1))


def encoder_batches(count):
    return [(torch.randint(50, (4, 8)), torch.randint(5, (4,))) for _ in range(count)]


def conv_net():
    nn = torch.nn
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 1),
        nn.GroupNorm(2, 8),
    ]
    return nn.Sequential(*layers, nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def image_batches(count):
    return [(torch.randn(4, 3, 10, 10), torch.randint(5, (4,))) for _ in range(count)]
