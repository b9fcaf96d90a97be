"""Several processes: `spawn`, the collectives and the `xla` process group."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.distributed.xla_backend import ProcessGroupXla


def test_each_collective_on_three_replicas(replicas):
    def work():
        rank, device = xr.global_ordinal(), torch_xla.device()
        x = (torch.arange(6).view(2, 3) + 10 * rank).to(device)
        listed = [x.float().t(), x.clone(), x[0, 0].half()]
        xm.all_reduce(xm.REDUCE_SUM, listed, scale=2)
        copied = [x.clone(), x > 11]
        xm.collective_broadcast(copied, root_ordinal=1)
        return {
            "place": (
                xr.world_size(),
                xr.local_ordinal(),
                xr.global_device_count(),
                torch_xla.real_devices(),
            ),
            "max": xm.all_reduce(xm.REDUCE_MAX, x),
            "or": xm.all_reduce(xm.REDUCE_OR, x == 12),
            "listed": listed,
            "copied": copied,
            "grouped": xm.all_gather(x, dim=-1, groups=[[2, 0], [1]]),
            "scalars": xm.all_gather(x[0, 0]),
            "scattered": xm.reduce_scatter(xm.REDUCE_SUM, x.float(), 0.5, scatter_dim=1, shard_count=3),
            "exchanged": xm.all_to_all(x, split_dimension=1, concat_dimension=0, split_count=3),
            "permuted": xm.collective_permute(x, [[0, 1], [1, 0]]),
            "met": xm.rendezvous("tag", b"x" * rank),
            "reduced": xm.mesh_reduce("tag", {"x": x}, lambda parts: sum(part["x"] for part in parts)),
        }

    xs = [torch.arange(6).view(2, 3) + 10 * rank for rank in range(3)]
    total = sum(xs)
    for rank, result in enumerate(replicas(3, work)):
        assert result.pop("place") == (3, rank, 3, [f"CPU:{rank}"])
        assert result.pop("met") == [b"", b"x", b"xx"]
        expected = {
            "max": xs[2],
            "or": xs[1] == 12,
            "listed": [2.0 * total.t(), 2 * total, 2 * total[0, 0].half()],
            "copied": [xs[1], xs[1] > 11],
            "grouped": xs[1] if rank == 1 else torch.cat([xs[2], xs[0]], 1),
            "scalars": torch.tensor([0, 10, 20]),
            "scattered": total[:, rank : rank + 1] * 0.5,
            "exchanged": torch.cat([x[:, rank : rank + 1] for x in xs]),
            "permuted": [xs[1], xs[0], 0 * total][rank],
            "reduced": total,
        }
        assert_close(result, expected)


def test_collectives_compile_and_have_gradients(replicas):
    def function(x):
        return xm.all_gather(xm.all_reduce(xm.REDUCE_SUM, x * x) * x)

    def work():
        x = torch.tensor([1.0 + xr.global_ordinal()]).to(torch_xla.device()).requires_grad_()
        results = [function(x), torch.compile(function, backend="openxla", fullgraph=True)(x)]
        results.append(xf.all_gather(xf.all_reduce(xm.REDUCE_SUM, x * x) * x))
        return [(result.tolist(), torch.autograd.grad(result.sum(), x)[0].item()) for result in results]

    # The sum of both replicas' losses is 2(a² + b²)(a + b); `xf` differentiates one replica's own term.
    assert replicas(2, work) == [[([5, 10], 22)] * 2 + [([5, 10], 7)], [([5, 10], 34)] * 2 + [([5, 10], 13)]]


@pytest.mark.parametrize("style", ["optimizer_step", "DistributedDataParallel"])
def test_two_replicas_train_as_one_does_on_the_whole_batch(replicas, style, tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)), torch.randn(2, 3, 4)

    def train(model, x, step):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            step(optimizer)
        return [parameter.detach() for parameter in model.parameters()]

    def work():
        rank, device = xr.global_ordinal(), torch_xla.device()
        own = copy.deepcopy(model).to(device)
        own[0].weight.data += rank
        if style == "optimizer_step":
            xm.broadcast_master_param(own)
            xm.save(rank, tmp_path / f"rank {rank}")
            return train(own, x[rank].to(device), xm.optimizer_step)
        dist.init_process_group("xla", init_method="xla://")
        assert isinstance(dist.group.WORLD, ProcessGroupXla) and dist.get_rank() == rank
        wrapped = DistributedDataParallel(own, gradient_as_bucket_view=True)
        return train(wrapped, x[rank].to(device), lambda optimizer: optimizer.step())

    results = replicas(2, work)
    assert_close(results, [train(model, x, lambda optimizer: optimizer.step())] * 2)
    assert os.listdir(tmp_path) == (["rank 0"] if style == "optimizer_step" else [])


def test_a_replica_that_fails_ends_the_job(replicas):
    def work():
        if xr.global_ordinal() == 1:
            raise KeyError("only here")
        xm.rendezvous("never met")

    with pytest.raises(ProcessRaisedException, match="only here"):
        replicas(2, work)
    with pytest.raises(ProcessExitedException, match="exit code 21"):
        xmp.spawn(lambda index: os._exit(21 * index), nprocs=2, start_method="fork")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: xm.all_reduce("mean", x), "unknown reduction 'mean'"),
        (lambda x: xm.all_gather(x, groups=[[0, 1]]), r"each of the replicas \[0\] exactly once"),
        (lambda x: xm.all_to_all(x, 0, 0, split_count=2), "2 parts for the 1 replicas"),
        (lambda x: xm.collective_permute(x, [[0, 1]]), "may send and receive once"),
        (lambda x: xm.collective_broadcast([x], root_ordinal=1), "root 1 is not among"),
        (lambda x: xmp.spawn(print, nprocs=0), "nprocs must be"),
    ],
)
def test_a_bad_argument_is_named(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2).to(device))
