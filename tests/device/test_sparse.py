"""Sparse tensors, gradients and products on the device."""

import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import wick
from device_helpers import count

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

OPTIMIZERS = [
    lambda weights: optim.SparseAdam(weights, 0.1),
    lambda weights: optim.SparseAdam(weights, 0.1, (0.5, 0.7), 0.01, maximize=True),
    lambda weights: optim.SGD(weights, 0.1),
    lambda weights: optim.SGD(weights, 0.1, momentum=0.9),
    lambda weights: optim.Adagrad(weights, 0.1),
]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_sparse_gradients_train_as_in_eager(device, make_optimizer):
    def train(tables, place):
        tables = copy.deepcopy(tables).to(place)
        optimizer = make_optimizer([*tables.parameters()])
        for rows in batches.to(place):
            optimizer.zero_grad()
            for _ in range(2):  # The second adds to the first.
                (tables[0](rows).sum(1) * tables[1](rows) + tables[0](rows[:, 0])).sin().sum().backward()
            assert all(weight.grad.is_sparse for weight in tables.parameters())
            optimizer.step()
        return [weight.detach().cpu() for weight in tables.parameters()]

    tables = nn.ModuleList(
        [nn.Embedding(20, 4, padding_idx=3, sparse=True), nn.EmbeddingBag(20, 4, sparse=True)]
    )
    batches = torch.randint(20, (3, 5, 3))
    assert_close(train(tables, device), train(tables, "cpu"))
    assert wick.metrics.fallbacks() == {}


def test_sparse_adam_needs_one_program_however_many_rows_repeat(device):
    def train(place):
        table = nn.Embedding.from_pretrained(start.to(place, copy=True), freeze=False, sparse=True)
        optimizer = optim.SparseAdam(table.parameters(), 0.1)
        for rows in ([], [1, 2, 3], [1, 2, 3], [1, 2, 3], [4, 1, 4], [2, 2, 2]):
            wick.metrics.reset()
            optimizer.zero_grad()
            table(torch.tensor(rows, dtype=torch.int64).to(place)).square().sum().backward()
            optimizer.step()
        return table.weight.detach(), optimizer.state_dict()["state"]

    start = torch.randn(5, 4)
    expected, actual = train("cpu"), train(device)
    assert (count("compiles"), count("executions")) == (0, 1)
    assert_close(actual, expected, check_device=False)


def with_repeats():
    return torch.sparse_coo_tensor(torch.randint(5, (2, 30)), torch.randn(30), (6, 5))


MATRICES = {
    "coo": lambda: with_repeats().coalesce(),
    "coo with repeats": with_repeats,
    "csr": lambda: with_repeats().to_sparse_csr(),
    "empty": lambda: torch.zeros(6, 5).to_sparse(),
}


@pytest.mark.parametrize("kind", MATRICES)
def test_products_and_their_gradients(device, kind):
    def products(*operands):
        matrix, dense, addend = operands = [x.detach().requires_grad_() for x in operands]
        results = [
            torch.sparse.mm(matrix, dense),
            torch.sparse.addmm(addend, matrix, dense, beta=0.5, alpha=2),
            matrix.detach() @ dense,
            matrix.detach() @ dense[:, 0],
            addend.T @ matrix.detach(),
        ]
        gradients = torch.autograd.grad(sum(result.sin().sum() for result in results), operands)
        return [x.to_dense().cpu() for x in (*results, *gradients)], [x.layout for x in gradients]

    operands = MATRICES[kind](), torch.randn(5, 7), torch.randn(6, 7)
    (actual, layouts), (expected, eager_layouts) = (
        products(*(x.to(device) for x in operands)),
        products(*operands),
    )
    assert_close(actual, expected)
    assert layouts == eager_layouts
    assert wick.metrics.fallbacks() == {}


def test_conversions_and_arithmetic(device):
    def compute(x, dense):
        y = x.coalesce()
        sums = [y + y, (x - y * 3).coalesce(), dense + x, -y.pow(2) / 2, y.sum(), dense.sparse_mask(y)]
        return [
            y,
            y.to_sparse_csr(),
            dense.relu().to_sparse(),
            dense.relu().to_sparse_csr().to_sparse(),
            *sums,
        ]

    x, dense = with_repeats(), torch.randn(6, 5)
    assert_close([each.cpu() for each in compute(x.to(device), dense.to(device))], compute(x, dense))
    assert wick.metrics.fallbacks() == {}


def test_other_ops_fall_back(device):
    def compute(x):
        y = x.clone()
        y.mul_(x)
        return [torch.sparse.softmax(x, 1), y.coalesce(), (x @ x.t()).coalesce()]

    x = with_repeats().coalesce()
    assert_close([each.cpu() for each in compute(x.to(device))], compute(x))
    assert "aten::_sparse_softmax" in wick.metrics.fallbacks()


def test_conversions_between_compressed_layouts(device):
    x = with_repeats().to_sparse_csc()
    for convert in (torch.Tensor.to_sparse_csr, lambda x: x.to_sparse(layout=torch.sparse_csr)):
        assert_close(convert(x.to(device)).cpu(), convert(x))


def test_a_fallback_saves_what_its_gradient_needs(device):
    def gradient(matrix, dense):
        return torch.autograd.grad(torch.sparse.mm(matrix, dense.requires_grad_(), "amax").sum(), dense)

    operands = with_repeats().to_sparse_csr(), torch.randn(5, 3)
    assert_close(gradient(*(x.to(device) for x in operands)), gradient(*operands), check_device=False)


def test_they_print_and_are_saved(device):
    x, file = with_repeats().coalesce(), io.BytesIO()
    torch.save(x.to(device), file)
    file.seek(0)
    assert_close(torch.load(file, map_location="cpu"), x)
    assert f"nnz={len(x.values())}" in str(x.to(device))


def test_an_index_out_of_range_is_an_error(device):
    x = torch.sparse_coo_tensor([[0], [7]], [1.0], (2, 3), check_invariants=False).to(device)
    with pytest.raises((IndexError, RuntimeError), match="7"):
        (x @ torch.ones(3, 2, device=device)).cpu()
