"""`torch.compile` on CUDA tensors."""

import copy
import itertools
import warnings

import numpy
import pytest
import torch
from torch.nn import functional

import wick
from cuda.on_gpu import (
    Encoder,
    assert_close,
    check,
    compiled,
    conv_net,
    counter,
    encoder_batches,
    image_batches,
    moved,
    train_both,
)
from wick import _native

HALVES = [torch.float16, torch.bfloat16]


def test_it_is_off_unless_asked_for(monkeypatch):
    monkeypatch.delenv("WICK_CUDA")
    with pytest.warns(UserWarning, match="WICK_CUDA=1"):
        check(lambda x: x.exp() + 1, torch.randn(5))
    assert (wick.metrics.fallbacks(), counter("cuda_launches")) == ({"graph on cuda": 1}, 0)


def test_a_mistyped_setting_is_named(monkeypatch):
    monkeypatch.setenv("WICK_CUDA", "yes")
    with pytest.raises(RuntimeError, match="WICK_CUDA is 'yes'; the values are 0 and 1"):
        check(lambda x: x + 1, torch.randn(5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: functional.gelu(x),
        lambda x, w: x.softmax(-1),
        lambda x, w: x.log_softmax(0),
        lambda x, w: functional.layer_norm(x, [768], w, w),
        lambda x, w: functional.rms_norm(x, [768], w),
    ],
)
def test_one_kernel_does_it(function, dtype):
    check(function, torch.randn(12, 768).to(dtype), torch.randn(768).to(dtype))
    assert (counter("cuda_launches"), wick.metrics.fallbacks()) == (1, {})


def test_a_softmax_loads_vectors_once_and_shuffles(monkeypatch, tmp_path, driver):
    monkeypatch.setenv("MOCK_CUDA_PTX", str(tmp_path))
    check(lambda x: (x * x).floor().softmax(1), torch.randn(40, 128))
    (text,) = (path.read_text() for path in tmp_path.iterdir())
    assert (text.count("ld.global"), text.count("st.global"), text.count("global.v4")) == (1, 1, 2)
    assert "shfl.sync" in text


@pytest.mark.parametrize(
    ("model", "batches", "fallbacks"),
    [
        (Encoder, encoder_batches, set()),
        (
            conv_net,
            image_batches,
            {"aten::max_pool2d_with_indices", "aten::max_pool2d_with_indices_backward"},
        ),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_training(model, batches, fallbacks, dynamic, enable_cudnn):
    enable_cudnn(not dynamic)
    assert_close(*train_both(model(), batches(2), dynamic=dynamic), rtol=1e-4, atol=1e-4)
    assert set(wick.metrics.fallbacks()) == fallbacks
    assert counter("cuda_launches") > 10


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("model", "batches"), [(Encoder, encoder_batches), (conv_net, image_batches)])
@pytest.mark.parametrize("autocasts", [False, True])
def test_gradients_in_16_bits_are_as_good_as_eagers(model, batches, dtype, autocasts):
    def gradients(model, x, wrap=lambda model: model):
        with torch.autocast("cuda", dtype, enabled=autocasts and x.is_cuda):
            wrap(model)(x).softmax(1, dtype=torch.float32)[:, 0].sum().backward()
        return torch.cat([parameter.grad.flatten().cpu().double() for parameter in model.parameters()])

    model, ((x, _),) = model(), batches(1)
    narrow = torch.float32 if autocasts else dtype
    given = x.to("cuda", narrow if x.is_floating_point() else None)
    ours, eagers = (
        gradients(copy.deepcopy(model).to("cuda", narrow), given, wrap) for wrap in (compiled, lambda m: m)
    )
    exact = gradients(model, x)
    assert (ours - exact).norm() < 2 * (eagers - exact).norm() < exact.norm()
    assert not any("norm" in name or "softmax" in name for name in wick.metrics.fallbacks())


@pytest.mark.parametrize("kind", [float, int, numpy.float32, numpy.int64, torch.tensor])
def test_a_new_scalar_compiles_nothing(kind):
    function, x = compiled(lambda x, a: (x * a).sin() + a), torch.randn(100)
    for value in range(2, 7):
        if value == 4:  # Dynamo takes a Python number for a constant until it has changed.
            wick.metrics.reset()
        assert_close(function(x.cuda(), kind(value)), (x * value).sin() + value)
    assert (counter("compiles"), counter("jit_routines"), counter("cuda_launches")) == (0, 0, 3)
    assert wick.metrics.fallbacks() == {}


def test_an_optimizers_step():
    outcomes = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        weights = [torch.randn(shape).to(device).requires_grad_() for shape in ((5, 8), (8,))]
        optimizer = torch.optim.AdamW(weights, 0.1, foreach=True)
        step = torch.compile(optimizer.step, backend="wick") if device == "cuda" else optimizer.step
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(device)
            step()
        outcomes.append(weights)
    assert_close(*outcomes)
    assert counter("cuda_launches") > 0


def test_results_have_eagers_strides():
    def function(x, index):
        return x.index_fill(1, index, 0) > x.logical_not()

    x, index = torch.randn(4, 3, 5, 2).permute(2, 0, 1, 3)[..., 0], torch.tensor([1])
    with_gaps = torch.empty_strided(x.shape, x.stride(), device="cuda").copy_(x)
    assert_close(compiled(function)(with_gaps, index.cuda()), function(x, index))
    assert compiled(function)(with_gaps, index.cuda()).stride() == function(x, index).stride()


def test_inputs_at_any_address():
    function, whole = compiled(lambda x: (x * 2).sum(1), dynamic=False), torch.randn(200)
    for start in (0, 1, 4, 3):
        assert_close(
            function(whole.cuda()[start : start + 160].view(10, 16)),
            2 * whole[start : start + 160].view(10, 16).sum(1),
        )
    assert counter("compiles") == 2


def test_writes_to_inputs_and_empty_tensors():
    def update(cache, position, row, nothing):
        cache.index_copy_(0, position, row.mul_(2))
        return cache.sum(0), nothing.sum(0), nothing + 1

    check(update, torch.randn(6, 8), torch.tensor([4, 1]), torch.randn(2, 8), torch.empty(0, 3))


def test_a_view_from_pytorch_of_a_written_input():
    def shift(x):
        x.copy_(x.as_strided([3000], [1]).flip(0) + 1)

    check(shift, torch.randn(3000))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: functional.embedding(i, x),
        lambda x, i: x.gather(0, i[:, None]),
        lambda x, i: x.index_add_(0, i, x[:2] * 2),
        lambda x, i: x.index_put_((i,), x[:2] + 1),
        lambda x, i: functional.cross_entropy(x[:2], i),
    ],
)
def test_a_bad_index_is_an_error_that_leaves_all_usable(function):
    x, run = torch.randn(5, 4), compiled(function)
    on_gpu = x.cuda()
    with pytest.raises((IndexError, RuntimeError), match="77"):
        run(on_gpu, torch.tensor([1, 77], device="cuda"))
    assert torch.equal(on_gpu.cpu(), x)
    assert_close(run(on_gpu, torch.tensor([1, 3], device="cuda")), function(x, torch.tensor([1, 3])))


def test_only_a_program_with_checks_waits(driver):
    x, index = torch.randn(5, 4).cuda(), torch.tensor([1]).cuda()
    for function, waits in ((lambda: x.roll(1, 0).exp(), 0), (lambda: x[index] + x[index + 1], 1)):
        run = compiled(function)
        run()
        before = driver.counts()
        run()
        assert (driver.counts() - before).synchronizations == waits


def test_work_goes_on_the_current_stream_and_the_tensors_device(driver):
    function = compiled(lambda x: x.softmax(0) * 2)
    for device in ("cuda:0", "cuda:1"):
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            x = torch.ones(4, device=device)
            with torch.cuda.device(0):
                result = function(x)
            assert driver.last_stream() == stream.cuda_stream
            assert (result.device, result.tolist()) == (x.device, [0.5] * 4)


def test_memory_is_pytorchs_and_is_given_back():
    function, x = compiled(lambda x: (x.exp() * x).sum()), torch.randn(1 << 16).cuda()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = function(x)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated() > before
    del result
    assert torch.cuda.memory_allocated() == before


def test_ops_that_wick_lacks_are_counted_and_products_are_not():
    check(lambda x: (x @ x).abs().igamma(x.abs()).sort().values + 1, torch.randn(6, 6), rtol=1e-4, atol=1e-4)
    assert set(wick.metrics.fallbacks()) == {"aten::igamma", "aten::sort"}


def test_a_graph_with_tensors_on_both_sides():
    def function(x, y):
        return (x.sin() + y.cos().to(x.device)).cpu().sum(0), y * 2

    x, y = torch.randn(2, 4, 5)
    assert_close(compiled(function)(x.cuda(), y), function(x, y))


def test_dropout_is_eagers_unless_it_is_fused():
    def function(x):
        return functional.dropout(x * 2, 0.25) + 0

    x, results = torch.ones(4000, device="cuda"), []
    for run in (function, compiled(function)):
        torch.manual_seed(1)
        results.append(run(x))
    assert torch.equal(*results)
    wick.metrics.reset()
    fused = compiled(function, options={"fused_random": True})
    first, second = fused(x), fused(x)
    assert not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 2 / 0.75])
    assert first.mean().item() == pytest.approx(2, abs=0.1)
    assert (wick.metrics.fallbacks(), counter("cuda_launches")) == ({}, 2)


def test_deterministic_algorithms_keep_atomic_sums_away():
    torch.use_deterministic_algorithms(True)
    try:
        check(lambda x, i: x.index_add(0, i, x * 2), torch.randn(4, 3), torch.tensor([1, 1, 0, 1]))
    finally:
        torch.use_deterministic_algorithms(False)
    assert set(wick.metrics.fallbacks()) == {"aten::index_add"}


def test_the_user_may_capture_a_compiled_function():
    function = compiled(lambda x, i: x[i].softmax(1))
    x, index, graph = torch.randn(5, 4).cuda(), torch.tensor([1, 2]).cuda(), torch.cuda.CUDAGraph()
    function(x, index)
    with torch.cuda.graph(graph):
        result = function(x, index)
    index.fill_(4)
    graph.replay()
    assert_close(result, x[index].softmax(1))


def test_any_call_of_the_driver_may_fail(driver):
    x, index = torch.randn(5, 4), torch.tensor([1, 2])
    for nth in itertools.count(1):
        function, given = compiled(lambda x, i: x[i] * 3), moved((x, index))
        with driver.failing_call(nth) as has_failed:
            try:
                function(*given)
            except MemoryError as error:
                assert "CUDA could not" in str(error)
            else:
                if not has_failed():
                    break
        assert_close(function(*given), x[index] * 3)
    assert nth > 5


def test_any_allocation_may_fail():
    function, x = compiled(lambda x: x.erfc().softmax(1), dynamic=True), torch.randn(60, 4)
    function(x.cuda())
    for count in itertools.count():
        given = x[: 3 + count % 50].cuda()
        _native.fail_allocation_after(count)
        with warnings.catch_warnings(), pytest.raises((MemoryError, StopIteration)) as caught:
            function(given)
            raise StopIteration
        is_waiting = _native.fail_allocation_after(-1)
        assert_close(function(given), given.cpu().erfc().softmax(1))
        if is_waiting and caught.type is StopIteration:
            break
    assert count > 0


def test_the_debugging_tools_take_it(monkeypatch):
    x = torch.randn(4, 6)
    assert "sort" in str(wick.explain(compiled(lambda x: x.softmax(1).sort().values), x.cuda()))
    monkeypatch.setenv("WICK_CHECK", "1")
    check(lambda x: (x * 2).softmax(1), x)
