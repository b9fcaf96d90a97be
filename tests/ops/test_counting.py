"""Histograms, masks, repeats and distances, in the cases that PyTorch's own samples lack."""

import math

import pytest
import torch
import torch.nn.functional as F

from agreement import agree, agree_exactly, randn


def test_values_on_the_edges_of_bins(run):
    cases = [
        lambda x: (x.histc(10, 0, 1), x.histc(7, -1, 0.7), x[:11].histc(5), x[:1].histc(3), x[:0].histc(2)),
        lambda x: (x.histogram(10, range=(0, 1)).hist, x.histogram(x[:11:2]).hist, x[:1].histogram(2).hist),
    ]
    agree_exactly(run, cases, torch.tensor([*(i / 10 for i in range(11)), -3, math.inf, math.nan]))


def test_repeating_by_counts_of_a_known_total(run):
    cases = [lambda x, counts: x.repeat_interleave(counts, 0, output_size=6)]
    agree(run, cases, randn(6, 2).requires_grad_(), torch.tensor([0, 3, 0, 1, 2, 0]))


def test_distances_between_many_rows(run):
    cases = [lambda x: [(torch.cdist(x, x[:30] + 1, p), F.pdist(x, p)) for p in (1, 1.5, math.inf)], F.pdist]
    agree(run, cases, randn(41, 19).requires_grad_(), rtol=1e-5, atol=1e-4)


def test_a_label_may_be_listed_twice(run):
    cases = [lambda x, labels: F.multilabel_margin_loss(x, labels, reduction="none")]
    agree(
        run, cases, randn(3, 4).requires_grad_(), torch.tensor([[2, 2, -1, 1], [-1, 0, 0, 0], [3, 2, 1, 0]])
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.masked_scatter(x > 0, x[:2]), "element 3 of a source that has 2"),
        (lambda x: x.repeat_interleave(x.long(), output_size=7), "add up to 6"),
        (lambda x: x.repeat_interleave(x.long() - 2, output_size=1), "negative: -1"),
        (lambda x: (x / 0).histc(), "inf is not finite"),
        (lambda x: F.multilabel_margin_loss(x, x.long()), "3 is out of"),
    ],
)
def test_bad_contents_raise(run, function, message):
    x = torch.tensor([1.0, 2, 3])
    with pytest.raises(RuntimeError):
        function(x)
    with pytest.raises(RuntimeError, match=message):
        run(function, x)
