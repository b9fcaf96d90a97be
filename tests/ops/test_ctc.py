"""The loss of connectionist temporal classification."""

import pytest
import torch
from torch.nn.functional import ctc_loss
from torch.testing import assert_close

import wick
from agreement import agree

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def batch(dtype=torch.float32):
    """Labels repeat, one target is empty, and the last has no alignment."""
    logits = torch.randn(20, 5, 6, dtype=dtype, requires_grad=True)
    return logits, torch.randint(1, 5, (5, 9)), torch.tensor([20, 19, 7, 1, 4]), torch.tensor([9, 3, 0, 1, 5])


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_losses_and_gradients(run, dtype):
    cases = [
        lambda x, *rest: ctc_loss(x.log_softmax(2), *rest, zero_infinity=True),
        lambda x, *rest: ctc_loss(x.log_softmax(2), *rest, blank=5, reduction="none"),
        lambda x, labels, *_: ctc_loss(x[:, :2], labels[0].int(), [20, 15], [6, 3], reduction="sum"),
        lambda x, labels, *counts: ctc_loss(x[:, 0], labels[0], *(n[0] for n in counts), reduction="none"),
    ]
    agree(run, cases, *batch(dtype), **LOOSE)


def test_strided_operands_give_the_losses_of_dense_ones(run):
    logits, labels, frames, _ = batch()
    call = logits.detach().mT.contiguous().mT, labels.flatten()[:20:2], frames, torch.tensor([4, 3, 1, 1, 1])
    assert_close(run(ctc_loss, *call), ctc_loss(*(each.contiguous() for each in call)), **LOOSE)


def test_new_lengths_compile_nothing_on_the_device():
    logits, labels, frames, letters = batch()
    for shorter in range(3):
        wick.metrics.reset()
        call = logits.detach(), labels, (frames - shorter).relu(), (letters - shorter).relu()
        actual = ctc_loss(*(each.to(wick.device()) for each in call), reduction="none")
        assert_close(actual.cpu(), ctc_loss(*call, reduction="none"), **LOOSE)
    assert wick.metrics.counters()["compiles"] == 0


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [(1, 6, "label 6"), (2, 21, "input_lengths"), (3, 10, "target_lengths"), (3, -1, "target_lengths")],
)
def test_bad_labels_and_lengths_are_errors(on_device, place, value, message):
    call = batch()
    call[place][0] = value
    with pytest.raises(RuntimeError, match=message):
        on_device(ctc_loss, *call)


@pytest.mark.slow
def test_a_saved_model_scores_any_length(tmp_path):
    model, (logits, *rest) = torch.nn.CTCLoss(reduction="none"), batch()
    sizes = ({0: torch.export.Dim.DYNAMIC}, None, None, None)
    wick.export(model, (logits.detach(), *rest), tmp_path / "m.wick", dynamic_shapes=sizes)
    longer = torch.randn(33, 5, 6)
    assert_close(wick.load(tmp_path / "m.wick")(longer, *rest), model(longer, *rest), **LOOSE)
