"""`torch.compile(...).aot_compile` saves Wick's functions, and loads them."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick


def ahead(function, *example, **settings):
    return torch.compile(function, backend="wick", fullgraph=True, **settings).aot_compile((example, {}))


def reloaded(compiled, folder):
    compiled.save_compiled_function(str(folder / "saved"))
    with open(folder / "saved", "rb") as file:
        return torch.compiler.load_compiled_function(file, f_globals={"torch": torch})


def views(x):
    return (x.T.sin() + 1)[1:].reshape(-1).softmax(0), x[0], x.shape[0] * 2


def writes(x):
    x[1:].mul_(2)
    return x.sum(0)


def branches(x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))


def counts(x):
    return x[x > 0].exp()


def attends(x):
    return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)


def falls_back(x):
    return torch.linalg.qr(x + 1).R.abs() * 2


@pytest.mark.parametrize("function", [views, writes, branches, counts, attends, falls_back])
def test_a_loaded_function_takes_other_sizes(tmp_path, function):
    compiled = ahead(function, torch.randn(5, 4), dynamic=True)
    for call in (compiled, reloaded(compiled, tmp_path)):
        wick.metrics.reset()
        for x in (torch.rand(7, 3), torch.randn(9, 6) - 1):
            given = x.clone()
            assert_close((call(given), given), (function(x), x))
        assert wick.metrics.counters()["executions"] > 0
        assert bool(wick.metrics.fallbacks()) == (function is falls_back)


def scales(x, factor, slope):
    return nn.functional.leaky_relu(x * factor, slope) if slope < 1 else x


def test_floats_change_or_are_guarded(tmp_path):
    x = torch.randn(4, 3)
    loaded = reloaded(ahead(scales, x, 2.0, 0.5, dynamic=True), tmp_path)
    assert_close(loaded(x, 3.0, 0.25), scales(x, 3.0, 0.25))
    with pytest.raises(RuntimeError, match="Guard"):
        loaded(x, 3.0, 1.5)


def adds(x, y):
    return x.add_(1) + y


@pytest.mark.parametrize("starts", [(1, 4), (4, 1)])
def test_inputs_may_overlap_where_the_examples_did_not(tmp_path, starts):
    loaded = reloaded(ahead(adds, torch.zeros(4), torch.zeros(4)), tmp_path)
    for start in starts:
        given, eager = torch.zeros(8), torch.zeros(8)
        assert_close(loaded(given[:4], given[start:][:4]), adds(eager[:4], eager[start:][:4]))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)

    def forward(self, x):
        return self.norm(self.linear(x).relu()).tanh()


def test_a_loaded_function_trains_the_module_that_it_is_given(tmp_path):
    loaded = reloaded(ahead(Net().forward, torch.randn(4, 64), dynamic=True), tmp_path)
    model, x = Net(), torch.randn(6, 64)
    eager = copy.deepcopy(model)
    with torch.no_grad(), pytest.raises(RuntimeError, match="Guard"):
        loaded(model, x)
    wick.metrics.reset()
    loaded(model, x).square().sum().backward()
    eager(x).square().sum().backward()
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(*([each.grad for each in net.parameters()] for net in (model, eager)), atol=1e-4, rtol=1e-3)
    assert wick.metrics.counters()["executions"] >= 2 and not wick.metrics.fallbacks()


@torch.no_grad()
def test_the_options_are_saved_and_the_weights_are_not(tmp_path):
    model, x = Net().eval(), torch.randn(4, 64)
    compiled = ahead(model.forward, x, options={"weights": "int8"})
    result = reloaded(compiled, tmp_path)(model, x)
    assert torch.equal(result, compiled(model, x)) and 1e-5 < (result - model(x)).abs().max() < 0.05
    assert model.linear.weight.numpy().tobytes() not in (tmp_path / "saved").read_bytes()


def test_a_graph_that_cannot_be_pickled_runs_and_is_refused_when_saved(tmp_path):
    doubled, x = torch.compiler.allow_in_graph(lambda x: x * 2), torch.randn(3)
    compiled = ahead(lambda x: doubled(x) + 1, x)
    assert_close(compiled(x), x * 2 + 1)
    with pytest.raises(RuntimeError, match="cannot pickle this function's graph.*lambda"):
        compiled.save_compiled_function(str(tmp_path / "saved"))


@pytest.mark.slow
def test_a_new_process_loads_it_without_tracing(tmp_path):
    script = """if True:
        import sys, torch
        def loss(x, weight):
            return (x @ weight).tanh().sum() / x.shape[0]
        x, weight = torch.randn(int(sys.argv[1]), 4), torch.randn(4, 3, requires_grad=True)
        if sys.argv[1] == "5":
            compiled = torch.compile(loss, backend="wick", fullgraph=True, dynamic=True)
            compiled.aot_compile(((x, weight), {})).save_compiled_function("saved")
        else:
            loaded = torch.compiler.load_compiled_function(open("saved", "rb"))
            with torch.compiler.set_stance("fail_on_recompile"):
                results = [torch.autograd.grad(each(x, weight), weight) for each in (loaded, loss)]
            torch.testing.assert_close(*results)
            assert sys.modules["wick"].metrics.counters()["executions"] >= 2
    """
    for rows in "58":
        subprocess.run([sys.executable, "-c", script, rows], cwd=tmp_path, check=True)
