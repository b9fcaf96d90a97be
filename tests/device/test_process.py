"""The device among threads, forks and programs that don't use it."""

import sys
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
        left_pending_at_exit = x.unique() * 2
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
        import torch, wick
        device = wick._device.register("other")
        assert wick._device.register() == device
        print(torch.ones(2).to("other") + 1)
    """
    assert run_script(script) == "tensor([2., 2.], device='other:0')\n"


def test_another_name_is_refused(device):
    with pytest.raises(RuntimeError, match="already registered as 'wick'"):
        wick._device.register("other")
