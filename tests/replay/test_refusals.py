"""What is never replayed, what `wick.explain` says of it, broken promises, and errors."""

import functools
import itertools
import os
import random
import time

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import wick

COUNTER, LOSSES, GENERATOR = itertools.count(), [], numpy.random.default_rng(0)


def python_random(x):
    return x * (random.random() < 0.999)  # here


def numpy_random(x):
    return x * (numpy.random.rand() < 0.999)  # here


def numpy_generator(x):
    return x * (GENERATOR.random() < 0.999)  # here


def clock(x):
    return x * (time.time() > 0)  # here


def printing(x):
    print(end="")  # here
    return x + 1


def iterator(x):
    return x * (next(COUNTER) // 1000)  # here


def growing_list(x):
    LOSSES.append(x.sum())  # here
    return x + LOSSES[-1]


def checkpointing(x):
    return checkpoint(torch.sin, x, use_reentrant=False)  # here


def hidden_number(x):
    y = x + 1
    return y * float(os.environ["WICK_TEST_CALL"])  # here


def fallback(x):
    y = x + 1
    return torch.linalg.matrix_exp(y.diag())  # here


@functools.cache
def cached_ones():
    return torch.ones(3, device="wick")


def hidden_tensor(x):
    y = x + 1
    return y * cached_ones()  # here


def changing_read(x):
    y = x + 1
    return y * int(1000 * y.sum())  # here


@pytest.mark.parametrize(
    "body",
    [
        *(python_random, numpy_random, numpy_generator, clock, printing, iterator, growing_list),
        *(hidden_number, fallback, hidden_tensor, changing_read, checkpointing),
    ],
)
def test_what_cannot_be_accounted_for_is_never_replayed_and_explain_names_the_line(body, ones, monkeypatch):
    step = wick.replay(body)
    for call in range(8):
        monkeypatch.setenv("WICK_TEST_CALL", str(call))
        step(ones(3) * call)
    explanation = wick.explain(step, ones(3) * 9)
    (event,) = [event for event in explanation.events if event.kind == "unreplayed call"]
    assert event.source.code.endswith("# here") and body.__name__ in event.cause
    assert "1 unreplayed call" in str(explanation)
    assert wick.metrics.counters()["replays"] == 0


def test_explain_has_nothing_to_say_of_a_replayed_call(ones):
    step = wick.replay(lambda x: x + 1)
    kinds = [{event.kind for event in wick.explain(step, ones(2)).events} for _ in range(5)]
    assert "unreplayed call" in kinds[3] and kinds[4] == set()


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * float(os.environ["WICK_TEST_MODE"]),
        lambda x: x.sin() if os.environ["WICK_TEST_MODE"] == "1" else x.cos(),
        lambda x: x + torch.tensor([float(os.environ["WICK_TEST_MODE"])], device=x.device),
        lambda x: (x + 1, os.environ["WICK_TEST_MODE"]),
    ],
)
def test_a_broken_promise_is_raised_and_ends_the_replays(body, ones, monkeypatch):
    step = wick.replay(body)
    monkeypatch.setenv("WICK_TEST_MODE", "1")
    for _ in range(30):
        step(ones(2))
    assert wick.metrics.counters()["replays"] == 25
    monkeypatch.setenv("WICK_TEST_MODE", "2")
    with pytest.raises(RuntimeError, match=r"Wick cannot see.*test_refusals.py:\d+"):
        for _ in range(70):
            step(ones(2))
    wick.metrics.reset()
    for _ in range(8):
        assert str(step(ones(2))) == str(body(ones(2)))
    assert wick.metrics.counters()["replays"] == 0


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_failed_step_never_happened(replays, is_computed):
    def program(decorate):
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout()).to(wick.device())
        optimizer = torch.optim.Adam(model.parameters())

        @decorate
        def step(x, labels):
            optimizer.zero_grad()
            functional.cross_entropy(
                model(x), labels * labels // labels if is_computed else labels
            ).backward()
            optimizer.step()

        for call in range(12):
            try:
                step(torch.randn(2, 2).to("wick"), torch.tensor([1, 5 if call == 8 else 2]).to("wick"))
            except IndexError as error:
                yield str(error)
            yield model.state_dict(), optimizer.state_dict(), [weight.grad for weight in model.parameters()]

    assert replays(program) == 6


def test_recordings_whose_guards_keep_failing_are_not_tried_for_long(ones):
    step = wick.replay(lambda x: x.new_zeros(int(x.sum())))
    for size in (1, 1, *range(1, 5)):
        for _ in range(3):
            step(ones(1) * size)
    for size in range(10, 22):
        x = (ones(1) * size).cpu().to("wick")
        wick.metrics.reset()
        assert len(step(x)) == size
    assert wick.metrics.counters()["executions"] == 1


def test_an_earlier_failure_comes_before_the_replay(ones):
    step, total = wick.replay(lambda total: total.add_(1)), ones(1)
    for _ in range(6):
        step(total)
    _ = ones(2)[(ones(1) * 5).long()]
    with pytest.raises(IndexError):
        step(total)
    assert step(total).item() == 8


def test_a_body_that_raises_leaves_no_stand_ins_behind(ones):
    settings = {"rate": 0.0}

    @wick.replay
    def step(x):
        settings["half"] = [settings["rate"] / 2]
        raise ValueError(x * settings["rate"])

    for call in range(6):
        settings["rate"] = float(call)
        with pytest.raises(ValueError):
            step(ones(1))
        assert [type(settings["rate"]), type(settings["half"][0])] == [float, float]


def test_a_mode_that_watches_ops_sees_them(ones):
    step = wick.replay(lambda x: x @ x)
    for _ in range(6):
        step(ones(2, 2))
    with FlopCounterMode(display=False) as counter:
        for _ in range(6):
            step(ones(2, 2))
    assert counter.get_total_flops() == 6 * 16


def test_cpu_programs_and_compiled_ones_keep_their_results(replays, fresh_dynamo):
    def program(decorate):
        compiled = torch.compile(lambda x: x * 2, backend="wick")
        steps = decorate(lambda x: compiled(x.to("wick")) + 1), decorate(lambda x: x.relu_().sum())
        yield from ([step(torch.randn(3)) for step in steps] for _ in range(7))

    wick.device()
    replays(program)


def test_memory_that_runs_out_at_any_point_changes_nothing_or_all(ones):
    total = ones(2)
    step = wick.replay(lambda x: total.add_(x) * 2)
    for _ in range(5):
        step(ones(2))
    for allowed in range(12):
        x, before = ones(2), total.tolist()
        wick._native.fail_allocation_after(allowed)
        try:
            result = step(x)
        finally:
            wick._native.fail_allocation_after(-1)
        assert result.tolist() == [2 * (each + 1) for each in before]


def test_only_a_function_can_be_replayed():
    with pytest.raises(TypeError, match="takes a function, not a int"):
        wick.replay(3)
