"""`torch.distributed` and DistributedDataParallel around Wick, in two processes on loopback."""

import contextlib
import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import wick


@pytest.fixture
def on_two_ranks(tmp_path):
    """`on_two_ranks(function)` gives each rank's `function(rank)`. Forking spares them importing PyTorch."""

    def start(rank, function):
        torch.set_num_threads(1)  # libgomp's threads don't survive a fork
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        meeting = {"init_method": f"file://{tmp_path}/store", "timeout": timedelta(seconds=120)}
        dist.init_process_group("gloo", rank=rank, world_size=2, **meeting)
        torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, function(rank)), tmp_path / str(rank))

    def run(function):
        wick.device()  # which also keeps autograd off the threads that a fork would lose
        torch.multiprocessing.start_processes(start, (function,), nprocs=2, start_method="fork")
        return [torch.load(tmp_path / str(rank)) for rank in range(2)]

    return run


def test_collectives_give_what_they_give_on_the_cpu(on_two_ranks):
    def exchange(rank, device):
        def made():
            return torch.arange(4.0, device=device) + 10 * rank

        summed, earlier, sent, grid = made(), made(), made(), made().view(2, 2)
        before = summed * 1
        dist.all_reduce(summed)
        dist.all_reduce(grid[1], dist.ReduceOp.MAX, async_op=True).wait()
        dist.broadcast(earlier, src=1)
        parts, whole, own, swapped = [made(), made()], made().repeat(2), made()[:2], made()
        dist.all_gather(parts, made())
        dist.all_gather_into_tensor(whole, made())
        dist.reduce_scatter_tensor(own, made())
        dist.all_to_all_single(swapped, made())
        received = made()
        for work in (dist.isend(sent, 1 - rank), dist.irecv(received, 1 - rank)):
            work.wait()
        (future,) = dist.all_reduce(made(), async_op=True).get_future().wait()
        dist.barrier()
        assert future.device == summed.device
        return [before, summed + 1, earlier, grid, parts, whole, own, swapped, received * 2, future]

    for on_device, on_cpu in on_two_ranks(
        lambda rank: [exchange(rank, wick.device()), exchange(rank, "cpu")]
    ):
        assert_close(on_device, on_cpu, rtol=0, atol=0)


VIEWS = {
    "column": lambda base: base[:2, 1:3],
    "stepped": lambda base: base[::2, ::2],
    "transposed": lambda base: base.view(-1)[4:8].view(2, 2).t(),
}


def run_each_collective(rank, view, device):
    """Returns the tensors that were viewed. With no device, the collectives get contiguous copies."""
    bases, copies = [], []

    def new():
        bases.append(torch.arange(16.0, device=device).view(4, 4) + 100 * rank + 1000 * len(bases))
        if device:
            return view(bases[-1])
        copies.append((view(bases[-1]), view(bases[-1]).clone(memory_format=torch.contiguous_format)))
        return copies[-1][1]

    dist.all_reduce(new())
    dist.all_reduce_coalesced([new(), new()])
    dist.broadcast(new(), src=1)
    reduced = new()
    dist.reduce(reduced if device or rank == 0 else reduced.clone(), dst=0)
    dist.all_gather([new(), new()], new())
    dist.all_gather_into_tensor(new(), new()[:1])
    dist.gather(new(), [new(), new()] if rank == 0 else None, dst=0)
    dist.scatter(new(), [new(), new()] if rank == 1 else None, src=1)
    dist.reduce_scatter(new(), [new(), new()])
    dist.reduce_scatter_tensor(new()[:1], new())
    dist.all_to_all_single(new(), new())
    bases.append(torch.zeros(2, 2, device=device))
    for work in (dist.irecv(bases[-1], 1 - rank), dist.isend(new(), 1 - rank)):
        work.wait()
    for place, values in copies:
        place.copy_(values)
    return bases


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_collectives_on_views_touch_only_their_elements(on_two_ranks):
    def work(rank):
        return [
            {name: run_each_collective(rank, view, device) for name, view in VIEWS.items()}
            for device in (wick.device(), None)
        ]

    for on_device, expected in on_two_ranks(work):
        assert_close(on_device, expected, rtol=0, atol=0)


def test_collectives_on_stacked_and_overlapping_tensors(on_two_ranks):
    def work(rank):
        def made(*shape):
            return (torch.arange(float(torch.Size(shape).numel())).view(shape) + 10 * rank).to(wick.device())

        stacked, scalars, part, gathered, swapped = made(2, 1, 2), made(2), made(2), made(4), made(5)
        dist.all_gather_into_tensor(stacked, made(1, 2))
        dist.all_gather_into_tensor(scalars, made())
        dist.reduce_scatter_tensor(part, made(2, 2))
        dist.all_gather_into_tensor(gathered, gathered[1:3])
        dist.all_to_all_single(swapped[1:], swapped[:4])
        expanded = made(4)
        dist.all_gather_into_tensor(expanded, made(1).expand(2))
        return stacked, scalars, part, gathered, swapped, expanded

    first, second = ([tensor.tolist() for tensor in results] for results in on_two_ranks(work))
    stacked, gathered, expanded = [[[0, 1]], [[10, 11]]], [1, 2, 11, 12], [0, 0, 10, 10]
    assert first == [stacked, [0, 10], [10, 12], gathered, [0, 0, 1, 10, 11], expanded]
    assert second == [stacked, [0, 10], [14, 16], gathered, [10, 2, 3, 12, 13], expanded]


class Network(nn.Module):
    def __init__(self, has_unused=False):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
        )
        # Large enough for a bucket of its own, at which Dynamo splits the graph of a wrapped model.
        self.tail = nn.Sequential(nn.Linear(3, 512), nn.Linear(512, 512), nn.Linear(512, 3))
        self.unused = nn.Linear(2, 2) if has_unused else None

    def forward(self, x):
        return self.tail(self.layers(x))


def train(model, wrapped, rank):
    """Three steps, of which each accumulates two batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    batches = torch.randn(3, 2, 5, 2, 4, 4, generator=torch.Generator().manual_seed(rank))
    for step, (first, second) in enumerate(batches.to(model.layers[0].weight.device)):
        optimizer.zero_grad()
        with wrapped.no_sync() if step else contextlib.nullcontext():  # a static graph must start in sync
            wrapped(first).square().mean().backward()
        wrapped(second).square().mean().backward()
        optimizer.step()
    return dict(model.state_dict())


def hooked(model, **options):
    wrapped = DistributedDataParallel(model, **options)
    wrapped.register_comm_hook(None, allreduce_hook)
    return wrapped


SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}
WAYS = {
    "device": lambda model: DistributedDataParallel(model.to(wick.device()), **SMALL_BUCKETS),
    "device, bucket views": lambda model: DistributedDataParallel(
        model.to(wick.device()), gradient_as_bucket_view=True
    ),
    "device, unused": lambda model: DistributedDataParallel(
        model.to(wick.device()), find_unused_parameters=True
    ),
    "device, static": lambda model: DistributedDataParallel(model.to(wick.device()), static_graph=True),
    "device, hook": lambda model: hooked(model.to(wick.device())),
    "compiled inside": lambda model: DistributedDataParallel(torch.compile(model, backend="wick")),
    "compiled outside": lambda model: torch.compile(
        DistributedDataParallel(model, bucket_cap_mb=1), backend="wick"
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_training_follows_eager(on_two_ranks, fresh_dynamo, way):
    def work(rank):
        torch.manual_seed(rank)  # the ranks start apart
        model = Network(has_unused="unused" in way)
        reference = copy.deepcopy(model)
        ours = train(model, WAYS[way](model), rank)
        assert wick.metrics.fallbacks() == {} and wick.metrics.counters()["executions"] > 0
        return ours, train(reference, DistributedDataParallel(reference, find_unused_parameters=True), rank)

    results = on_two_ranks(work)
    for ours, eager in results:
        assert_close(ours, eager)
    assert torch.equal(*(ours["layers.0.weight"] for ours, _ in results))


def test_a_rank_that_dies_is_an_error_on_the_other(on_two_ranks, tmp_path):
    def work(rank):
        model = DistributedDataParallel(nn.Linear(2, 2).to(wick.device()))
        loss = model(torch.ones(2, device=wick.device())).sum()
        if rank == 1:
            torch.save(None, tmp_path / "1")
            os._exit(0)
        with pytest.raises(RuntimeError, match="gloo"):
            loss.backward()
        with pytest.raises(RuntimeError, match="gloo"):
            dist.all_reduce(loss.detach(), async_op=True).wait()
        return torch.ones(2, device=wick.device()) + 1

    assert on_two_ranks(work)[0].tolist() == [2, 2]
