"""The device among threads, forks and programs that don't use it."""

import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import wick
from device_helpers import assert_same, run_script


def test_several_threads_record_read_and_train(device):
    shared = torch.randn(32, 32)
    lazy_shared = shared.to(device)

    def work(seed, weight):
        x = torch.full((8, 32), seed / 10, device=weight.device, requires_grad=True)
        for step in range(60):
            torch.linalg.svdvals((x @ weight).tanh())[0].backward()
            if step % 7 == seed:
                wick.sync()
        return x.grad

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4), [lazy_shared] * 4))
    for seed, result in enumerate(results):
        assert_same(result, work(seed, shared), rtol=1e-4, atol=1e-4)


def test_python_runs_while_a_program_does(device):
    """With thread switches put off, this thread runs again only when the other lets go of the GIL."""

    def state_seen_meanwhile():
        x, states = torch.randn(700, 700).to(device), []
        for _ in range(4):
            x = (x @ x).tanh()
        runner = threading.Thread(
            target=lambda: (states.append("running"), wick.sync(), states.append("done"))
        )
        runner.start()
        seen = states[-1:]
        runner.join()
        return seen

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        assert any(state_seen_meanwhile() == ["running"] for _ in range(20))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*(pin_memory|fork|worker)")
@pytest.mark.parametrize("on_device", [False, True])
def test_data_loader_workers(device, on_device):
    data = torch.arange(16.0).view(8, 2)
    dataset = TensorDataset(data.to(device) + 0 if on_device else data)
    loader = DataLoader(dataset, batch_size=2, num_workers=2, pin_memory=not on_device, timeout=120)
    assert_same(torch.cat([batch.to(device, non_blocking=True) for (batch,) in loader]), data)


def test_tensors_and_the_device_reach_a_spawned_process(tmp_path):
    (tmp_path / "main.py").write_text(
        textwrap.dedent("""
        import torch

        def work(rank, device, whole, row, empty, model, inbox, outbox):
            row += 10
            outbox.put((whole, empty, model(inbox.get()), torch.ones(1, device=device)))
            inbox.get()

        if __name__ == "__main__":
            import wick
            device, context = wick.device(), torch.multiprocessing.get_context("spawn")
            whole, model = torch.arange(4.0, device=device).view(2, 2), torch.nn.Linear(2, 2).to(device)
            inbox, outbox = context.SimpleQueue(), context.Queue()
            model.requires_grad_(False)
            arguments = device, whole, whole[1], whole.new_empty(0), model, inbox, outbox
            child = torch.multiprocessing.spawn(work, arguments, join=False)
            inbox.put(whole + 1)
            changed, empty, result, one = outbox.get(timeout=200)
            inbox.put(None)
            child.join()
            assert {changed.device, empty.device, result.device, one.device} == {device}
            assert torch.equal(result, model(whole + 1))
            print(changed.tolist(), empty.tolist())
        """)
    )
    script = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, sys.argv[1]]))"
    assert run_script(script, tmp_path / "main.py") == "[[0.0, 1.0], [12.0, 13.0]] []\n"


def test_sharing_memory_is_refused(device):
    x = torch.ones(2, device=device)
    for share in (
        x.share_memory_,
        x.untyped_storage().share_memory_,
        torch.nn.Linear(1, 1).to(device).share_memory,
    ):
        with pytest.raises(RuntimeError, match="no memory to share"):
            share()
    assert not x.is_shared()
    assert x.cpu().share_memory_().is_shared()


def test_autocast_defaults_to_bfloat16_in_every_thread():
    script = """
        import torch, wick
        from concurrent.futures import ThreadPoolExecutor

        def dtype(chosen=None):
            if chosen:
                torch.set_autocast_dtype("wick", chosen)
            x = torch.ones(2, 2, device="wick")
            with torch.autocast("wick"):
                return (x @ x).dtype

        in_new_thread = lambda *call: ThreadPoolExecutor(1).submit(*call).result()
        in_new_thread(wick.device)
        print(dtype(), in_new_thread(dtype), in_new_thread(torch.get_autocast_dtype, "wick"))
        print(in_new_thread(dtype, torch.float16))
    """
    assert run_script(script).split() == ["torch.bfloat16"] * 3 + ["torch.float16"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_autocast_can_still_be_scripted(device):
    def product(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x.mm(x)

    assert torch.jit.script(product)(torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]


def test_flushing_denormals_holds_for_all_workers_and_from_the_call_on(device):
    def count(tensor):
        return int(tensor.cpu().view(torch.int32).count_nonzero())

    tiny, threads = torch.full((1 << 20,), 1e-39), torch.get_num_threads()
    moved = tiny.to(device)
    torch.set_num_threads(2)
    try:
        count(moved * 2)  # workers that start later would inherit the setting
        before = moved * 0.5
        assert torch.set_flush_denormal(True)
        counts = {count(moved * 0.5) for _ in range(20)}
        during = moved * 0.5
    finally:
        torch.set_flush_denormal(False)
    on_cpu = count(tiny * 0.5)
    torch.set_num_threads(threads)
    assert (count(before), counts, count(during), on_cpu) == (len(tiny), {0}, 0, len(tiny))


def test_training_after_a_cpu_backward_and_on_any_thread():
    script = """
        import threading, torch, wick
        torch.ones(2, requires_grad=True).sum().backward()
        torch.manual_seed(7)
        x = torch.ones(2, device=wick.device(), requires_grad=True)
        (x * 2).sum().backward()
        thread = threading.Thread(target=lambda: (x * 3).sum().backward())
        thread.start()
        thread.join()
        drawn = torch.rand(3, device=x.device).tolist()
        torch.manual_seed(7)
        print(x.grad.tolist(), drawn == torch.rand(3, device=x.device).tolist())
        left_pending_at_exit = x.unique(dim=0) * 2
    """
    assert run_script(script) == "[5.0, 5.0] True\n"


def test_registering_changes_no_cpu_program():
    script = """
        import os, sys, torch, wick
        assert not hasattr(torch, "wick")
        accelerator = torch.accelerator.current_accelerator(), torch.get_device_module()
        wick.sync()
        x = torch.ones(2, device=wick.device(), requires_grad=True)
        torch.get_device_module.cache_clear()
        assert (torch.accelerator.current_accelerator(), torch.get_device_module()) == accelerator
        (x * 2).sum().backward()
        assert "torch._dynamo" not in sys.modules

        child = os.fork()
        if child == 0:
            torch.ones(2, requires_grad=True).sum().backward()
            os._exit(int(x.grad.tolist() != [2, 2]))
        assert os.waitpid(child, 0)[1] == 0

        from torch.utils.benchmark import Timer
        Timer("1").timeit(1)
        with torch.random.fork_rng(), torch.profiler.profile():
            torch.rand(2)
    """
    run_script(script)


def test_the_name_is_a_parameter():
    script = """
        import torch, wick._device
        device = wick._device.register("other")
        assert wick._device.register() == device
        print(torch.ones(2).to("other") + 1)
    """
    assert run_script(script) == "tensor([2., 2.], device='other:0')\n"


def test_another_name_is_refused(device):
    with pytest.raises(RuntimeError, match="already registered as 'wick'"):
        wick._device.register("other")
