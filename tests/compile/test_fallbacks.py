"""Ops that Wick lacks run through PyTorch, between programs."""

import weakref

import pytest
import torch
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter, double, strides_seen

DOUBLE = "wick_test::double"


def test_each_run_is_counted():
    function = compiled(lambda x: double(x + 1) - 1)
    for _ in range(3):
        assert function(torch.ones(2)).tolist() == [3, 3]
    assert wick.metrics.fallbacks() == {DOUBLE: 3}
    assert DOUBLE in wick.metrics.report()


def test_independent_fallbacks_share_one_cut():
    check(lambda x: sum(double(x * i).sin() for i in range(4)), torch.randn(5), fallbacks={DOUBLE: 4})
    assert counter("executions") == 2


def test_a_fallback_gets_eagers_strides():
    def function(x, weight):
        y = torch.conv2d(x, weight)
        return double(y), double(y.transpose(1, 3)[1:])

    strides_seen.clear()
    check(
        function, torch.randn(2, 8, 6, 6), torch.randn(16, 8, 3, 3), fallbacks={DOUBLE: 2}, atol=1e-4, rtol=0
    )
    assert strides_seen[:2] == strides_seen[2:]


def test_large_intermediates_die_as_early_as_in_eager():
    alive, most = weakref.WeakSet(), []

    @torch.library.custom_op("wick_test::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        result = x.clone()
        alive.update([x.untyped_storage(), result.untyped_storage()])
        most.append(len(alive))
        return result

    watch.register_fake(torch.empty_like)
    function = compiled(lambda x: sum(watch(x * i).sum() for i in range(6)))
    assert function(torch.ones(1 << 18)).item() == 15 << 18
    assert max(most) <= 3


def test_a_custom_op_that_mutates():
    @torch.library.custom_op("wick_test::increment", mutates_args=("x",))
    def increment(x: torch.Tensor) -> None:
        x.add_(1)

    def function(x):
        before = x * 2
        increment(x)
        increment(before[1:])
        return before + x

    check(function, torch.randn(4), fallbacks={"wick_test::increment": 2})


def test_a_fallback_that_returns_its_argument_unannounced():
    def function(x):
        same = torch._foobar(x + 1)
        return same * 2, torch._foobar(x) + x.mul(3)

    check(function, torch.randn(4), fallbacks={"aten::_foobar": 2})


def test_a_number_read_from_a_tensor():
    def function(x):
        return x * (x + 1).sum().item()

    steady = compiled(function)
    for _ in range(3):
        check(function, torch.randn(4), through=steady)
    assert counter("compiles") == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.rfft(x + 1).abs() * 2,
        lambda x: torch.view_as_real(torch.view_as_complex(x * 2).conj() * 1j) + 1,
        lambda x: (x + 1).to(torch.float8_e4m3fn).float() * 2,
        lambda x: (x + 1).view(1, 1, 1, 1, 1, 1, 1, 4, 2).exp().flatten() * 2,
        lambda x: torch.sparse.mm((x + 1).to_sparse(), x.t()) * 2,
    ],
    ids=["complex", "conjugate", "float8", "nine dimensions", "sparse"],
)
def test_tensors_that_no_program_can_hold(function):
    x = torch.randn(4, 2)
    assert_close(compiled(function, fullgraph=False)(x), function(x))
    assert counter("executions") > 0


def test_an_op_that_only_a_later_shape_makes_fall_back(monkeypatch):
    splice = wick._ops.splice

    def splice_unless_long(graph, supply, op, args, *rest, **keywords):
        refused = op is torch.ops.aten.sin.default and args[0].shape[0] > 5
        return None if refused else splice(graph, supply, op, args, *rest, **keywords)

    def function(x):
        return x.add_(1).t().t().sin() * x.shape[0]

    monkeypatch.setattr(wick._ops, "splice", splice_unless_long)
    steady = compiled(function, dynamic=True)
    check(function, torch.randn(4, 3), through=steady)
    check(function, torch.randn(9, 3), through=steady, fallbacks={"aten::sin": 1})
    check(function, torch.randn(4, 3), through=steady)


def test_a_backward_pass_with_side_effects():
    """That of `eigvals` checks for a singular matrix, so it takes a token among its gradients."""
    x = torch.randn(3, 3, requires_grad=True)
    torch.compile(lambda x: torch.linalg.eigvals(x), backend="wick")(x).sum().real.backward()
    torch.testing.assert_close(x.grad, torch.eye(3))
