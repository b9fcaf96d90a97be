"""Arguments, results, numbers, random numbers and reads of replayed functions."""

import collections
import dataclasses
import math

import numpy
import pytest
import torch
from torch.nn import functional

import wick

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def randn(*shape):
    return torch.randn(shape).to(wick.device())


def test_a_replayed_call_records_nothing_and_runs_one_program():
    add, x = wick.replay(lambda x, y: x + y), randn(3)
    for _ in range(4):
        add(x, x)
    wick.sync()
    wick.metrics.reset()
    assert torch.equal(add(x, x).cpu(), x.cpu() * 2)
    counters = wick.metrics.counters()
    assert [counters[name] for name in ("replays", "executions", "recorded_ops", "compiles")] == [1, 1, 0, 0]


def test_arguments_and_results_may_be_nested(replays):
    def program(decorate):
        @decorate
        def step(batch, pair, *, extra):
            total = batch.x * batch.scale + pair.first + extra["list"][1]
            return {"pair": Pair(total, [pair.second, None, "text"]), "max": total.max(0)}, Batch(total, 2.0)

        for call in range(12):
            nested, batch = step(Batch(randn(3), call / 4), Pair(randn(3), 7), extra={"list": [0, randn(1)]})
            yield nested, type(nested["pair"]), type(nested["max"]), vars(batch)

    assert replays(program) >= 6


def test_each_shape_dtype_and_layout_has_its_own_recording(replays):
    def program(decorate):
        step = decorate(lambda x: (x * 2).softmax(-1))
        for _ in range(6):
            yield [step(x) for x in (randn(2, 3), randn(3, 2).T, randn(2, 3).double(), randn(4), randn(0, 2))]

    assert replays(program) >= 15


def test_slices_of_one_tensor_may_move(replays):
    def program(decorate):
        @decorate
        def step(source, target):
            target.add_(source.sum(0))

        data, totals = randn(40, 3), randn(20, 3)
        for call in range(14):
            step(data[call : call + 4], totals[call])
            step(data[call : call + 4], data[call + (2 if call > 10 else 20)])
            yield totals, data

    assert replays(program) >= 18


def test_tensors_that_come_to_share_memory_get_another_recording(replays):
    def program(decorate):
        @decorate
        def step(x, y):
            x.add_(1)
            return x * y if x is not y else x - 5

        for call in range(20):
            x, y = randn(3), randn(3)
            yield step(x, y if call < 6 else x if call < 12 else x.view(3) if call < 17 else x.clone()), x

    assert replays(program) >= 10


def test_results_alias_as_the_functions_do(replays):
    def program(decorate):
        @decorate
        def step(x):
            y, old = x * 2, x.clone()
            x.add_(1)
            return x, x[1:], y, y.T[1], old, torch.empty(2, device=x.device).zero_(), y[:0]

        for _ in range(8):
            x = randn(4, 3)[1:]
            results = step(x)
            results[1].mul_(3)
            results[3].zero_()
            yield results, results[0] is x

    assert replays(program) == 4


@pytest.mark.parametrize(
    "body",
    [
        lambda x, t: x * t + (1 - t) ** 2,
        lambda x, t: torch.add(x, x, alpha=t / 3).clamp(max=t),
        lambda x, t: x.lerp(x * x, t / 20),
        lambda x, t: x + torch.full((3,), t, device=x.device) + torch.tensor([t, 1, 2], device=x.device),
        lambda x, t: x * math.exp(-t) + numpy.sqrt(t),
        lambda x, t: (x + t if t > 11 else x - t, t * 2),
    ],
)
@pytest.mark.parametrize("kind", [float, int, numpy.float64])
def test_numbers_are_data(replays, body, kind):
    def program(decorate):
        step = decorate(body)
        yield from (step(randn(3), kind(call + 2)) for call in range(22))

    assert replays(program) >= 9


@pytest.mark.parametrize(
    "body",
    [
        lambda x, n: x[:n].sum() + torch.zeros(n, 2, device=x.device).sum(),
        lambda x, n: x * [1, 1, 1, 1, 1, 1, 1, 1, 9, 1][n],
        lambda x, n: sum(x for _ in range(n // 8 + 1)),
        lambda x, n: functional.dropout(x, n / 10),
        lambda x, n: x * len(f"{n * 1.3:.0f}") * max(int(n / 7.0), 1),
    ],
)
def test_numbers_that_decide_what_runs_are_guards(replays, body):
    def program(decorate):
        step = decorate(body)
        yield from (step(randn(10), n) for n in (*range(1, 10), 3, 3, 3, 3, 8, 8, 8, 8, 3, 8, 9))

    assert replays(program) >= 4


def test_random_ops_draw_the_numbers_of_the_undecorated_function(replays):
    def program(decorate):
        step = decorate(lambda x: functional.dropout(x) + torch.rand_like(x) + torch.randn(5).to(x.device))
        for call in range(24):
            if call == 8:
                torch.manual_seed(5)
            yield step(randn(5)), torch.rand(2, device="wick")

    assert replays(program) >= 18


def test_a_body_that_seeds_the_generator_does_so_at_each_call(replays):
    def program(decorate):
        @decorate
        def step(x):
            torch.manual_seed(1)
            return torch.rand_like(x)

        yield from ((step(randn(3)), torch.rand(2, device="wick")) for _ in range(8))

    assert replays(program) == 0


def test_a_read_is_a_guard_and_a_failed_one_keeps_nothing(replays):
    def program(decorate):
        total = randn(3)

        @decorate
        def step(x):
            total.add_(torch.rand_like(x) + torch.rand(3).to(x.device))
            return total * 2 if x.sum() > 0 else total.neg_() + x.argmax().item()

        for sign in (1, 1, 1, 1, 1, 1, -1, 1, -1, -1, -1, 1, -1):
            yield step(sign * torch.tensor([1.0, 2, 3]).to("wick")), total

    assert replays(program) >= 6


def test_a_value_that_is_read_only_to_be_passed_on_may_change(replays):
    def program(decorate):
        totals = {"loss": 0.0}

        @decorate
        def step(x):
            totals["loss"] += x.sum().item() * len(x)
            return x.mean().item(), (x * 2).cpu()

        yield from ((step(randn(3)), totals) for _ in range(12))

    assert replays(program) >= 6


@pytest.mark.parametrize(
    "use", [lambda x: x * x.max().item(), lambda x: x * (x.cpu() * 2).sum(), lambda x: x * x.tolist()[0]]
)
def test_a_value_that_is_read_and_used_is_a_guard(replays, use):
    def program(decorate):
        step, same = decorate(use), randn(3)
        yield from (step(same if call % 7 < 6 else randn(3)) for call in range(14))

    assert replays(program) >= 6


def test_cpu_tensors_are_followed_to_the_device(replays):
    def program(decorate):
        table, buffer, scale, seen = randn(9, 3), randn(2, 3), torch.tensor(1.0), torch.zeros(2)

        @decorate
        def step(x, rows):
            buffer.copy_(x / 255)
            seen.add_(rows)
            return buffer * scale + x.to("wick") + table[rows] + torch.tensor([1, 2, 3], device="wick")

        for _ in range(24):
            scale.mul_(1.5)
            yield step(torch.randn(2, 3), torch.randint(9, (2,))), seen

    assert replays(program) >= 18


def test_a_numpy_array_is_compared(replays):
    def program(decorate):
        weights = numpy.ones(3, numpy.float32)
        step = decorate(lambda x: x * torch.from_numpy(weights * 2).to(x.device))
        for call in range(14):
            weights[0] = call > 6
            yield step(randn(3))

    assert replays(program) >= 6


def test_a_result_that_backward_could_go_through_is_never_replayed(replays):
    def program(decorate):
        weight = randn(3).requires_grad_()
        step = decorate(lambda x: (x * weight).sum())
        for _ in range(8):
            step(randn(3)).backward()
            yield weight.grad

    assert replays(program) == 0


def test_backward_into_ops_from_before_the_call_is_never_replayed(replays):
    def program(decorate):
        weight = randn(3).requires_grad_()
        step = decorate(lambda hidden: hidden.sum().backward())
        yield from ((step(weight * randn(3)), weight.grad) for _ in range(8))

    assert replays(program) == 0


def test_a_write_is_noticed_by_a_graph_that_saved_the_tensor():
    step, x, weight = wick.replay(lambda x: x.add_(1)), randn(3), randn(3).requires_grad_()
    for _ in range(5):
        step(x)
    loss = (x * weight).sum()
    step(x)
    assert wick.metrics.counters()["replays"] == 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
