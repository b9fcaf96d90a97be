"""Barriers, closures, `compile`, eager mode, loaders and checkpoints."""

import copy
import threading
from collections import UserDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu
from torch_xla.amp import GradScaler, autocast, syncfree
from torch_xla.experimental.fori_loop import fori_loop
from torch_xla.experimental.scan import scan
from torch_xla.utils.checkpoint import checkpoint

Pair = namedtuple("Pair", "x y")


def test_the_usual_loop_follows_eager_with_one_program_a_step(device, samples, tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    moved = copy.deepcopy(model).to(device)
    batches = [(torch.randn(6, 2, 4, 4), torch.randint(3, (6,))) for _ in range(5)]
    losses = {model: [], moved: []}
    for trained, loader in ((model, batches), (moved, pl.MpDeviceLoader(batches, device))):
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.05, momentum=0.9)
        met.clear_all()
        for x, label in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(trained(x), label)
            loss.backward()
            xm.optimizer_step(optimizer)
            xm.add_step_closure(lambda loss, seen: seen.append(loss.item()), (loss, losses[trained]))
    assert losses[moved] == pytest.approx(losses[model], rel=1e-4) and len(losses[moved]) == 5
    assert (samples("ExecuteTime"), met.counter_value("MarkStep")) == (5, 6)
    assert samples("CompileTime") <= 3
    xm.save({"model": moved.state_dict()}, tmp_path / "saved")
    assert_close(torch.load(tmp_path / "saved")["model"], model.state_dict(), rtol=1e-4, atol=1e-5)


def test_waiting_runs_nothing_that_is_pending(device, samples):
    x = torch.ones(2).to(device) + 1
    xm.wait_device_ops()
    assert "XLAData: None" in torch_xla._XLAC._get_xla_tensor_debug_info(x)
    xm.mark_step()
    assert "XLAData: None" not in torch_xla._XLAC._get_xla_tensor_debug_info(x)
    assert samples("ExecuteTime") == 1


def test_a_closure_that_fails_leaves_the_others_for_the_next_step(device):
    seen = []
    xm.add_step_closure(lambda: 1 / 0)
    xm.add_step_closure(seen.append, ("later",))
    with pytest.raises(ZeroDivisionError):
        torch_xla.sync()
    torch_xla.sync()
    assert seen == ["later"]


def test_a_closure_that_a_closure_adds_waits_for_the_next_step(device):
    def again(seen):
        seen.append(len(seen))
        if len(seen) < 3:
            xm.add_step_closure(again, (seen,))

    again(seen := [])
    for expected in ([0, 1], [0, 1, 2]):
        torch_xla.sync()
        assert seen == expected


def test_asynchronous_closures_run_in_order_on_another_thread_and_report_errors(device, monkeypatch):
    seen = []
    for number in range(3):
        xm.add_step_closure(lambda n: seen.append((n, threading.get_ident())), (number,), run_async=True)
    xm.add_step_closure(lambda: 1 / 0, run_async=True)
    torch_xla.sync()
    monkeypatch.setenv("XLA_MAX_ASYNC_QUEUE", "0")  # so that the next closure waits for the others
    xm.add_step_closure(print, run_async=True)
    with pytest.raises(RuntimeError, match="step closure failed: division by zero"):
        torch_xla.sync()
    assert [number for number, thread in seen if thread != threading.get_ident()] == [0, 1, 2]


def test_compile_makes_a_call_or_a_block_one_step(device, samples):
    model, x = nn.Linear(3, 3).to(device), torch.ones(3).to(device) * 2
    result = torch_xla.compile(model, full_graph=True)(x)
    assert samples("ExecuteTime") == 2
    with pytest.raises(ZeroDivisionError), torch_xla.step():
        result = result + 1
        raise ZeroDivisionError
    assert samples("ExecuteTime") == 3
    assert_close(result.cpu(), model.cpu()(torch.full((3,), 2.0)) + 1)


def test_full_graph_refuses_the_programs_own_barriers_but_not_wicks(device):
    x = torch.ones(3).to(device).requires_grad_()
    optimizer = torch.optim.SGD([x], lr=1)

    @torch_xla.compile(full_graph=True, name="a step")
    def step(middle):
        y = torch._foobar(x.detach() * 2) * x
        middle(y)
        y.sum().backward()
        optimizer.step()

    step(lambda y: None)
    assert x.tolist() == [-1] * 3
    for barrier, cause in ((print, "access tensor value"), (lambda y: xm.mark_step(), "user torch_xla.sync")):
        with pytest.raises(
            RuntimeError, match=f"(?s)inside the compiled function a step.*{cause}.*test_steps.py"
        ):
            step(barrier)


def test_compile_limits_the_different_graphs(device):
    scaled = torch_xla.compile(lambda x, factor: x * factor, max_different_graphs=2)
    for size, factor in ((2, 1.5), (3, 1.5), (2, 4.0), (3, 4.0)):
        assert scaled(torch.ones(size, device=device), factor).tolist() == [factor] * size
    with pytest.raises(RuntimeError, match=r"exceeded: 2.*f32\[4\] aten::mul"):
        scaled(torch.ones(4, device=device), 1.5)


def test_the_limit_sees_a_whole_training_step(device):
    weight = torch.ones(()).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1)

    @torch_xla.compile(max_different_graphs=1)
    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()

    for _ in range(3):
        step(torch.ones(2).to(device))
    assert weight.item() == -5
    with pytest.raises(RuntimeError, match="exceeded: 1"):
        step(torch.ones(3).to(device))


def test_eager_mode_runs_each_op_outside_compiled_functions(device, samples):
    x = torch.ones(4).to(device)
    with torch_xla.experimental.eager_mode_context(True):
        y = (x + 1).sin()
        assert (samples("EagerOpExecuteTime"), samples("ExecuteTime")) == (2, 0)
        z = torch_xla.compile(lambda x: (x + 1).sin())(x)
        assert (samples("EagerOpExecuteTime"), samples("ExecuteTime")) == (2, 1)
        assert torch_xla.experimental.is_eager_mode()
    assert torch.equal(y, z) and not torch_xla.experimental.is_eager_mode()


def test_a_loader_moves_tensors_wherever_they_are_nested(device):
    batch = {"pair": Pair(torch.ones(1), [torch.ones(2), "text"]), "mapping": UserDict(z=torch.ones(3))}
    loader = pl.MpDeviceLoader(xu.SampleGenerator(batch, 5), device, batches_per_execution=2)
    moved = list(loader)
    assert (len(loader), len(moved), met.counter_value("MarkStep")) == (5, 5, 4)
    last = moved[-1]
    assert {last["pair"].x.device, last["pair"].y[0].device, last["mapping"]["z"].device} == {device}
    assert last["pair"].y[1] == "text" and batch["mapping"]["z"].is_cpu


def test_a_parallel_loader_deals_batches_in_turn(device, monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    loader = pl.ParallelLoader(list(torch.arange(5)), torch_xla.devices())
    dealt = [[(x.item(), x.device.index) for x in loader.per_device_loader(d)] for d in torch_xla.devices()]
    assert dealt == [[(0, 0), (2, 0)], [(1, 1), (3, 1)]]


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_syncfree_optimizer_skips_a_step_that_overflowed(device, name):
    ours, theirs = torch.ones(3).to(device).requires_grad_(), torch.ones(3, requires_grad=True)
    optimizer, reference = (
        getattr(syncfree, name)([ours], lr=0.1),
        getattr(torch.optim, name)([theirs], lr=0.1),
    )
    steps = []
    optimizer.register_step_pre_hook(lambda *_: steps.append(None))
    for gradient in (2.0, torch.inf, 3.0):
        ours.grad, theirs.grad = torch.full((3,), gradient, device=device), torch.full((3,), gradient)
        xm.optimizer_step(optimizer, optimizer_args={"found_inf": ours.grad.isinf().any().float()})
        if gradient != torch.inf:
            reference.step()
    assert_close(ours.cpu(), theirs)
    assert len(steps) == 3


def test_mixed_precision_with_a_scaler(device):
    model, scaler = nn.Linear(4, 1, bias=False).to(device), GradScaler(init_scale=4.0, use_zero_grad=True)
    optimizer, before = syncfree.SGD(model.parameters(), lr=1), model.weight.detach().cpu()
    for value in (torch.inf, 0.5):
        optimizer.zero_grad()
        with autocast(device):
            result = model(torch.full((4,), value, device=device))
        scaler.scale(result.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (result.dtype, scaler.get_scale()) == (torch.bfloat16, 2)
    assert_close(model.weight.cpu(), before - 0.5)


def test_a_checkpoint_replays_its_random_numbers(device):
    x = torch.ones(50).to(device).requires_grad_()
    result = checkpoint(F.dropout, x)
    result.sum().backward()
    assert torch.equal(x.grad, result)


def test_loops(device):
    def add(total, x):
        total += x
        return total, {"seen": total}

    start = torch.zeros(1, device=device)
    total, history = scan(add, start, torch.arange(4.0, device=device))
    assert (start.item(), total.item(), history["seen"].flatten().tolist()) == (0, 6, [0, 1, 3, 6])
    lower, upper = torch.tensor([1, 4], device=device)
    assert fori_loop(lower, upper, lambda x: x * 2, total)[1].item() == 48
    with pytest.raises(ValueError, match="one leading size"):
        scan(add, start, (start, history["seen"]))


def test_one_replica_needs_no_other(device):
    x, seen = torch.arange(2.0).to(device), []
    torch_xla.launch(lambda index, word: seen.append((index, word)), args=("hello",))
    assert seen == [(0, "hello")]
    assert xm.all_reduce(xm.REDUCE_SUM, x).tolist() == xm.all_gather(x).tolist() == [0, 1]
    assert xm.rendezvous("tag", b"bytes") == [b"bytes"]
    assert xm.mesh_reduce("tag", x, torch.cat).is_cpu
