"""A failed step is undone. tests/fuzz/training.py tries the same on random loops."""

import contextlib
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim, save
from torch.nn import functional

import wick
from device_helpers import assert_equal, assert_same, computed, count, pending
from fuzz.training import oversized, scarce_memory
from wick._device.capture import is_pending

TABLE = torch.arange(12.0).view(4, 3)

BAD_CALLS = {
    "embedding": (lambda x, i: functional.embedding(i, x), [[0, 3], [4, 7]], "4"),
    "32 bits": (lambda x, i: functional.embedding(i, x), torch.tensor([1, -1], dtype=torch.int32), "-1"),
    "wrapping": (lambda x, i: x[i], [-4, 3, -5], "-5"),
    "second index": (lambda x, i: x[i[0], i[1]], [[3, 3], [2, 3]], "3 is out of bounds for dimension 1"),
    "expanded": (lambda x, i: x.gather(0, i[:, None].expand(2, 3)), [1, 4], "4"),
    "write": (lambda x, i: x.index_add_(0, i, x[:2].clone()), [1, 4], "4"),
    "label": (lambda x, i: functional.cross_entropy(x, i), [0, -100, -1, 3], "Target -1"),
    "own ignored": (lambda x, i: functional.nll_loss(x, i, ignore_index=255), [255, 0, 254, 1], "254"),
    "bytes": (lambda x, i: functional.nll_loss(x, i), torch.tensor([0, 1, 200, 1], dtype=torch.uint8), "200"),
    "margin": (functional.multi_margin_loss, [0, 1, 2, 3], "3"),
    "probability": (lambda x, i: functional.binary_cross_entropy(x[0] / 4, i), [-0.0, 1.0, 1.5], "1.5"),
    "NaN": (lambda x, i: functional.binary_cross_entropy(x[0] / 4, i), [0.0, torch.nan, 1.0], "nan"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_values_at_hand_are_checked_by_the_call(device, name):
    call, numbers, message = BAD_CALLS[name]
    numbers, x = torch.as_tensor(numbers), TABLE.to(device)
    with pytest.raises((IndexError, RuntimeError)) as expected:
        call(TABLE.clone(), numbers)
    with pytest.raises(expected.type, match=message):
        call(x, numbers.to(device))
    assert_equal(x, TABLE)
    assert (count("compiles"), count("executions")) == (0, 0)


def test_a_call_checks_only_its_part_of_a_storage_and_sees_later_writes(device):
    x, indices = TABLE.to(device), torch.tensor([[0, 9], [3, -9]]).to(device)
    assert_equal(x[indices[:, 0]], TABLE[[0, 3]])
    fine = torch.tensor([0, 1]).to(device)
    x[fine].cpu()
    fine.view(torch.uint8)[8:9].copy_(torch.tensor([7], dtype=torch.uint8)).cpu()
    with pytest.raises(IndexError, match="7"):
        x[fine]


PROVEN = {
    "shifted": lambda y, x: functional.pad(y, (0, 1), value=-100)[1:].contiguous(),
    "masked": lambda y, x: y.masked_fill(x[:, 0] > 1, -100),
    "picked": lambda y, x: y[torch.arange(4, device=y.device).flip(0)],
    "from one": lambda y, x: (y.int() + 1).long() - 1,
    "clamped": lambda y, x: x.sum(1).long().clamp(0, 2),
    "compared": lambda y, x: (x[:, 0] > 1).long(),
    "argmax": lambda y, x: x.argmax(1),
    "topk": lambda y, x: x.topk(2).indices[:, 1],
}


@pytest.mark.parametrize("name", PROVEN)
def test_labels_that_cannot_be_bad_leave_a_step_whole(device, name):
    gradients = []
    for place in ("cpu", device):
        x, y = TABLE.to(place, copy=True).requires_grad_(), torch.tensor([0, 2, 1, 2]).to(place)
        functional.cross_entropy(x, PROVEN[name](y, x.detach())).backward()
        gradients.append(x.grad)
    assert count("executions") == 0
    assert_same(gradients[1], gradients[0])


def test_computed_indices_get_eagers_verdict_from_backward(device):
    """Random arithmetic, so that a range which is too narrow would let a bad index through."""
    steps = [
        lambda i: i + 1,
        lambda i: 2 - i,
        lambda i: i * 2,
        lambda i: i * i,
        lambda i: i.cumsum(0),
        lambda i: i.clamp(min=0),
        lambda i: i.clamp(3, 1),
        lambda i: i.minimum(i.flip(0)),
        lambda i: i.where(i < 3, 0),
        lambda i: i.where(i > 0, -100),
        lambda i: i.to(torch.uint8).long(),
        lambda i: (i.int() * 2**30).long(),
        lambda i: torch.cat([i[2:], i[:2] - 1]),
        lambda i: i.amax().expand(4),
    ]
    generator, refusals = torch.Generator().manual_seed(0), 0
    for _ in range(150):
        labels, outcomes = torch.randint(3, (4,), generator=generator), []
        chosen = torch.randint(len(steps), (2,), generator=generator).tolist()
        for place in ("cpu", device):
            x = TABLE.to(place, copy=True).requires_grad_()
            try:
                functional.cross_entropy(x, steps[chosen[1]](steps[chosen[0]](labels.to(place)))).backward()
            except IndexError:
                outcomes.append(place)
        assert len(outcomes) != 1, (labels, chosen)
        refusals += bool(outcomes)
    assert 30 < refusals < 120


def test_later_writes_are_undone_and_earlier_ones_stay(device):
    x, earlier, added, copied, shared = (torch.zeros(3).to(device) for _ in range(5))
    earlier += 1
    bad = x[computed([0, 1, 5], device)]
    earlier += 1
    added[1:] += 1
    copied.copy_(bad * 2)
    shared.copy_(bad).mul_(2)
    made_since = torch.ones(3).to(device).mul_(2)
    with pytest.raises(IndexError, match="5"):
        wick.sync()
    assert pending() == 0
    assert [each.tolist() for each in (earlier, added, copied, shared)] == [[1] * 3, *[[0] * 3] * 3]
    assert made_since.tolist() == [2] * 3


def test_a_probability_that_the_model_computes_fails_the_step(device):
    model = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()).to(device)
    optimizer, before = optim.Adam(model.parameters()), model[0].weight.tolist()
    functional.binary_cross_entropy(
        model(TABLE.to(device) * torch.nan), torch.ones(4, 1).to(device)
    ).backward()
    with pytest.raises(RuntimeError, match="nan"):
        optimizer.step()
    assert (model[0].weight.tolist(), model[0].weight.grad, optimizer.state) == (before, None, {})


def test_a_loop_that_updates_by_hand_survives_an_oversized_batch(device):
    weights = []
    for place in ("cpu", device):
        weight, failures = torch.ones(3).to(place).requires_grad_(), 0
        for prepare in (torch.clone, oversized, torch.clone):
            try:
                with scarce_memory():
                    (prepare(TABLE.to(place)) * weight).square().mean().backward()
                    with torch.no_grad():
                        weight -= 0.01 * weight.grad
                    wick.sync()
                    weight.grad = None
            except (MemoryError, RuntimeError):
                failures += 1
        assert failures == 1
        weights.append(weight)
    assert_same(weights[1], weights[0])


def test_a_result_that_did_not_fit_can_be_read_later_and_stalls_nothing(device):
    def large():
        return torch.ones(1).to(device).expand(1 << 20).cumsum(0)[:2].sum().mul_(2)

    large().item()
    drops = 0
    for allowed in itertools.count():
        result, failures = large(), 0
        for _ in range(2):
            wick._native.fail_allocation_after(allowed)
            with contextlib.suppress(MemoryError):
                result.item()
            failures += not wick._native.fail_allocation_after(-1)
        drops += pending() == 0 and is_pending(result)
        wick.sync()
        assert result.item() == 6
        if not failures:
            break
    assert drops > 0


def test_an_optimizer_with_a_closure_keeps_what_the_closure_did(device):
    states = []
    for place in ("cpu", device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)).to(place)
        optimizer = optim.Adam(model.parameters(), eps=1e-2)
        for label, prepare in ((1, torch.clone), (2, torch.clone), (1, oversized), (0, torch.clone)):

            def closure():
                optimizer.zero_grad()  # noqa: B023
                x, labels = prepare(model(TABLE.to(place))), torch.full((4,), label).to(place)  # noqa: B023
                functional.cross_entropy(x, labels).backward()

            try:
                with scarce_memory():
                    optimizer.step(closure)
            except (IndexError, MemoryError, RuntimeError):
                assert label == 2 or prepare is oversized
        states.append((model.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(states[1], states[0], check_device=False)


@pytest.mark.parametrize(
    "call",
    [
        lambda xs: torch._foreach_add_(xs, 1),
        lambda xs: torch._foreach_mul_([x[1:] for x in xs], 2),
        lambda xs: torch._foreach_copy_(xs, [xs[0].new_zeros(3)] * len(xs)),
        lambda xs: torch._foreach_add_([xs[0], *xs], 1),  # overlapping, so op by op
    ],
)
def test_a_foreach_op_is_applied_whole_or_not_at_all(device, call):
    expected = [torch.ones(3) for _ in range(6)]
    call(expected)
    for allowed in range(10_000):
        tensors = [torch.ones(3).to(device) for _ in expected]
        wick._native.fail_allocation_after(allowed)
        try:
            call(tensors)
        except MemoryError:
            call(tensors)
        finally:
            never_failed = wick._native.fail_allocation_after(-1)
        assert [x.tolist() for x in tensors] == [x.tolist() for x in expected], allowed
        if never_failed:
            break
    assert allowed > len(expected)


def test_only_the_thread_that_made_a_bad_call_hears_of_it(device):
    weight, total = torch.ones(3).to(device), torch.zeros(3).to(device)
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: weight.add_(weight[computed([0, 1, 8], device)])).result()
        total += weight
        wick.sync()
        assert total.tolist() == [1, 1, 1]
        with pytest.raises(IndexError, match="8"):
            other.submit(torch.neg, weight).result()
        assert other.submit(lambda: weight.neg().tolist()).result() == [-1, -1, -1]


def test_one_threads_oversized_work_does_not_fail_anothers_step(device):
    weight = torch.ones(3).to(device).requires_grad_()
    with ThreadPoolExecutor(1) as other, scarce_memory():
        result = other.submit(oversized, TABLE.to(device)).result()
        weight.sum().backward()
        optim.SGD([weight], 0.5).step()
        assert weight.tolist() == [0.5] * 3
        with pytest.raises(MemoryError):
            other.submit(torch.neg, result).result()


@pytest.mark.parametrize("kind", ["pending", "not saved", "reported before", "memory"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_failing_save_leaves_the_file(device, tmp_path, kind, is_zip):
    """`save` was imported before the device was registered."""
    path, x = tmp_path / "last.pt", TABLE.to(device)
    save({"x": x}, path)
    loss = oversized(x) if kind == "memory" else x[computed([4], device)]
    if kind == "reported before":
        with pytest.raises(IndexError):
            wick.sync()
    with pytest.raises((IndexError, MemoryError)), scarce_memory():
        save([x * 2, None if kind == "not saved" else loss], path, _use_new_zipfile_serialization=is_zip)
    assert torch.equal(torch.load(path)["x"], TABLE)
    save(x + 1, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), TABLE + 1)
