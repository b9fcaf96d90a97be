"""One device for each process: collectives over Gloo, memory, and what happens when a process goes astray."""

import gc
import os
import random
import signal
import time

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint

import wick
from random_programs import check_program
from spmd_helpers import line, run_job, sharded
from wick import spmd
from wick.spmd import _devices, _peers

WIDTH, LAYERS = 256, 8


class Training:
    """Fully sharded AdamW."""

    def __init__(self):
        torch.manual_seed(0)
        with wick.device():
            self.model = nn.Sequential(
                *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(LAYERS))
            )
        for weight in self.model.parameters():
            spmd.mark_sharding(weight, line(), ("x", None)[: weight.dim()])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self, number):
        x = sharded(
            torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(number)), line(), "x", None
        )
        loss = (self.model(x) - x.abs()).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def train(rank, folder, first, last):
    """Returns the losses, and the device's memory after the last step."""
    before = wick._native.pool_bytes_in_use()
    training = Training()
    if first > 0:
        spmd.load(training.state, folder)
    losses = [training.step(number) for number in range(first, last)]
    held = wick._native.pool_bytes_in_use() - before
    if first == 0 and spmd.device_count() > 1:
        spmd.save(training.state, folder)
    return losses, held


def test_fully_sharded_training_holds_a_share_follows_one_process_and_resumes_on_fewer(tmp_path):
    [(expected, everything)] = run_job(1, tmp_path, train, None, 0, 7)
    assert everything >= 3 * 4 * LAYERS * WIDTH**2
    assert expected[-1] < 0.97 * expected[0]
    for losses, held in run_job(4, tmp_path, train, tmp_path / "saved", 0, 4):
        assert losses == pytest.approx(expected[:4], rel=1e-5)
        assert held <= 0.3 * everything
    for count in (2, 1):
        for losses, held in run_job(count, tmp_path, train, tmp_path / "saved", 4, 7):
            assert losses == pytest.approx(expected[4:], rel=1e-5)
            assert held <= 1.2 * everything / count


def check_programs(rank, seeds):
    kinds, start = set(), _peers.Peers.start

    def noting(self, kind, *rest):
        kinds.add(kind)
        return start(self, kind, *rest)

    _peers.Peers.start = noting
    for seed in seeds:
        _peers.MOST_DIRECT_MEMBERS = random.Random(seed).choice((1, 8))
        check_program(seed)
    whole = torch.arange(8.0)
    backwards = spmd.Mesh(range(spmd.device_count())[::-1], (spmd.device_count(),))
    moved = spmd.mark_sharding(sharded(whole, line(), "x"), backwards, (0,))
    [shard] = spmd.local_shards(moved)
    assert shard.device == rank
    assert torch.equal(shard.data, whole[shard.indices])
    check_program(seeds[0], "cpu" if len(seeds) > 20 else "device")
    return kinds


@pytest.mark.parametrize(
    ("count", "seeds"),
    [(4, range(8)), *(pytest.param(count, range(60), marks=pytest.mark.slow) for count in (2, 3, 4, 8))],
)
def test_random_programs_use_every_collective(count, seeds, tmp_path):
    kinds = set().union(*run_job(count, tmp_path, check_programs, seeds))
    assert kinds == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute"}


def use_plain_checkpoints(rank, folder):
    whole = torch.arange(35.0).view(5, 7)
    state = {"split": sharded(whole, line(), "x", None) + 1, "whole": whole.to(wick.device())}
    state["view"] = state["split"][1:].T
    checkpoint.save(state, checkpoint_id=folder)
    loaded = {"split": sharded(whole * 0, line(), None, "x"), "view": torch.zeros(7, 4)}
    checkpoint.load(loaded, checkpoint_id=folder)
    assert torch.equal(loaded["split"].cpu(), whole + 1)
    assert torch.equal(loaded["view"], whole[1:].T + 1)
    return spmd.sharding_of(loaded["split"]).tiles


def test_pytorchs_own_checkpoint_functions_go_by_shard(tmp_path):
    assert run_job(2, tmp_path, use_plain_checkpoints, tmp_path / "saved") == [(1, 2)] * 2


def failure_of(function):
    with pytest.raises((RuntimeError, IndexError)) as caught:
        function()
    return str(caught.value)


def disagree(rank):
    x = sharded(torch.arange(8.0), line(), "x")
    messages = [
        failure_of(lambda: (x.sum() if rank else x.amax()).item()),
        failure_of(lambda: sharded(torch.ones(4 + 4 * rank), line(), "x").sum().item()),
        failure_of(lambda: (x * torch.full((8,), rank + 1.0).to(x.device)).sum().item()),
        failure_of(lambda: x.sum().item() if rank else _devices.agree("save")),
        failure_of(lambda: x[sharded(torch.tensor([0, 11]), line(), "x")].cpu()),
    ]
    gc.disable()
    doubled = x * 2
    garbage, total = [doubled], doubled.sum()
    garbage.append(garbage if rank else None)  # one process has yet to collect it
    del doubled, garbage
    assert total.item() == 56
    return messages


def test_processes_that_disagree_all_raise_and_can_go_on(tmp_path):
    for ops, shapes, values, action, index in run_job(2, tmp_path, disagree):
        assert "different programs" in ops
        assert "different programs" in shapes
        assert "different values in a tensor or number that is not sharded" in values
        assert "process 0 wants to save a checkpoint" in action
        assert "11" in index


def hang(rank):
    os.environ["WICK_TIMEOUT"] = "600"
    x = sharded(torch.arange(8.0), line(), "x")
    if rank == 1:
        time.sleep(600)
    os.environ["WICK_TIMEOUT"] = "0.2"
    _devices.start().peers._timeout = _devices._timeout()  # as short a one could have failed the start
    messages = [failure_of(x.cpu), failure_of(x.cpu)]
    assert spmd.local_shards(x)[0].data.tolist() == [0, 1, 2, 3]
    return messages


def test_a_process_that_hangs_is_named_after_the_timeout(tmp_path):
    [[first, again]] = run_job(2, tmp_path, hang, ranks=[0])
    assert "process 1 did not answer process 0 within 0.2 s (WICK_TIMEOUT)" in first
    assert again == first


def fail_steps(rank, path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(wick.device())
    optimizer = torch.optim.Adam(model.parameters())

    def step(label):
        x, labels = sharded(torch.randn(4, 4), line(), "x", None), torch.tensor([0, 1, 2, label])
        nn.functional.cross_entropy(model(x), sharded(labels, line(), "x")).backward()
        optimizer.step()
        optimizer.zero_grad()

    def saved():
        assert all(parameter.grad is None for parameter in model.parameters())
        torch.save([dict(model.named_parameters()), optimizer.state_dict()["state"]], f"{path}{rank}")
        return torch.load(f"{path}{rank}")

    step(3)
    before = saved()
    assert "Target 9" in failure_of(lambda: step(9))
    torch.testing.assert_close(saved(), before, rtol=0, atol=0)
    step(3)
    before, statistics = saved(), [buffer.tolist() for buffer in model.buffers()]
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    assert "process 1" in failure_of(lambda: step(3))
    torch.testing.assert_close(saved(), before, rtol=0, atol=0)
    assert [buffer.tolist() for buffer in model.buffers()] == statistics
    return before[1][0]["step"].item()


def test_a_bad_label_or_a_dead_peer_leaves_the_last_step_to_be_saved(tmp_path):
    assert run_job(2, tmp_path, fail_steps, tmp_path / "saved", ranks=[0]) == [2]


class Fatal:
    """Ends the process that writes it."""

    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def die(rank, folder, while_saving):
    x = sharded(torch.arange(9.0), line(), "x")
    for _ in range(2):
        spmd.save({"x": x.add_(1)}, folder)
    if rank == 2 and not while_saving:
        Fatal().__reduce__()
    if while_saving:
        return failure_of(
            lambda: spmd.save({"x": x.add_(1), **({"end": Fatal()} if rank == 2 else {})}, folder)
        )
    return failure_of(lambda: x.sum().item())


@pytest.mark.parametrize("while_saving", [False, True])
def test_when_a_process_dies_the_others_raise_and_the_last_checkpoint_is_whole(while_saving, tmp_path):
    messages = run_job(3, tmp_path, die, tmp_path / "saved", while_saving, ranks=[0])
    assert "process" in messages[0]
    state = {"x": torch.zeros(9)}
    checkpoint.load(state, checkpoint_id=tmp_path / "saved", no_dist=True)
    assert torch.equal(state["x"], torch.arange(9.0) + 2)
