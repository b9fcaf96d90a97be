"""A loss over a large vocabulary is computed in tiles of rows, with the bits that it has as a whole."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import wick
from wick._compile import partition
from wick._debug import profiler

BATCH, LENGTH, WIDTH, CLASSES = 7, 151, 16, 4099
LOGIT_BYTES = 4 * BATCH * LENGTH * CLASSES


def shifted_labels(hidden, weight, bias, labels):
    logits = functional.linear(hidden, weight).float()
    labels = functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return functional.cross_entropy(logits.view(-1, CLASSES), labels.view(-1))


def shifted_logits(hidden, weight, bias, labels):
    logits = functional.linear(hidden, weight, bias)[..., :-1, :].contiguous()
    return (
        functional.cross_entropy(logits.view(-1, CLASSES), labels[..., 1:].reshape(-1), reduction="sum") / 7
    )


def capped_and_smoothed(hidden, weight, bias, labels):
    logits = (functional.linear(hidden, weight, bias) / 3).tanh() * 3
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)


def in_one_call(hidden, weight, bias, labels):
    if not hasattr(functional, "linear_cross_entropy"):
        pytest.skip("this PyTorch lacks it")
    return functional.linear_cross_entropy(hidden.flatten(0, 1), weight, labels.flatten())


def after_a_checkpoint(hidden, *rest):
    return shifted_labels(checkpoint(torch.sin, hidden, use_reentrant=False), *rest)


def in_bfloat16(hidden, weight, *rest):
    return shifted_labels(hidden.bfloat16(), weight.bfloat16(), *rest)


def twice(hidden, weight, bias, labels):
    return shifted_labels(hidden, weight, bias, labels) + shifted_labels(-hidden, weight, bias, labels)


def squared(*arguments):
    """Its gradient waits for all rows."""
    return shifted_labels(*arguments) ** 2


def arguments():
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (BATCH, LENGTH))
    labels[2, :40] = -100
    return torch.randn(BATCH, LENGTH, WIDTH), torch.randn(CLASSES, WIDTH), torch.randn(CLASSES), labels


def step(loss_of, device):
    *leaves, labels = (each.to(device) for each in arguments())
    loss = loss_of(*(leaf.requires_grad_() for leaf in leaves), labels)
    loss.backward()
    wick.sync()
    return [loss.detach().cpu(), *(leaf.grad.cpu() for leaf in leaves if leaf.grad is not None)]


@pytest.fixture
def profiled(monkeypatch):
    """Gives a step's results, and the most bytes that one of its products touches."""
    monkeypatch.setattr(profiler, "_limits", lambda threads: profiler.Limits(1, 1))

    def run(loss_of, device, disabled=None):
        wick._native.override_settings(None, disabled)
        try:
            with wick.profile(None) as profile:
                results = step(loss_of, device)
        finally:
            wick._native.override_settings(None, None)
        assert wick.metrics.fallbacks() == {}
        return results, max(kernel.bytes for kernel in profile.kernels if "matmul" in kernel.name)

    return run


def assert_like_eager(results, loss_of):
    tolerance = 2e-2 if loss_of is in_bfloat16 else 1e-5
    for ours, eager in zip(results, step(loss_of, "cpu"), strict=True):
        assert (ours - eager).norm() <= tolerance * eager.norm()


@pytest.mark.parametrize(
    "loss_of",
    [
        shifted_labels,
        shifted_logits,
        capped_and_smoothed,
        in_one_call,
        after_a_checkpoint,
        in_bfloat16,
        twice,
    ],
)
def test_on_the_device(profiled, loss_of):
    tiled, largest = profiled(loss_of, wick.device())
    assert largest < LOGIT_BYTES / 2
    assert_like_eager(tiled, loss_of)
    whole, largest = profiled(loss_of, wick.device(), "loss_tiling")
    assert largest > LOGIT_BYTES
    assert loss_of is in_bfloat16 or all(map(torch.equal, tiled, whole))


def test_a_gradient_that_depends_on_the_loss(profiled):
    assert_like_eager(profiled(squared, wick.device())[0], squared)


@pytest.mark.parametrize("loss_of", [shifted_labels, shifted_logits])
def test_compiled(profiled, monkeypatch, fresh_dynamo, loss_of):
    monkeypatch.setattr(partition, "_FEWEST_LOGIT_BYTES", LOGIT_BYTES // 2)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        results, largest = profiled(torch.compile(loss_of, backend="wick"), "cpu")
    assert max(largest, *saved) < LOGIT_BYTES / 2
    assert_like_eager(results, loss_of)


def test_logits_that_are_kept_are_whole(run):
    def loss_and_logits(hidden, weight, bias, labels):
        logits = functional.linear(hidden, weight, bias)
        results = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none"), logits
        wick.sync() if hidden.device.type != "cpu" else None
        return results

    assert_close(run(loss_and_logits, *arguments()), loss_and_logits(*arguments()), atol=1e-4, rtol=1e-5)
