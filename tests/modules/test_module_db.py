"""The samples of PyTorch's module_db, compiled with symbolic sizes and numbers, against eager.

Where a graph breaks inside torch.nn, as in an RNN, Dynamo runs the whole module in eager.
"""

import copy
import functools
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import wick

SHARDS = 16
# Unbatched and unreduced, PyTorch's tracing gives this loss the shape [1] for every backend; eager gives [].
MISTRACED = ("nn.MultiLabelMarginLoss",)


@functools.cache
def every_sample(training):
    modules = pytest.importorskip("torch.testing._internal.common_modules")
    torch.manual_seed(0)
    return [
        (info, number, sample)
        for info in modules.module_db
        for number, sample in enumerate(
            info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=False, training=training
            )
        )
        if sample.forward_input is not None
    ]


def outcome(module, call, inputs, training):
    """The results; and in training the gradients, and the buffers afterwards."""

    def fresh(tensor):
        return tensor.clone().requires_grad_(training and tensor.is_floating_point())

    first, *rest = inputs.args or [None]
    leaf = tree_map_only(torch.Tensor, fresh, first)
    # A module may work in place, which a leaf that needs a gradient forbids.
    args = tree_map_only(torch.Tensor, torch.clone, (leaf, *rest)[: len(inputs.args)])
    torch.manual_seed(1)
    with torch.set_grad_enabled(training):
        results = [x for x in tree_leaves(call(*args, **inputs.kwargs)) if isinstance(x, torch.Tensor)]
    sources = [x for x in (*tree_leaves(leaf), *module.parameters()) if getattr(x, "requires_grad", False)]
    varying = [x for x in results if x.requires_grad] if training else []
    weights = [torch.linspace(-1, 2, x.numel()).view(x.shape) for x in varying]
    gradients = torch.autograd.grad(varying, sources, weights, allow_unused=True) if varying else ()
    return results, gradients, list(module.buffers())


def check(info, sample, training):
    torch.manual_seed(0)
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    module.to(torch.float32).train(training)
    if info.is_lazy:
        with torch.no_grad():
            module(*sample.forward_input.args, **sample.forward_input.kwargs)
    twin = copy.deepcopy(module)
    torch.compiler.reset()
    oracle = torch.compile(module, backend="aot_eager", dynamic=True) if info.name in MISTRACED else module
    expected = outcome(module, oracle, sample.forward_input, training)
    torch.compiler.reset()
    actual = outcome(twin, torch.compile(twin, backend="wick", dynamic=True), sample.forward_input, training)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def check_all(samples, training):
    failures = []
    for info, number, sample in samples:
        try:
            check(info, sample, training)
        except Exception as error:
            failures.append(f"{info.name}, sample {number}: {type(error).__name__}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)
    assert wick.metrics.counters()["executions"] > 0


@pytest.mark.parametrize(("training", "count"), [(False, 8), (True, 4)])
def test_a_few_samples(training, count):
    """One for each of a few modules, since a single loss has half of all samples."""
    chance, by_module = random.Random(0), {}
    for sample in every_sample(training):
        by_module.setdefault(sample[0].name, []).append(sample)
    check_all([chance.choice(by_module[name]) for name in chance.sample(sorted(by_module), count)], training)


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("training", [False, True])
def test_every_sample(training, shard):
    check_all(every_sample(training)[shard::SHARDS], training)
