import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import wick
from examples import train_sharded
from spmd_helpers import forked
from wick.spmd import _programs

STEPS = 6


def train(splits, steps, compiled=False):
    os.environ["WICK_NUM_DEVICES"] = "4"
    results = {}
    for split in splits:
        trainer = train_sharded.Trainer(split, compiled=compiled)
        losses = [trainer.step() for _ in range(steps)]
        program = _programs.take_last()
        results[split] = losses, program and program.costs[0]
    assert wick.metrics.fallbacks() == {}
    return results


@pytest.fixture(scope="module")
def runs():
    with forked(train, (train_sharded.SPLITS, STEPS)) as [(_, result)]:
        return result()


@pytest.mark.parametrize("split", ["data", "tensor", "full"])
def test_each_split_follows_the_loss_of_one_device_with_its_own_collectives(split, runs):
    (losses, cost), (expected, _) = runs[split], runs["none"]
    assert expected[-1] < 0.8 * expected[0]
    assert losses == pytest.approx(expected, rel=1e-4)
    assert cost.unpartitioned_ops == 0
    assert ("reduce_scatter" if split == "full" else "all_reduce") in cost.counts
    # The tensor split leaves the head whole: each device does all of its three products, and not a quarter.
    head = 3 * train_sharded.BATCH_SIZE * train_sharded.LENGTH * 64 * train_sharded.BYTES
    assert cost.multiplies <= runs["data"][1].multiplies + (3 * head // 4 if split == "tensor" else 0)


@pytest.mark.slow
def test_the_compiled_model_trains_alike(runs):
    with forked(train, (["data", "tensor", "full"], STEPS, True)) as [(_, result)]:
        for losses, _ in result().values():
            assert losses == pytest.approx(runs["none"][0], rel=1e-4)


@pytest.mark.slow
def test_the_same_script_under_torchrun(runs, tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    options = ["--split", "full", "--steps", str(STEPS), "--save", str(tmp_path)]
    done = subprocess.run(
        [sys.executable, *launcher, train_sharded.__file__, *options],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    [last] = re.findall(r"to (\d\.\d+)", done.stdout)
    assert float(last) == pytest.approx(runs["none"][0][-1], abs=1e-3)
    assert "{devices=[2,1]0,1}" in done.stdout
    assert Path(tmp_path, ".metadata").is_file()
