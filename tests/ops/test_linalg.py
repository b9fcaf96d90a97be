"""Factorisations, solutions and inverses of small matrices."""

import math

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

import wick
from agreement import agree

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def definite(a):
    return a @ a.mT / a.shape[-1] + torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def regular(a):
    """Its rows need pivoting."""
    return definite(a).flip(-2) + a / 10


CASES = [
    lambda a, b: (linalg.cholesky(definite(a)), linalg.cholesky(definite(a), upper=True)),
    lambda a, b: (linalg.inv(regular(a)), linalg.solve(regular(a), b), linalg.solve(regular(a), b[:, 0])),
    lambda a, b: linalg.solve(regular(a), b.mT, left=False),
    lambda a, b: linalg.solve_triangular(definite(a), b, upper=True),
    lambda a, b: linalg.solve_triangular(a / 10, b.mT, upper=False, left=False, unitriangular=True),
    lambda a, b: (torch.cholesky_solve(b, definite(a).tril()), definite(a).triu().cholesky_inverse(True)),
]


def test_results_and_gradients(run):
    agree(
        run, CASES, torch.randn(4, 3, 3, requires_grad=True), torch.randn(3, 2, requires_grad=True), **LOOSE
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("batch", "order", "columns"), [((), 1, 1), ((2, 3), 9, 35), ((2,), 64, 5)])
def test_sizes_and_strides(dtype, batch, order, columns):
    def factors(a, b):
        return (found := linalg.lu_factor(regular(a))), linalg.lu_solve(*found, b, adjoint=True)

    a, b = torch.randn(*batch, order, order, dtype=dtype), torch.randn(order, columns, dtype=dtype)
    tolerance = 1000 * torch.finfo(dtype).eps
    for case in (*CASES, factors):
        actual = case(a.to(wick.device()), b.to(wick.device()))
        options = {"check_device": False, "check_stride": order > 1}
        assert_close(actual, case(a, b), rtol=tolerance, atol=tolerance, **options)
    assert wick.metrics.fallbacks() == {}


def test_large_matrices_are_lapacks(run):
    a = definite(torch.randn(65, 65))
    assert torch.equal(run(linalg.cholesky, a), linalg.cholesky(a))
    assert wick.metrics.fallbacks()["aten::linalg_cholesky_ex"] == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.cholesky, "leading minor of order 2"),
        (linalg.inv, "diagonal element 2 is zero"),
        (lambda a: linalg.solve(a, a[0]), "singular"),
    ],
)
def test_a_singular_matrix_is_an_error(run, function, message):
    with pytest.raises(linalg.LinAlgError, match=message):
        run(function, torch.stack([torch.eye(3), torch.ones(3, 3)]))
    assert_close(run(function, torch.eye(3)[None]), torch.eye(3)[None])


def test_failures_are_reported_without_a_check(on_device):
    a = torch.stack([torch.eye(3), torch.ones(3, 3), torch.zeros(3, 3), torch.eye(3) * math.nan])
    for function, count in ((linalg.cholesky_ex, 4), (linalg.inv_ex, 3), (linalg.lu_factor_ex, 3)):
        assert_close(on_device(function, a[:count])[-1], function(a[:count])[-1])
    assert wick.metrics.fallbacks() == {}


def test_a_handler_around_the_call_gets_the_error_on_the_device():
    def with_jitter(a):
        try:
            return linalg.cholesky(a)
        except RuntimeError:
            return linalg.cholesky(a + torch.eye(2, device=a.device))

    assert_close(with_jitter(torch.ones(2, 2, device=wick.device())).cpu(), with_jitter(torch.ones(2, 2)))


@pytest.mark.slow
def test_a_saved_model_solves_any_batch(tmp_path):
    class Solver(torch.nn.Module):
        def forward(self, a):
            return linalg.solve(linalg.cholesky(a), a), linalg.inv(a)

    sizes = ({0: torch.export.Dim.DYNAMIC},)
    wick.export(Solver(), (definite(torch.randn(4, 3, 3)),), tmp_path / "m.wick", dynamic_shapes=sizes)
    loaded = wick.load(tmp_path / "m.wick")
    for a in map(definite, (torch.randn(3, 3, 3), torch.randn(70, 3, 3))):
        assert_close(loaded(a), Solver()(a), **LOOSE)
    with pytest.raises(linalg.LinAlgError, match="not positive-definite"):
        loaded(torch.ones(2, 3, 3))
