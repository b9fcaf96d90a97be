"""Devices, seeds, and what the layer lacks."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
import wick


def test_there_is_one_device_by_default(device):
    assert (
        torch_xla.devices()
        == [xm.xla_device()]
        == [torch.ones(1).to("xla").device]
        == [torch.device("xla:0")]
    )
    assert (xr.device_type(), xr.world_size(), xr.global_ordinal(), xm.xla_device_hw(device)) == (
        "CPU",
        1,
        0,
        "CPU",
    )
    assert torch.ones(1, device=device).is_xla and not torch.ones(1).is_xla
    with pytest.raises(IndexError, match="CPU_NUM_DEVICES"):
        torch_xla.device(1)
    with pytest.raises(ValueError, match="cannot be 'TPU'"):
        xr.set_device_type("TPU")


def test_tensors_stay_on_the_device_that_they_were_put_on(device, monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "3")
    assert (torch_xla.real_devices(), xr.global_runtime_device_count()) == (["CPU:0", "CPU:1", "CPU:2"], 3)
    last, x = torch_xla.device(2), torch.randn(3, 3)
    weight = x.to(last).requires_grad_()
    result = torch.matrix_exp(weight @ torch.eye(3, device=last))[[0, 2]]
    result.sum().backward()
    compiled = torch.compile(lambda x: x * 2, backend="openxla")(weight.detach())
    made = [result, weight.grad, weight.new_empty(2), compiled, pickle.loads(pickle.dumps(weight.detach()))]
    assert {tensor.device for tensor in made} == {last}
    assert_close(result.to(device).cpu(), torch.matrix_exp(x)[[0, 2]])
    assert torch.zeros(3, 3, device=device).copy_(weight.detach()).tolist() == x.tolist()
    with pytest.raises(RuntimeError, match="two devices, xla:2 and xla:0"):
        weight + x.to(device)
    with pytest.raises(RuntimeError, match="only xla:0 to xla:2"):
        x.to("xla:3")


def test_an_index_is_kept_whatever_ran_on_the_others(device, monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "4")
    for each in torch_xla.devices():
        token = torch.ones(1, 4, 3, device=each)[:, -1]
        storage, doubled = token.untyped_storage(), token * 2
        _, inputs = torch_xla._XLAC._get_tensors_xla_device_data_node([doubled])
        made = torch_xla._XLAC._run_cached_graph(torch_xla._XLAC._get_graph_hash([doubled]), inputs)
        made += [doubled, token.contiguous() * 2, storage.clone(), pickle.loads(pickle.dumps(storage))]
        made += pickle.loads(ForkingPickler.dumps([token, storage]))
        assert {thing.device for thing in made} == {each}
    listed = [torch.ones(2, device=each) for each in torch_xla.devices()]
    xm.all_reduce(xm.REDUCE_SUM, listed, scale=2)
    assert [tensor.tolist() for tensor in listed] == [[2, 2]] * 4


def test_an_output_may_overlap_a_later_input_of_a_collective(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    xm.all_gather([x[:, 0], x[:, 1]], output=[x[:, 1], x[:, 2]])
    assert x.tolist() == [[0, 0, 1], [3, 3, 4]]


def test_a_bad_device_count_is_named(monkeypatch):
    for text in ("0", "many"):
        monkeypatch.setenv("CPU_NUM_DEVICES", text)
        with pytest.raises(ValueError, match="CPU_NUM_DEVICES"):
            torch_xla.devices()


def test_another_name_is_refused():
    with pytest.raises(RuntimeError, match=r"already registered as 'xla'.*use torch_xla.device\(\)"):
        wick.device()


def test_one_integer_resumes_the_random_numbers(device):
    def draw():
        return torch.rand(5, device=device).tolist()

    torch_xla.manual_seed(12)
    assert xm.get_rng_state() == 12
    first, state, second = draw(), xm.get_rng_state(), draw()
    xm.set_rng_state(torch.tensor(state).item())
    with xm.fork_rng():
        assert draw() == second != first
    assert draw() == second
    torch.manual_seed(12)
    assert [draw(), draw()] == [first, second]
    xm.set_rng_state(13)
    assert not set(draw()) & set(first + second)


def test_memory_info_follows_tensors(device):
    before = xm.get_memory_info()["bytes_used"]
    tensor = torch.ones(1 << 20).to(device)
    assert xm.get_memory_info(device)["bytes_used"] == before + tensor.nbytes
    del tensor
    after = xm.get_memory_info()
    assert before == after["bytes_used"] <= after["peak_bytes_used"] - (4 << 20) < after["bytes_limit"]


@pytest.mark.parametrize(
    ("statement", "error", "advice"),
    [
        ("xm.get_stablehlo()", AttributeError, "belong to XLA itself.*torch.export"),
        ("torch_xla._XLAC._get_xla_tensors_hlo([])", AttributeError, "belong to XLA itself"),
        ("from torch_xla import save_as_stablehlo", ImportError, "belong to XLA itself"),
        ("import torch_xla.stablehlo", ModuleNotFoundError, "belong to XLA itself"),
        (
            "from torch_xla.experimental.custom_kernel import flash_attention",
            ImportError,
            "Pallas.*attention",
        ),
        ("torch_xla.unheard_of", AttributeError, "torch_xla.unheard_of is not part.*migration.md"),
    ],
)
def test_a_missing_name_says_what_to_use(statement, error, advice):
    with pytest.raises(error, match=advice):
        exec(statement)


def test_missing_names_can_be_probed_and_modules_need_no_import():
    assert torch_xla.backends.get_mat_mul_precision() == "default"
    assert not hasattr(xm, "unheard_of")
