"""Checkpoints of the devices in one process."""

import pytest
import torch
from torch import nn

import wick
from spmd_helpers import assert_holds, line, sharded, square
from wick import spmd

pytestmark = pytest.mark.usefixtures("devices")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_checkpoint_loads_under_any_other_sharding_without_a_program(dtype, tmp_path):
    whole = torch.arange(15).view(3, 5).to(dtype)
    spmd.save({"tensor": sharded(whole, square(), "y", None), "step": 7}, tmp_path)
    for spec, tiles in [((None, "x"), (1, 2)), ((("x", "y"), None), (4, 1)), ((None, None), (1, 1))]:
        target = sharded(torch.zeros_like(whole), square(), *spec)
        state, earlier = {"tensor": target, "step": 0}, target.clone()
        wick.metrics.reset()
        spmd.load(state, tmp_path)
        assert wick.metrics.counters()["compiles"] == 0 or spec == (None, None)
        assert state["step"] == 7
        assert_holds(target, whole, tiles)
        assert not earlier.cpu().any()


def test_a_model_from_the_meta_device_and_a_fresh_optimizer_load_by_shard(tmp_path):
    model = nn.Linear(6, 8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.ones(6)).square().sum().backward()
    optimizer.step()
    spmd.save({"model": model, "optimizer": optimizer}, tmp_path)

    empty = nn.Linear(6, 8, device="meta").to_empty(device=wick.device())
    spmd.mark_sharding(empty.weight, line(), ("x", None))
    fresh = torch.optim.Adam(empty.parameters())
    spmd.load({"model": empty, "optimizer": fresh}, tmp_path)
    assert_holds(empty.weight, model.weight, (4, 1))
    assert_holds(fresh.state[empty.weight]["exp_avg"], optimizer.state[model.weight]["exp_avg"], (4, 1))
    assert fresh.state[empty.bias]["step"] == 1
    assert fresh.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


def test_a_save_that_fails_leaves_the_last_one(tmp_path):
    tensor = sharded(torch.zeros(8), line(), "x")
    for _ in range(3):
        spmd.save({"tensor": tensor.add_(1)}, tmp_path)
        with pytest.raises(RuntimeError, match="could not save the checkpoint.*pickle"):
            spmd.save({"tensor": tensor + 10, "function": lambda: None}, tmp_path)
    spmd.load({"tensor": tensor.zero_()}, tmp_path)
    assert_holds(tensor, torch.full((8,), 3.0), (4,))


def test_a_checkpoint_that_does_not_fit_is_named(tmp_path):
    tensor = sharded(torch.zeros(8), line(), "x")
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        spmd.load({"tensor": tensor}, tmp_path)
    spmd.save({"tensor": torch.ones(6)}, tmp_path)
    with pytest.raises(RuntimeError, match="Size mismatch"):
        spmd.load({"tensor": tensor}, tmp_path)
    with pytest.raises(RuntimeError, match="Missing key.*other"):
        spmd.load({"other": tensor}, tmp_path)
