import pytest
import torch

import wick

pytest.importorskip("sklearn")

from examples.train_digits import Trainer, main

on_both_front_ends = pytest.mark.parametrize("front_end", ["device", "compile"])


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    wick.metrics.reset()


@pytest.fixture(scope="module")
def eager():
    trainer = Trainer("eager")
    trainer.train(200)
    return trainer


@on_both_front_ends
def test_the_loss_follows_eager_and_reaches_its_accuracy(front_end, eager):
    trainer = Trainer(front_end)
    trainer.train(3)
    compiles = wick.metrics.counters()["compiles"]
    trainer.train(200)
    assert wick.metrics.counters()["compiles"] == compiles
    assert wick.metrics.counters()["executions"] >= 200

    losses, expected = torch.tensor(trainer.losses), torch.tensor(eager.losses)
    torch.testing.assert_close(losses[:3], expected[:3], rtol=1e-4, atol=0)
    # Later on, a ReLU that flips on a rounding error sets the two runs slightly apart.
    torch.testing.assert_close(losses, expected, rtol=0.05, atol=1e-3)
    assert (losses / expected - 1).abs().mean() < 0.02
    assert eager.accuracy() > 0.98
    assert trainer.accuracy() >= eager.accuracy() - 1.5 / 360  # One digit may lie on the boundary.
    assert wick.metrics.fallbacks() == {}


@on_both_front_ends
def test_a_resumed_run_gives_the_same_bits(front_end, tmp_path):
    def run(steps, save, *more):
        options = ["--front-end", front_end, "--dropout", "0.3", "--steps", str(steps)]
        main([*options, "--save", str(tmp_path / save), *more])
        return torch.load(tmp_path / save, map_location="cpu")

    whole = run(12, "whole.pt")
    run(5, "half.pt")
    resumed = run(12, "resumed.pt", "--resume", str(tmp_path / "half.pt"), "--seed", "1")
    assert resumed["losses"] == whole["losses"]
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
    torch.testing.assert_close(resumed["optimizer"]["state"], whole["optimizer"]["state"], rtol=0, atol=0)


def test_a_missing_checkpoint_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--resume", str(tmp_path / "nothing.pt")])
    assert "nothing.pt" in capsys.readouterr().err
