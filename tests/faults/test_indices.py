"""What other compilers get wrong about indices."""

import pytest
import torch
import torch.nn.functional as F

import wick
from agreement import agree, agree_exactly, randn


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_negative_indices_count_from_the_end(run, dtype):
    cases = [
        lambda x, i: (x[i], x[:, i], x[i, i], x[i[:, None], -i - 1], x.take(i.long()), x[i - 1 + 1][-1]),
        lambda x, i: (x.index_put((i,), x[:3] * 2), x.index_fill(1, i.long(), 7), x.put(i.long(), x[0, :3])),
        lambda x, i: (x[-3:-1], x[-100:100], x[-1, ::2], x.narrow(-1, -2, 2), x.roll(-7, -1), x[3:-100]),
    ]
    agree(run, cases, randn(5, 6).requires_grad_(), torch.tensor([-1, -5, 2], dtype=dtype))


@pytest.mark.parametrize("count", [7, 50_000])
def test_repeated_indices_accumulate(run, count):
    """The terms are small whole numbers, so every order of summation is exact."""
    cases = [
        lambda x, i, v: (x.index_put((i,), v, accumulate=True), x.index_add(0, i, v, alpha=2)),
        lambda x, i, v: (x.scatter_add(0, i[:, None].expand_as(v), v), x.put(i, v[:, 0], accumulate=True)),
        lambda x, i, v: [
            x.scatter_reduce(0, i[:, None].expand_as(v), v, how) for how in ("sum", "amax", "amin")
        ],
        lambda x, i, v: (
            x.long().index_add(0, i, v.long()),
            x.bool().index_put((i,), v > 0, accumulate=True),
        ),
    ]
    values = torch.randint(-4, 5, (count, 3)).float()
    agree_exactly(run, cases, torch.ones(4, 3), torch.randint(3, (count,)), values)


def test_the_gradients_of_repeated_reads_add_up(run):
    cases = [lambda x, i: (x[i], x[i, i], x.index_select(1, i), x.gather(0, i[:, None]), F.embedding(i, x))]
    agree(run, cases, randn(4, 4).requires_grad_(), torch.tensor([1, 1, 3, 1, 3]))


def test_the_last_of_repeated_writes_wins(run):
    cases = [lambda x, i, v: (x.index_put((i,), v), x.scatter(0, i, v), x.index_copy(0, i, v))]
    agree_exactly(run, cases, torch.zeros(4), torch.tensor([1, 1, 3, 1, 3]), torch.arange(5.0))


def test_a_write_reads_the_values_from_before_it(run):
    def permute(x, i):
        x[i] = x.flip(0)
        x[1:] = x[:-1].clone()
        return x

    agree_exactly(run, [permute], randn(40), torch.randperm(40))


INDEXING = {
    "index": lambda x, i: x[i],
    "index of a later dimension": lambda x, i: x.T[:, i],
    "index_put": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[:, None], x, "amax"),
    "take": lambda x, i: x[:, 0].take(i),
    "embedding": lambda x, i: F.embedding(i, x),
    "nll_loss": lambda x, i: F.nll_loss(x.T[:2], i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x.T[:2], i),
    "a result of which little is used": lambda x, i: x[i][0] * 0,
}


def outcome(function, *arguments):
    try:
        return function(*arguments).cpu().tolist()
    except (IndexError, RuntimeError) as error:
        return type(error)


@pytest.mark.parametrize("front_end", ["compile", "device"])
@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_eagers_error(fresh_dynamo, name, front_end):
    """The large ones would be in range if they were cut to 32 bits, or multiplied by a stride first."""
    function, x = INDEXING[name], torch.arange(16.0).view(4, 4)
    ours = torch.compile(function, backend="wick") if front_end == "compile" else function
    device = wick.device() if front_end == "device" else "cpu"
    for position in (4, -1, -5, 2**32, 2**62, -(2**63), 3):
        index = torch.tensor([0, position])
        assert outcome(ours, x.to(device), index.to(device)) == outcome(function, x, index), position
    assert wick.metrics.fallbacks() == {}
