"""Steady calls as CUDA graphs, and the calls for which that would be wrong."""

import gc

import pytest
import torch
from torch.nn import functional

import wick
from cuda.on_gpu import (
    Encoder,
    assert_close,
    compiled,
    conv_net,
    counter,
    encoder_batches,
    image_batches,
    moved,
    train_both,
)
from wick._compile.cuda import replay

CALLS = 8
# AOTAutograd watches a graph's first call, which so does not count.
REPLAYS = CALLS - 1 - replay.STEADY_CALLS


def layers(x, w):
    return ((x @ w).relu() @ w).softmax(1)


def replays():
    return counter("cuda_graph_replays")


def test_results_stay_valid_and_follow_inputs_and_weights():
    function, w = compiled(layers), torch.randn(8, 8).cuda()
    inputs, results, expected = [torch.randn(4, 8).cuda() for _ in range(CALLS)], [], []
    for x in inputs:
        w.mul_(-0.9)
        launches = counter("cuda_launches")
        results.append(function(x, w))
        expected.append(layers(x.cpu(), w.cpu()))
    assert_close(results, expected)
    assert (replays(), counter("cuda_launches")) == (REPLAYS, launches)
    assert results[-1].resize_(100).numel() == 100


def test_other_weights_shapes_and_scalars_are_not_replayed():
    def scaled(x, w, a, b):
        return layers(x * a + b, w)

    function, x, w = compiled(scaled, dynamic=True), torch.randn(4, 8), torch.randn(8, 8)
    steady = [x.cuda(), w.cuda(), 2.0, torch.tensor(1.0)]
    for _ in range(CALLS):
        function(*steady)
    assert (before := replays()) > 0
    for index, other in enumerate([x[:3].cuda(), -steady[1], 3.0, torch.tensor(5.0)]):
        arguments = [*steady[:index], other, *steady[index + 1 :]]
        assert_close(function(*arguments), scaled(*moved(arguments, "cpu")))
    assert replays() == before
    assert_close(function(*steady), scaled(x, w, 2, 1))
    assert replays() == before + 1


@pytest.mark.parametrize(("model", "batches"), [(Encoder, encoder_batches), (conv_net, image_batches)])
def test_training_replays_both_passes(model, batches):
    assert_close(*train_both(model(), batches(CALLS)), rtol=1e-3, atol=1e-3)
    assert replays() == REPLAYS + CALLS - 2 * replay.STEADY_CALLS
    assert set(wick.metrics.fallbacks().values()) <= {CALLS}


def test_saved_tensors_outlive_later_calls():
    function, w = compiled(layers), torch.randn(8, 8)
    inputs, gradients = [torch.randn(4, 8) for _ in range(CALLS)], []
    for run, own, given in ((function, w.cuda(), moved(inputs)), (layers, w, inputs)):
        own.requires_grad_()
        results = [run(x, own)[:, 0].sum() for x in given]
        gradients.append([torch.autograd.grad(result, own) for result in results])
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert replays() > 0


def test_results_alias_as_eagers_do():
    def aliasing(x, w):
        y = layers(x, w)
        return y, y[1:].T, x[1], (y * 2)[0], 7

    function, w = compiled(aliasing), torch.randn(8, 8).cuda()
    inputs = [torch.randn(4, 8).cuda() for _ in range(CALLS)]
    for x, (y, view, row, *rest) in zip(inputs, [function(x, w) for x in inputs], strict=True):
        assert_close((y, view, row, *rest), aliasing(x.cpu(), w.cpu()))
        assert (view.data_ptr(), row.data_ptr()) == (y[1].data_ptr(), x[1].data_ptr())
    assert replays() > 0


def test_a_bad_index_in_a_replay_is_named():
    function = compiled(lambda i, w: layers(functional.embedding(i, w), w))
    w, index = torch.randn(8, 8).cuda(), torch.tensor([1, 2]).cuda()
    for _ in range(CALLS):
        expected = function(index, w)
    index[1] = 99
    with pytest.raises(IndexError, match="99"):
        function(index, w)
    index[1], before = 2, replays()
    assert torch.equal(function(index, w), expected)
    assert replays() == before + 1


def test_each_replay_writes_its_inputs_and_draws_anew():
    def step(x, w, total):
        total += 1
        return functional.dropout(layers(x, w), 0.5)

    for options in ({}, {"fused_random": True}):
        wick.metrics.reset()
        function, arguments = (
            compiled(step, options=options),
            moved((torch.randn(8, 8), torch.zeros(8, 8), torch.zeros(()))),
        )
        masks = {tuple(function(*arguments).flatten().tolist()) for _ in range(CALLS)}
        assert (len(masks), arguments[2].item(), replays()) == (CALLS, CALLS, REPLAYS)


@torch.library.custom_op("wick_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


counted.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w, i: counted(layers(x, w)), id="a custom op"),
        pytest.param(lambda x, w, i: layers(x, w).cpu(), id="a transfer"),
        pytest.param(lambda x, w, i: layers(x, w) * x.sum().item(), id="a value on the host"),
        pytest.param(lambda x, w, i: layers(x, w) * (torch.rand(()) < 2), id="a draw on the CPU"),
        pytest.param(lambda x, w, i: x.index_copy_(0, i, layers(x, w)[:1]), id="a check and a write"),
        pytest.param(lambda x, w, i: torch.cond(i.sum() > 0, layers, torch.mm, (x, w)), id="a branch"),
        pytest.param(lambda x, w, i: x + 1, id="too little work"),
    ],
)
def test_what_is_never_replayed(function):
    arguments = torch.randn(4, 8), torch.randn(8, 8), torch.tensor([1])
    run, on_gpu = compiled(function), moved(arguments)
    for _ in range(CALLS):
        assert_close(run(*on_gpu), function(*arguments), rtol=1e-3, atol=1e-3)
    assert replays() == 0


@pytest.mark.parametrize(
    "keywords", [{"mode": "max-autotune-no-cudagraphs"}, {"options": {"cuda_graphs": False}}]
)
def test_it_can_be_switched_off(keywords):
    function, x = compiled(layers, **keywords), torch.randn(8, 8).cuda()
    for _ in range(CALLS):
        function(x, x)
    assert (replays(), counter("executions")) == (0, 2 * CALLS)


def test_no_recording_takes_memory_that_is_short(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RESERVED_SHARE", 0)
    function, x = compiled(layers), torch.randn(8, 8).cuda()
    for _ in range(CALLS):
        function(x, x)
    assert replays() == 0


def test_a_recording_gives_its_memory_and_its_stream_back():
    def record():
        function = compiled(layers)
        for _ in range(CALLS):
            function(x, x)
        torch.compiler.reset()
        del function
        gc.collect()
        return torch.cuda.memory_allocated(), len(replay._spare_streams[x.device])

    x = torch.randn(8, 8).cuda()
    assert record() == record()
    assert replays() == 2 * REPLAYS
