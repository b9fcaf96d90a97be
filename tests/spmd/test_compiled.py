"""Marks inside `torch.compile`, and marked tensors that go into it."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick
from spmd_helpers import assert_holds, last_costs, line, sharded, square
from wick import spmd

pytestmark = pytest.mark.usefixtures("devices")

on_both_sides = pytest.mark.parametrize("place", ["cpu", "wick"])


def compiled(function):
    return torch.compile(function, backend="wick", fullgraph=True)


@on_both_sides
def test_marks_whose_results_are_unused_split_the_forward_and_backward_programs(place):
    mesh = line()

    def mlp(x, up, down):
        spmd.mark_sharding(up, mesh, (None, "x"))
        spmd.mark_sharding(down, mesh, ("x", None))
        return (x @ up).tanh() @ down

    tensors = [torch.randn(shape, requires_grad=True) for shape in [(8, 16), (16, 64), (64, 16)]]
    moved = [tensor.detach().to(place).requires_grad_() for tensor in tensors]
    expected, result = (tensors[0] @ tensors[1]).tanh() @ tensors[2], compiled(mlp)(*moved)
    product = 8 * 16 * 64 // 4
    assert [(cost.counts["all_reduce"], cost.multiplies) for cost in last_costs()] == [(1, 2 * product)] * 4
    result.backward(torch.ones_like(result))
    wick.sync()
    assert [cost.multiplies for cost in last_costs()] == [4 * product] * 4
    expected.sum().backward()
    assert_close(result.cpu(), expected)
    assert_close([each.grad.cpu() for each in moved], [each.grad for each in tensors], atol=1e-4, rtol=1e-5)
    assert wick.metrics.fallbacks() == {}
    if place == "wick":
        assert spmd.sharding_of(moved[1]).tiles == spmd.sharding_of(moved[1].grad).tiles == (1, 4)


@on_both_sides
def test_a_mark_on_the_result_splits_the_work_that_makes_it(place):
    layer, x, mesh = nn.Linear(6, 8), torch.randn(4, 3, 6), square()
    moved = copy.deepcopy(layer).to(place)
    with torch.no_grad():
        result = compiled(lambda x: spmd.mark_sharding(moved(x), mesh, (0, None, 1)))(x.to(place))
    assert [cost.multiplies for cost in last_costs()] == [12 * 6 * 8 // 4] * 4
    assert_close(result.cpu(), layer(x))
    if place == "wick":
        assert_holds(result, layer(x), (2, 1, 2))


@on_both_sides
def test_a_mark_changes_no_aliasing(place):
    def function(x, mark):
        mark(x, ("x", None))
        whole = x * 2
        part = mark(whole[:, 1:5], (None, "x"))
        part += 1
        x.add_(1)
        return whole, mark(part.T, ("x", None)), mark(x[1], ("x",))

    mesh, x = line(), torch.randn(6, 8)
    moved = x.clone().to(place)
    expected = function(x, lambda tensor, spec: tensor)
    results = compiled(function)(moved, lambda tensor, spec: spmd.mark_sharding(tensor, mesh, spec))
    for whole, _, row in (expected, results):
        whole.neg_()
        row.zero_()
    assert [result.stride() for result in results] == [each.stride() for each in expected]
    assert_close([each.cpu() for each in (moved, *results)], [x, *expected])


def test_one_compiled_function_follows_its_arguments_shardings_meshes_and_specs():
    x, w = torch.randn(8, 12), torch.randn(12, 4)
    product = compiled(lambda x, w, mesh, spec: spmd.mark_sharding((x @ w).relu(), mesh, spec))
    on_device = [x.to(wick.device()), w.to(wick.device())]
    for mesh, spec, tiles in [
        (line(), (0, None), (4, 1)),
        (square(), (0, None), (2, 1)),
        (square(), (1, 0), (2, 2)),
    ]:
        for which, input_spec in [(0, (None, 0)), (1, (0, None)), (0, (0, None))]:
            spmd.mark_sharding(on_device[which], mesh, input_spec)
            assert_holds(product(*on_device, mesh, spec), (x @ w).relu(), tiles)


@on_both_sides
def test_marks_hold_for_sizes_that_change(place):
    mesh = line()
    function = torch.compile(
        lambda x: spmd.mark_sharding(x.exp(), mesh, ("x", None)).sum(0),
        backend="wick",
        dynamic=True,
        fullgraph=True,
    )
    for rows in (8, 5, 3):
        x = torch.randn(rows, 6)
        assert_close(function(x.to(place)).cpu(), x.exp().sum(0))
        assert sum(last_costs()[0].counts.values()) > 0


def test_weights_that_were_marked_outside_get_split_gradients_and_optimizer_state():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(8, 8)
    split = copy.deepcopy(model).to(wick.device())
    for weight in split.parameters():
        spmd.mark_sharding(weight, line(), ("x", None)[: weight.dim()])
    optimizer, split_optimizer = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, split))
    forward, step = compiled(split), torch.compile(split_optimizer.step, backend="wick")
    for _ in range(3):
        model(x).square().mean().backward()
        forward(sharded(x, line(), "x", None)).square().mean().backward()
        wick.sync()
        assert "reduce_scatter" in last_costs()[0].counts
        assert_holds(split[0].weight.grad, model[0].weight.grad, (4, 1))
        optimizer.step()
        step()
    assert_holds(split[0].weight, model[0].weight, (4, 1))
    assert spmd.sharding_of(split_optimizer.state[split[0].weight]["momentum_buffer"]).tiles == (4, 1)


def test_a_bad_spec_is_named_while_tracing():
    mesh = line()
    with pytest.raises(RuntimeError, match="no axis 'y'"):
        compiled(lambda x: spmd.mark_sharding(x + 1, mesh, ("y",)))(torch.ones(4))


def test_frozen_values_are_folded_once_for_a_partitioned_program():
    layers = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 8)).eval()
    layers[1].running_var.uniform_(0.5, 2)
    mesh, x = line(), torch.randn(8, 16)

    def forward(x):
        spmd.mark_sharding(x, mesh, ("x", None))
        return layers(x)

    function = torch.compile(forward, backend="wick", fullgraph=True, options={"freeze": True})
    with torch.no_grad():
        for programs in (2, 1):
            wick.metrics.reset()
            assert_close(function(x), layers(x))
            assert wick.metrics.counters()["executions"] == programs
    assert [cost.multiplies for cost in last_costs()] == [2 * (16 * 32 + 32 * 8)] * 4
