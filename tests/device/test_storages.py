"""Storages, saving and loading."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn

import wick
from device_helpers import assert_equal, run_script


@pytest.mark.parametrize("zipped", [True, False])
def test_save_and_load(device, zipped, tmp_path):
    x = torch.arange(6.0, device=device).view(2, 3) * 2
    values = [x, x.T[1:], torch.empty(0, device=device), nn.Parameter(x.half())]
    torch.save(values, tmp_path / "values.pt", _use_new_zipfile_serialization=zipped)
    for location in (None, "cpu", device, "wick", {"cpu": "wick:0"}):
        loaded = torch.load(tmp_path / "values.pt", map_location=location)
        assert {t.device.type for t in loaded} == {"cpu" if location in (None, "cpu") else "wick"}
        assert [(t.tolist(), t.stride()) for t in loaded] == [(t.tolist(), t.stride()) for t in values]
        loaded[1].zero_()
        assert loaded[0].tolist() == [[0, 0, 0], [6, 0, 0]]


def test_pickle_keeps_the_device(device):
    x = torch.randn(3, 2)
    assert_equal(pickle.loads(pickle.dumps(x.to(device).T)), x.T)
    assert pickle.loads(pickle.dumps(x.to(device).untyped_storage())).device == device
    assert pickle.loads(pickle.dumps(x)).is_cpu


def test_state_dicts_move_both_ways(device):
    lazy, eager = (nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)) for _ in range(2))
    lazy.to(device).load_state_dict(eager.state_dict())
    assert_equal(lazy[0].weight, eager[0].weight)
    lazy(torch.randn(2, 2, 5, 5, device=device))
    eager.load_state_dict(lazy.state_dict())
    assert_equal(lazy[1].running_mean, eager[1].running_mean)
    assert eager[1].num_batches_tracked == 1


def test_a_checkpoint_loads_without_wick(device, tmp_path):
    torch.save({"x": torch.ones(2, device=device) * 3}, tmp_path / "checkpoint.pt")
    script = """
        import sys, torch
        print(torch.load(sys.argv[1])["x"], "wick" in sys.modules)
    """
    assert run_script(script, tmp_path / "checkpoint.pt") == "tensor([3., 3.]) False\n"


def test_storage_methods(device):
    storage = torch.UntypedStorage([1, 2, 3, 4], device=device)
    copy = storage.clone()
    storage[0] = 9
    assert (storage.device, storage.tolist(), copy.cpu().tolist()) == (device, [9, 2, 3, 4], [1, 2, 3, 4])
    assert storage.resize_(6).tolist()[:4] == [9, 2, 3, 4]
    assert storage.fill_(7).tolist() == [7] * 6
    assert (storage.new().nbytes(), storage.new().device) == (0, device)
    assert torch.UntypedStorage(5, device="wick").nbytes() == 5
    assert torch.UntypedStorage([5]).to(device=device).tolist() == [5]
    assert torch.UntypedStorage(3).device.type == "cpu"


def test_a_tensor_on_a_storage_that_shrank(device):
    x = torch.ones(8, device=device)
    x.untyped_storage().resize_(4)
    for use in (x.cpu, x.exp, lambda: x.unique(dim=0), x.zero_):
        with pytest.raises((ValueError, RuntimeError)):
            use()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("typed", [False, True])
def test_no_storage_method_crashes(device, typed):
    def new_storage():
        x = torch.ones(4, device=device)
        return x.storage() if typed else x.untyped_storage()

    names = [name for name in dir(new_storage()) if not name.startswith("_")]
    for name in [*names, *wick._torch_private.RAW_STORAGE_METHODS]:
        for arguments in [(), (2,), (torch.float32,)]:
            with contextlib.suppress(Exception):
                getattr(new_storage(), name)(*arguments)
    assert torch.ones(2, device=device).tolist() == [1, 1]


def test_other_ways_to_the_memory(device):
    x = torch.ones(4, device=device)
    assert torch._lazy_clone(x).add_(1).tolist() == [2] * 4
    torch.from_dlpack(torch.to_dlpack(x)).add_(2)
    assert x.tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="different device"):
        x.set_(torch.ones(4).untyped_storage())
    with pytest.raises(RuntimeError, match="different device"):
        torch.ones(4).set_(x)


@pytest.mark.parametrize("rows", [slice(1, 4), slice(0, 3), slice(2, 5)])
def test_a_storage_that_is_part_of_another(device, rows):
    def use(whole):
        part = torch.from_dlpack(torch.to_dlpack(whole[rows]))
        storage = part.untyped_storage()
        copies = (storage.clone(), copy.copy(storage), whole.untyped_storage()[12:48])
        read = [part.new_empty(0).set_(each) for each in copies] + [pickle.loads(pickle.dumps(part))]
        read += [torch.linalg.det(part), part[1].to(torch.complex64), part + 0, copy.deepcopy(part)]
        read += [torch.from_dlpack(torch.to_dlpack(read[5][1:]))]
        read = [each.to("cpu", copy=True) for each in read]
        torch.linalg.inv(whole[1:4] * 2, out=part)
        part.view(-1)[1:].copy_(whole.view(-1)[:1].to(torch.complex64).real.expand(8))
        return [*read, whole.cpu()]

    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(use(x.to(device)), use(x))
