"""The kinds of graph that Dynamo may hand over."""

import threading
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import wick
from compile_checks import check, compiled, counter
from wick._compile import backend


def test_a_function_is_one_program_compiled_once():
    function = compiled(lambda x, y: (x @ y).relu().sum(0))
    wick._native.clear_program_cache()
    for _ in range(3):
        x, y = torch.randn(5, 7), torch.randn(7, 3)
        assert_close(function(x, y), (x @ y).relu().sum(0))
    assert (counter("compiles"), counter("executions")) == (1, 3)
    assert wick.metrics.timers()["compile"] > 0


def test_a_graph_without_inputs():
    check(lambda: torch.arange(6).reshape(2, 3) + torch.ones(3))


def test_constants_stay_unchanged_when_the_caller_writes_to_a_result():
    function = compiled(lambda x: (torch.tensor([1.0, 2.0, 3.0]), x + torch.tensor([4.0, 5.0, 6.0])))
    function(torch.zeros(3))[0].zero_()
    assert [result.tolist() for result in function(torch.zeros(3))] == [[1, 2, 3], [4, 5, 6]]


def test_empty_and_dimensionless_tensors():
    check(lambda x, y: (x + y, x.sum(0), y.exp()), torch.randn(0, 3), torch.tensor(2.0))


def test_outputs_have_eagers_strides_and_can_be_resized():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    first, *_ = check(lambda x: (x + 1, x.transpose(0, 2) * 2, (x * 3)[:, 1:], x.contiguous()), x)
    assert first.resize_(1000).numel() == 1000


def test_equal_outputs_do_not_share_memory():
    x = torch.randn(4)
    results = check(lambda x: (x + 1, x + 1, x.clone()), x)
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 4


def test_outputs_alias_inputs_and_each_other_as_in_eager():
    def function(x):
        y = x.exp()
        return x[1], x.t(), y, y[:, 1], y.view(-1)

    x = torch.randn(3, 4)
    row, transposed, y, column, flat = check(function, x)
    row.fill_(7)
    y.fill_(8)
    assert x[1].tolist() == transposed[:, 1].tolist() == [7] * 4
    assert set(column.tolist()) == set(flat.tolist()) == {8}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_as_strided_sees_eagers_memory(memory_format):
    def function(x):
        y = x * 2
        y.as_strided((3, 2), (7, 2), 5).add_(1)
        return y[1].as_strided((4, 4), (3, 1)) + 1, y + 0, x.as_strided((5,), (3,), 2) * 3

    check(function, torch.randn(2, 3, 4, 5).contiguous(memory_format=memory_format))
    assert counter("executions") == 1


def test_as_strided_reaches_beyond_an_input_that_is_a_view():
    whole = torch.arange(20.0)
    assert compiled(lambda x: x.as_strided((4,), (5,), 1) + 1)(whole[8:10]).tolist() == [2, 7, 12, 17]


def test_as_strided_reaches_beyond_a_scatter_into_a_view():
    def function(x):
        once = torch.slice_scatter((x * 2)[4:12], x[:2], 0, 1, 3)
        return torch.slice_scatter(once, x[5:6], 0, 6, 7)[2:].as_strided((6,), (3,), 1) + 1

    check(function, torch.arange(20.0), fallbacks={"aten::slice_scatter": 2})


SCATTERS = {
    "slice_scatter": lambda x: torch.slice_scatter(x, x[:1] + 100, 0, 1, 2),
    "select_scatter": lambda x: torch.select_scatter(x, x[0] + 100, 0, 1),
    "diagonal_scatter": lambda x: torch.diagonal_scatter(x, x[0] + 100),
    "copy": lambda x: torch.ops.aten.copy(x, x + 100),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_as_strided_counts_from_the_storage_that_a_scatter_keeps(name):
    def window(x):
        return SCATTERS[name](x).as_strided((3,), (3,), 1) + 1

    whole = torch.arange(24.0).view(8, 3)
    assert compiled(window)(whole[2:5]).tolist() == window(whole[2:5]).tolist()
    assert compiled(lambda x: window((x * 2)[2:5]))(whole).tolist() == window((whole * 2)[2:5]).tolist()


def test_as_strided_leaves_writes_to_other_tensors_compiled():
    def function(x, y):
        x = x.clone()
        x[2:4].zero_()
        return x + 1, (y * 2).as_strided((2, 2), (3, 1)) + 1

    check(function, torch.randn(6), torch.randn(6))
    assert counter("executions") == 1


def test_a_view_that_changes_the_dtype():
    check(lambda x: (x + 1).view(torch.int32) >> 23, torch.randn(6))


def test_an_input_with_the_negative_bit():
    x = torch.randn(4, dtype=torch.complex64).conj().imag
    assert_close(compiled(lambda x: x * 2 + 1)(x), x * 2 + 1)


def test_inference_mode():
    with torch.inference_mode():
        check(lambda x: x.mul_(2).t().reshape(-1).softmax(0), torch.randn(3, 4))


def test_a_default_device_does_not_move_the_outputs():
    x = torch.randn(3)
    with torch.device("meta"):
        result = compiled(lambda x: x + 1)(x)
    assert_close(result, x + 1)


def test_graphs_on_other_devices_run_in_pytorch_with_one_warning():
    x = torch.empty(3, device="meta")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [compiled(function)(x) for function in (lambda x: x + 1, lambda x: x.outer(x))]
    assert [(result.device.type, result.shape) for result in results] == [("meta", (3,)), ("meta", (3, 3))]
    assert sum("wick" in str(warning.message) for warning in caught) == 1
    assert wick.metrics.fallbacks() == {"graph on meta": 2}


def test_a_graph_on_cuda_tensors_stays_on_their_device():
    """With fake tensors, which need no GPU."""
    module = torch.fx.symbolic_trace(lambda x, scale: (x.relu() * scale).sum(0))
    with FakeTensorMode(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        examples = torch.empty(2, 3, device="cuda:0"), torch.empty(())
        for node, example in zip(module.graph.nodes, examples, strict=False):
            node.meta["example_value"] = example
        results = [backend(module, examples)(*examples) for _ in range(2)]
    assert [(result.device, result.shape) for result in results] == [(examples[0].device, (3,))] * 2
    assert sum("graphs with cuda tensors run in PyTorch" in str(warning.message) for warning in caught) == 1
    assert wick.metrics.fallbacks() == {"graph on cuda": 2}


def test_threads_share_a_compiled_function():
    function = compiled(lambda x: (x @ x).tanh())
    inputs = [torch.randn(40, 40) for _ in range(4)]
    expected = [function(x) for x in inputs]
    agreed = []

    def work(x, wanted):
        agreed.append(all(torch.equal(function(x), wanted) for _ in range(50)))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 4


def test_programs_follow_the_number_of_threads():
    function, x, threads = compiled(lambda x: x @ x), torch.randn(64, 64), torch.get_num_threads()
    wick._native.clear_program_cache()
    function(x)
    torch.set_num_threads(threads + 1)
    try:
        assert_close(function(x), x @ x)
    finally:
        torch.set_num_threads(threads)
    assert counter("compiles") == 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_inductors_modes_are_accepted(mode):
    assert compiled(lambda x: x + 1, mode=mode)(torch.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"frieze": True}}, "unknown option 'frieze'; the options are freeze"),
        ({"options": {"freeze": "no"}}, "'freeze' must be True or False"),
        ({"mode": "fastest"}, "unknown mode 'fastest'"),
    ],
)
def test_a_bad_option_is_named(keywords, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x + 1, **keywords)(torch.zeros(2))


def test_a_tensor_subclass():
    two_tensor = pytest.importorskip("torch.testing._internal.two_tensor")
    pair = two_tensor.TwoTensor(torch.zeros(2), torch.ones(2))
    result = compiled(lambda x: x * 2 + 1)(pair)
    assert (result.a.tolist(), result.b.tolist()) == ([1, 1], [3, 3])


def test_a_function_that_leaves_grad_mode_switched_off():
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compiled(function)(torch.ones(2))
        assert not torch.is_grad_enabled()
