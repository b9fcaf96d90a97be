"""`torch._lazy` under `python -m wick.lazy`."""

import copy

import pytest
import torch
import torch._lazy
from torch import fx, nn
from torch._lazy import computation, config, debug, ir_cache, metrics, ts_backend
from torch._lazy.extract_compiled_graph import extract_compiled_graph
from torch.testing import assert_close

import wick
import wick.lazy

ts_backend.init()


@pytest.fixture(autouse=True)
def nothing_pending():
    torch._lazy.mark_step()
    metrics.reset()
    wick.metrics.reset()


def executions():
    return wick.metrics.counters()["executions"]


def test_ops_wait_for_a_step_and_are_counted_by_name():
    x = torch.randn(3, 4)
    y = x.to("lazy").tanh()
    y += y.mean()
    torch._lazy.wait_device_ops()
    assert executions() == 0
    torch._lazy.mark_step()
    assert_close(y.cpu(), x.tanh() + x.tanh().mean())
    assert executions() == 1
    assert {"lazy::tanh", "lazy::mean", "lazy::add", "MarkStep"} <= set(metrics.counter_names())
    assert (metrics.counter_value("lazy::add"), metrics.counter_value("lazy::mm")) == (1, None)
    assert "Metric: ExecuteTime\n  TotalSamples: 1\n" in metrics.metrics_report()


def test_a_second_install_changes_nothing_and_another_name_is_refused():
    config.set_force_fallback("aten::cos")
    wick.lazy.install()
    assert config.get_force_fallback() == "aten::cos"
    config.set_force_fallback("")
    with pytest.raises(RuntimeError, match="already registered as 'lazy', so it cannot be 'wick'"):
        wick.device()


def test_training_follows_eager():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    models, x = (model, copy.deepcopy(model).to("lazy")), torch.randn(5, 4)
    for trained in models:
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            trained(x.to(trained[0].weight.device)).square().mean().backward()
            optimizer.step()
            torch._lazy.mark_step()
    assert_close(torch._lazy.to_cpu(list(models[1].parameters())), list(model.parameters()))
    assert wick.metrics.fallbacks() == {}
    assert metrics.counter_value("CachedCompile") >= 1


def test_sync_multi_runs_only_those_tensors():
    x = torch.ones(3).to("lazy")
    wanted, other = x * 2, x * 3
    torch._lazy.sync_multi([wanted], [])
    assert (wanted.tolist(), executions()) == ([2] * 3, 1)
    assert (other.tolist(), executions()) == ([3] * 3, 2)


def test_step_closures_run_after_the_barrier():
    seen = []
    x = torch.ones(2).to("lazy") + 1
    torch._lazy.add_step_closure(lambda tensor: seen.append((executions(), tensor.tolist())), (x,))
    assert seen == []
    torch._lazy.mark_step()
    assert seen == [(1, [2, 2])]


def test_a_forced_fallback_runs_in_pytorch_until_it_is_lifted():
    x = torch.arange(3.0).to("lazy")
    config.set_force_fallback("aten::sub")
    try:
        assert (x - 1).sub_(x).tolist() == [-1] * 3
    finally:
        config.set_force_fallback("")
    assert (metrics.counter_value("aten::sub"), metrics.counter_value("lazy::sub")) == (2, None)
    assert (x - 1).tolist() == [-1, 0, 1]
    assert (metrics.counter_value("aten::sub"), metrics.counter_value("lazy::sub")) == (2, 1)


def test_reuse_is_counted_while_it_is_on_and_ends_with_the_cache(tmp_path):
    x, name = torch.ones(7).to("lazy"), "IrNodeReused_torch::lazy::MulTensor"
    ir_cache.reset()
    config.set_reuse_ir(True)
    try:
        results = [x * x for _ in range(4)]
        assert metrics.counter_value(name) == 3
        ir_cache.dump(str(tmp_path / "cache.dot"))
        ir_cache.reset()
        results.append(x * x)
    finally:
        config.set_reuse_ir(False)
    results.append(x * x)
    assert metrics.counter_value(name) == 3
    assert '"aten::mul.Tensor x1"' in (tmp_path / "cache.dot").read_text()


def test_pending_work_is_shown_without_running(tmp_path, monkeypatch):
    y = torch.ones(2, 3).to("lazy").exp().sum(0)
    lines = debug.dump_ir([y], "text").splitlines()
    assert [line.split(" = ")[1].split("(")[0] for line in lines[1:-1]] == [
        "f32[2,3] wick::device_data",
        "f32[2,3] aten::exp",
        "f32[3] aten::sum",
    ]
    assert "node1 -> node2" in debug.render_ir_graph([y])
    assert "exp" in debug.dump_ir([y], "backend")
    assert executions() == 0
    monkeypatch.setenv("LTC_SAVE_TENSORS_FILE", str(tmp_path / "graphs"))
    torch._lazy.mark_step()
    saved = (tmp_path / "graphs").read_text()
    assert "test_pending_work_is_shown_without_running (" in saved and "aten::exp" in saved


def test_a_graph_is_found_by_its_hash_and_run_on_other_inputs():
    x, y = torch.ones(3).to("lazy"), torch.zeros(3).to("lazy")
    result = (x - y).flip(0)
    key = computation.get_graph_hash([result])
    ids, values = computation.get_tensors_ts_device_data_node([result])
    assert key == computation.get_graph_hash([(y - x).flip(0)]) != computation.get_graph_hash([x - y])
    given = {torch._lazy.get_tensor_id(x): torch.arange(3.0), torch._lazy.get_tensor_id(y): torch.ones(3)}
    inputs = [given.get(number, value) for number, value in zip(ids, values, strict=True)]
    assert computation.run_cached_graph(key, inputs)[0].tolist() == [1, 0, -1]
    with pytest.raises(RuntimeError, match="takes .* inputs, but got 0"):
        computation.run_cached_graph(key, [])
    with pytest.raises(ValueError, match=r"got f32\[4\] for f32\[3\]"):
        computation.run_cached_graph(key, [torch.ones(4) for _ in inputs])
    with pytest.raises(RuntimeError, match="no graph with the hash"):
        computation.run_cached_graph("other", inputs)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, a, b):
        a[0].mul_(b[1])
        shared = self.linear(a) * 2
        return shared, b, a.t() + 1, shared


@pytest.mark.parametrize("examples", ["eager", "lazy and alike"])
def test_an_extracted_graph_serves_new_inputs_without_tracing(examples):
    model, example = Mixed(), torch.randn(2, 3)
    pending = example.to("lazy") * 2
    inputs = (example, example + 1) if examples == "eager" else (pending, pending.clone())
    run = extract_compiled_graph(fx.symbolic_trace(model), inputs)
    for _ in range(2):
        ours = torch.randn(2, 3), torch.randn(2, 3)
        theirs = copy.deepcopy(ours)
        assert_close(run(*ours), model(*theirs))
        assert_close(ours, theirs)
    assert metrics.counter_value("lazy::addmm") is None


def test_an_extracted_graph_draws_new_random_numbers():
    run = extract_compiled_graph(fx.symbolic_trace(nn.Dropout()), [torch.ones(100)])
    torch.manual_seed(3)
    first, second = run(torch.ones(100)), run(torch.ones(100))
    torch.manual_seed(3)
    assert torch.equal(run(torch.ones(100))[0], first[0]) and not torch.equal(first[0], second[0])


def test_a_graph_with_a_fallback_is_not_extracted():
    with pytest.raises(RuntimeError, match="fallback: aten::_foobar=1"):
        extract_compiled_graph(fx.symbolic_trace(lambda x: torch._foobar(x)), [torch.ones(2)])


@pytest.fixture
def symbolic_shapes():
    torch._C._lazy._set_symbolic_shape_mode(True)
    yield
    torch._C._lazy._set_symbolic_shape_mode(False)


@pytest.mark.parametrize(
    "read",
    [
        lambda found: found.cpu(),
        lambda found: found.sum(0),
        lambda found: torch.cat([found, found]),
        lambda found: torch.arange(9, device=found.device)[found],
        lambda found: torch.tensor(len(found)),
    ],
)
def test_nonzero_has_its_bound_until_it_is_used(symbolic_shapes, read):
    x = torch.tensor([[0, 4, 0], [5, 0, 6]])
    on_device = x.to("lazy") * 1
    found = on_device.nonzero()
    on_device.zero_()
    assert (found.shape, found.size(0), found.dtype, executions()) == ((6, 2), 6, torch.int64, 0)
    assert_close(read(found).cpu(), read(x.nonzero()))
    assert (found.shape, type(found)) == ((3, 2), torch.Tensor)


def test_masks_and_tuples_have_true_sizes_in_symbolic_mode(symbolic_shapes):
    x = torch.tensor([0, 4, 0, 5]).to("lazy")
    assert (x[x > 0].shape, torch.nonzero(x, as_tuple=True)[0].shape) == ((2,), (2,))
    assert torch.nonzero(x.cpu()).shape == (2, 1)


def test_nonzero_has_its_true_size_outside_symbolic_mode():
    assert not torch._C._lazy._get_symbolic_shape_mode()
    assert torch.tensor([0, 1]).to("lazy").nonzero().shape == (1, 1)
