"""Reductions at indices, writes under a mask, and embedding bags."""

import math

import pytest
import torch
import torch.nn.functional as F

from agreement import agree, agree_exactly, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*(is in beta|reduce argument)")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8], ids=str)
def test_reductions_at_repeated_indices(on_device, dtype):
    def reduced(x, index, source):
        ways = [(how, own) for how in ("prod", "mean", "amax", "amin") for own in (False, True)]
        return [
            (
                x.scatter_reduce(1, index, source, how, include_self=own),
                x.index_reduce(0, index[0, :6], source[:, :9], how, include_self=own),
                x.scatter(0, index[:, :9], 3, reduce="multiply"),
            )
            for how, own in ways
        ]

    x, source = (randn(6, 9) * 4).to(dtype), (randn(6, 11) * 4).to(dtype)
    if dtype.is_floating_point:
        x[0, 0], source[1, 2], source[2, 3] = math.nan, math.nan, -math.inf
    agree(on_device, [reduced], x, torch.randint(5, (6, 11)), source)


def test_gradients_of_reductions(run):
    cases = [lambda x, i, y: [x.scatter_reduce(0, i, y, how, include_self=False) for how in ("amax", "mean")]]
    agree(run, cases, randn(4, 5).requires_grad_(), torch.randint(3, (7, 5)), randn(7, 5).requires_grad_())


def test_scatters_that_threads_share_by_rows_or_by_columns(run):
    def along_both(x, index, source):
        return [
            (x.scatter_add(dim, index, source), x.scatter_reduce(dim, index, source, "amin"))
            for dim in (0, 1)
        ]

    x, index = randn(210, 130), torch.randint(130, (200, 130))
    agree_exactly(run, [along_both], x, index, randn(200, 130))
    index[150, 7] = 130
    with pytest.raises(RuntimeError, match="index 130 is out of bounds"):
        run(lambda x, index: x.scatter_add(1, index, x), x, index)


def test_slices_of_an_expanded_table(run):
    def looked_up(x, index):
        tables = x[:1].expand(6, 9), x[:, :1].expand(6, 9), x[0, 0].expand(6, 9)
        return [(F.embedding(index, table), table.index_select(1, index)) for table in tables]

    agree_exactly(run, [looked_up], randn(6, 9), torch.tensor([5, 0, 2, 5]))
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        run(lambda x, index: F.embedding(index, x.expand(6, 9)), randn(1, 9), torch.tensor([1, 6]))


def test_expanded_indices_and_lines(run):
    def with_expanded(x, index):
        rows, lines = index[:, None].expand(5, 37), x[:1].expand(4, 40)
        return (
            x.gather(0, rows),
            x.scatter_reduce(0, rows, x, "amin"),
            lines.sort(),
            lines.cumsum(0),
            lines.mode(),
            lines.amax(-1),
            lines.amin(0),
        )

    agree_exactly(run, [with_expanded], randn(6, 40), torch.tensor([3, 0, 3, 5, 3]))


def test_large_scatters_keep_their_order(on_device):
    cases = [lambda x, index: [torch.zeros_like(x).scatter_add(dim, index, x) for dim in (0, 1)]]
    agree_exactly(on_device, cases, randn(200, 300), torch.randint(200, (200, 300)))


@pytest.mark.parametrize("bad", [-1, 4])
def test_an_index_out_of_range_is_named(run, bad):
    with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
        run(lambda x, i: x.scatter_reduce(0, i, x, "amax"), torch.ones(4), torch.tensor([0, bad]))


def test_indices_into_empty_slices_are_checked(on_device):
    for function in (lambda x, i: x.index_select(0, i), lambda x, i: F.embedding(i, x)):
        with pytest.raises(RuntimeError, match="out of"):
            on_device(function, torch.ones(2, 0), torch.tensor([0, 2]))


def test_a_row_for_each_hit_of_a_mask(on_device):
    mask = torch.tensor([[False, True, True], [False, False, True]])
    cases = [lambda x, m, y: (x.index_put((m,), y), x.index_put((m,), y[:, :1], accumulate=True))]
    agree_exactly(on_device, cases, randn(2, 3, 4), mask, randn(3, 4))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        on_device(lambda x, m, y: x.index_put((m,), y), randn(2, 3, 4), mask, randn(2, 4))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(run, mode):
    cases = [
        lambda table, i, offsets, _: F.embedding_bag(i, table, offsets, mode=mode),
        lambda table, i, offsets, _: F.embedding_bag(i, table, offsets, mode=mode, include_last_offset=True),
        lambda table, i, _, w: F.embedding_bag(
            i.view(3, 3).int(),
            table,
            mode=mode,
            padding_idx=1,
            per_sample_weights=w if mode == "sum" else None,
        ),
    ]
    index, offsets = torch.tensor([1, 1, 1, 4, 0, 4, 1, 5, 2]), torch.tensor([0, 2, 2, 7, 9])
    agree(run, cases, randn(7, 75).requires_grad_(), index, offsets, randn(3, 3).requires_grad_())


@pytest.mark.parametrize(
    ("index", "offsets", "message"),
    [([0, 3], [0], "3 is not in the valid range"), ([0, 1], [1], "start at 0"), ([0, 1], [0, 3], "length 2")],
)
def test_bad_bags_are_refused(on_device, index, offsets, message):
    with pytest.raises(RuntimeError, match=message):
        on_device(F.embedding_bag, torch.tensor(index), torch.ones(3, 2), torch.tensor(offsets))
