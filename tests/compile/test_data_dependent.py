"""Sizes, numbers and control flow that depend on a tensor's values."""

import sys

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter, double


def samples(*shape):
    """Some elements positive, none, all, one, and some again."""
    one = -torch.ones(shape)
    one.view(-1)[-2] = 3
    return [torch.randn(shape), -torch.rand(shape), torch.rand(shape) + 1, one, torch.randn(shape)]


def assign_under_mask(x):
    y = x.clone()
    y[x > 0] = x[x > 0].exp()
    return y


SIZED_BY_DATA = {
    "nonzero": lambda x: (x.relu().nonzero(), (x > 0).nonzero().sum(0) * 2),
    "where": lambda x: [index + 1 for index in torch.where(x > 0)],
    "mask": lambda x: x[x > 0] * x[x > 0].shape[0],
    "mask of rows": lambda x: x[x[:, 0, 0] > 0] @ x[0].t(),
    "mask of inner axes": lambda x: x.transpose(0, 1)[:, x[:, 0] > 0] + 1,
    "masked_select": lambda x: (x.mT.masked_select(x.mT > 0), x.masked_select(x[0] > 0)),
    "assignment": assign_under_mask,
    "repeats": lambda x: x.repeat_interleave((x[:, 0, 0] > 0) * 2 + 1, 0),
    "slice": lambda x: (x * 2).flatten()[: (x > 0).sum().item()].sum(),
    "factory": lambda x: torch.arange((x > 0).sum().item()) + 1,
}


@pytest.mark.parametrize("name", SIZED_BY_DATA)
def test_a_size_that_depends_on_data(name):
    function = SIZED_BY_DATA[name]
    steady = compiled(function)
    for x in samples(3, 4, 5):
        check(function, x, through=steady)
        assert counter("executions") >= 1


def test_a_count_that_was_met_before_compiles_nothing():
    steady = compiled(lambda x: x[x > 0].exp())
    steady(torch.tensor([1.0, -1, 2, -2]))
    check(lambda x: x[x > 0].exp(), torch.tensor([-1.0, 3, -2, 4]), through=steady)
    assert (counter("compiles"), counter("executions")) == (0, 2)


def test_a_mask_with_symbolic_sizes_and_its_gradient():
    def function(x):
        return x[x > 0].square().mean() + x[x[:, 0] < 0].sum()

    steady = compiled(function, dynamic=True)
    for shape in [(4, 5), (7, 3)]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(*(torch.autograd.grad(each(x), x) for each in (steady, function)))
    assert wick.metrics.fallbacks() == {}


def test_a_mask_of_the_wrong_shape_is_refused():
    def function(x, mask):
        return x.index_put([mask], x[:3][mask])

    with pytest.raises((IndexError, RuntimeError), match="shape"):
        compiled(function)(torch.ones(5), torch.tensor([True, False, True]))


def test_a_failed_check_of_a_count_comes_before_any_write():
    def function(x, total):
        hits = x.nonzero()
        torch._check(hits.shape[0] < 3)
        total.add_(hits.sum())

    steady, total = compiled(function), torch.zeros((), dtype=torch.int64)
    steady(torch.tensor([0, 1, 1, 0]), total)
    with pytest.raises(RuntimeError):
        steady(torch.tensor([1, 1, 1, 0]), total)
    assert total == 3


def test_a_number_read_from_a_tensor_compiles_nothing_new():
    def function(x):
        return x * x.max().item() + (x > 0).sum().item()

    steady = compiled(function)
    for index, x in enumerate(samples(6)):
        check(function, x, through=steady)
        assert index == 0 or counter("compiles") == 0


@pytest.mark.parametrize(("size", "share"), [(0, 0.5), (3, 0.5), (9, 0.01), (40, 0.5), (400, 0.5)])
def test_nonzero_of_a_given_size(run, size, share):
    x = (torch.rand(7, 1, 40) - 1 + share).relu()
    x[0, 0, 0] = torch.nan

    def function(x):
        return torch.nonzero_static(x.mT, size=size, fill_value=-7), torch.nonzero_static(
            x[0, 0] > 0, size=size
        )

    assert_close(run(function, x), function(x))
    assert wick.metrics.fallbacks() == {}


def branch(x, weight):
    return torch.cond(x.sum() > 0, lambda y: (y @ weight).sin(), lambda y: y.cos() * weight[0], (x * 2,)) + 1


def test_cond_runs_one_compiled_branch():
    steady, weight = compiled(branch, dynamic=True), torch.randn(4, 4)
    for rows, sign in [(3, 1), (3, -1), (5, -1), (5, 1)]:
        x = torch.rand(rows, 4) * sign
        wick.metrics.reset()
        assert_close(
            steady(x, weight), ((x * 2 @ weight).sin() if sign > 0 else (x * 2).cos() * weight[0]) + 1
        )
        assert (counter("executions"), wick.metrics.fallbacks()) == (3, {})


def test_cond_has_a_gradient():
    steady, weight = compiled(branch), torch.randn(4, 4, requires_grad=True)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        expected = (x * 2 @ weight).sin() if x.sum() > 0 else (x * 2).cos() * weight[0]
        assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (steady(x, weight), expected)))
    assert wick.metrics.fallbacks() == {}


def test_a_fallback_inside_a_branch_is_counted():
    steady = compiled(lambda x: torch.cond(x.sum() > 0, lambda y: double(y), lambda y: -y, (x,)))
    assert [steady(torch.tensor([value])).item() for value in (3.0, -3.0)] == [6, 3]
    assert wick.metrics.fallbacks() == {"wick_test::double": 1}


def test_while_loop_compiles_its_body_once():
    def collatz(start):
        def step(n, steps):
            return torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return while_loop(lambda n, _: n != 1, step, (start, torch.zeros_like(start)))[1]

    steady = compiled(collatz)
    assert steady(torch.tensor(6)) == 8
    wick.metrics.reset()
    assert [steady(torch.tensor(start)).item() for start in (1, 27)] == [0, 111]
    assert (counter("compiles"), wick.metrics.fallbacks()) == (0, {})


def test_while_loop_with_a_python_counter():
    def function(x):
        return while_loop(lambda i, y: i < y.shape[0], lambda i, y: (i + 1, y * 2 + i), (0, x))[1]

    assert compiled(function)(torch.zeros(4)).tolist() == [11] * 4
    assert wick.metrics.fallbacks() == {}


def test_scan_compiles_its_body():
    def function(x):
        return scan(lambda carry, row: (carry + row, carry * row), torch.ones(3), x)

    x = torch.randn(4, 3)
    before = torch.cat([torch.zeros(1, 3), x.cumsum(0)]) + 1
    assert_close(compiled(function)(x), (before[-1], before[:-1] * x))
    assert counter("executions") >= 4
    assert wick.metrics.fallbacks() == {}


def recur(x, weight):
    def step(state, row):
        state = (state @ weight + row).tanh()
        return state, (state.T * 2, state.sum())

    last, (states, sums) = scan(step, torch.zeros_like(x[0]), x, reverse=True)
    return last, states, sums, map_rows(lambda row: row.T.sin(), states)


def shrink(x, weight):
    return while_loop(lambda y: y.norm() > 1, lambda y: ((y @ weight).tanh() / 2,), (x,))


@pytest.mark.parametrize("function", [recur, pytest.param(shrink, marks=pytest.mark.slow)])
def test_loops_have_eagers_results_and_gradients(function):
    def derivatives(run, x, weight):
        x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        results = run(x, weight)
        return *results, *torch.autograd.grad(sum(each.sin().sum() for each in results), (x, weight))

    def unrolled(x, weight):
        while function is shrink and x.norm() > 1:
            x = (x @ weight).tanh() / 2
        if function is shrink:
            return (x,)
        states = [torch.zeros_like(x[0])]
        for row in x.flip(0):
            states.insert(0, (states[0] @ weight + row).tanh())
        stacked = torch.stack(states[:-1])
        return states[0], stacked.mT * 2, stacked.sum((1, 2)), (stacked * 2).sin()

    x, weight = torch.randn(5, 2, 3), torch.randn(3, 3) / 2
    steady, expected = compiled(function), derivatives(unrolled, x, weight)
    assert_close(derivatives(steady, x, weight), expected)
    with torch.no_grad():
        actual = steady(x.to(wick.device()), weight.to(wick.device()))
    assert_close(actual, expected[:-2], check_device=False)
    assert wick.metrics.fallbacks() == {}


def test_a_loop_that_does_not_run_gives_a_copy():
    x = torch.full((3,), 0.1)
    (result,) = compiled(shrink)(x, torch.eye(3))
    assert torch.equal(result, x) and result.data_ptr() != x.data_ptr()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="after any freeze, Python reads each tensor's address")
def test_no_python_runs_between_the_turns_of_a_loop():
    def function(x, limit):
        total, _ = scan(lambda total, row: (total + row, total * 2), x[0] * 0, x)
        return while_loop(lambda y: y.sum() < limit, lambda y: (y + 1,), (total * 0,))[0]

    def calls(turns):
        arguments, events = (torch.ones(turns, 1), torch.tensor(turns)), []
        steady(*arguments)
        sys.setprofile(lambda _, event, __: events.append(event))
        result = steady(*arguments)
        sys.setprofile(None)
        assert result.item() == turns
        return events.count("call")

    steady = compiled(function, dynamic=True)
    assert calls(3) == calls(300)


def test_a_loop_stacks_conjugate_and_negated_views():
    def function(z):
        return scan(lambda total, row: (total + row, ((row * 2).conj(), (row * 3).conj().imag)), z[0] * 0, z)

    z = torch.randn(3, 2, dtype=torch.complex64)
    assert_close(compiled(function)(z), (z.sum(0), (z.conj() * 2, z.imag * -3)))


def test_an_error_ends_a_loop():
    steady = compiled(lambda x, rows: scan(lambda total, row: (total + x[row], total * 2), x * 0, rows))
    with pytest.raises(IndexError, match="7"):
        steady(torch.ones(2), torch.tensor([[0, 1], [1, 7], [0, 0]]))
    assert steady(torch.ones(2), torch.zeros(3, 2, dtype=torch.int64))[0].tolist() == [3, 3]


def test_a_nested_compile_region():
    @torch.compiler.nested_compile_region
    def block(x, weight):
        return (x @ weight).tanh()

    def function(x, first, second):
        return block(block(x, first), second)

    check(function, *(torch.randn(4, 4) for _ in range(3)))
