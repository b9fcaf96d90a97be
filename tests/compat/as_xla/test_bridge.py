"""`backend="openxla"`, `dynamo_backend2` and `extract_compiled_graph`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import wick
from torch_xla._dynamo.dynamo_backend2 import dynamo_backend
from torch_xla.core.dynamo_bridge import extract_compiled_graph

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
each_backend = pytest.mark.parametrize("backend", ["openxla", dynamo_backend])


def is_pending(*tensors):
    return torch_xla._XLAC._check_tensor_need_materialization(tensors)


def test_importing_sets_dynamos_defaults():
    assert (torch._dynamo.config.automatic_dynamic_shapes, torch._dynamo.config.specialize_float) == (
        False,
        True,
    )


@each_backend
def test_a_later_call_traces_nothing_and_runs_only_what_its_inputs_need(device, samples, backend):
    def function(cache, x):
        with xp.Trace("a scope"):
            cache[1] = x.cos()
        return cache.sum()

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    cache, x = torch.zeros(2, 3).to(device), torch.zeros(3).to(device)
    compiled(cache, x)
    assert met.counter_value("xla::cos") == met.counter_value("DynamoExtractCompiledGraph") == 1
    unrelated, needed = x + 5, x + torch.pi
    met.clear_all()
    result = compiled(cache, needed)
    assert is_pending(unrelated, needed, cache, result) == [True, False, False, False]
    assert (met.counter_value("xla::cos"), met.counter_value("DynamoSyncInputExecuteTime")) == (None, 1)
    assert [samples(name) for name in ("ExecuteTime", "RunCachedGraphInputData")] == [2, 1]
    assert (result.item(), cache.tolist()) == (-3, [[0] * 3, [-1] * 3])


@each_backend
def test_training_has_the_plain_devices_bits(device, backend):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))
    plain, compiled = copy.deepcopy(model).to(device), model.to(device)
    x, label = torch.randn(4, 2, 6, 6, device=device), torch.randint(3, (4,), device=device)
    for function in (plain, torch.compile(compiled, backend=backend)):
        F.cross_entropy(function(x), label).backward()
    gradients = [[parameter.grad.cpu() for parameter in each.parameters()] for each in (plain, compiled)]
    assert_close(*gradients, rtol=0, atol=1e-8)
    assert met.executed_fallback_ops() == []


def test_a_fallback_cuts_the_graph_in_two(device, samples):
    compiled = torch.compile(lambda x: torch._foobar(x * 2) + 1, backend="openxla")
    compiled(torch.zeros(2).to(device))
    met.clear_all()
    assert compiled(torch.ones(2).to(device)).tolist() == [3, 3]
    assert (samples("ExecuteTime"), met.executed_fallback_ops()) == (2, ["aten::_foobar"])


def test_new_sizes_compile_without_a_new_trace(device, samples):
    compiled = torch.compile(lambda x: x.flatten() * x.shape[0], backend="openxla", dynamic=True)
    for rows in (17, 19, 17):
        assert compiled(torch.ones(rows, 2).to(device)).tolist() == [rows] * (2 * rows)
    assert (met.counter_value("DynamoExtractCompiledGraph"), samples("CompileTime")) == (1, 2)


def test_each_call_draws_new_random_numbers(device):
    compiled, x = torch.compile(torch.rand_like, backend="openxla"), torch.ones(9).to(device)
    assert not torch.equal(compiled(x), compiled(x))


def test_a_symbolically_traced_module_keeps_its_parameters_and_writes(device, samples):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model, x = Scaled(3, 2).to(device), torch.ones(3).to(device)
    run = extract_compiled_graph(fx.symbolic_trace(model), (x,))
    assert x.tolist() == [1] * 3
    run(x)
    with torch.no_grad():
        model.weight.fill_(1)
        model.bias.zero_()
    met.clear_counters()
    assert (run(x).tolist(), x.tolist(), met.counter_value("xla::addmm")) == ([12] * 2, [4] * 3, None)


def test_cpu_tensors_are_compiled_where_they_are_with_a_warning_each(device, samples):
    with pytest.warns(UserWarning, match=r"Found tensor with shape torch.Size\(\[2\]\) on cpu") as caught:
        result = torch.compile(lambda x, y: x - y, backend="openxla")(torch.ones(2), torch.zeros(2))
    assert sum("Found tensor" in str(warning.message) for warning in caught) == 2
    assert (result.is_cpu, result.tolist(), samples("ExecuteTime")) == (True, [1, 1], 1)


def test_a_graph_on_another_device_runs_in_pytorch(device):
    with pytest.warns(UserWarning, match="graphs with meta tensors run in PyTorch"):
        result = torch.compile(lambda x: x + 1, backend="openxla")(torch.ones(2, device="meta"))
    assert result.is_meta and wick.metrics.fallbacks() == {"graph on meta": 1}
