import pytest
import torch

import wick
from wick._device import capture


def step(weight, velocity, x):
    error = x @ weight - 1
    velocity.mul_(0.9).add_(x.T @ error)
    weight.sub_(velocity, alpha=0.01)
    return error.square().mean()


def test_a_captured_training_step_updates_its_tensors():
    torch.manual_seed(0)
    expected = [torch.randn(4, 3), torch.randn(4, 3), torch.randn(5, 4)]
    traced = [tensor.to(wick.device()) for tensor in expected]
    pending = capture.Capture([step(*traced), *traced[:2]])
    replay = capture.Replay(pending, write_count=2)
    wick.sync()

    state = [tensor.to(wick.device()) for tensor in expected[:2]]
    for _ in range(3):
        x = torch.randn(5, 4)
        given = dict(zip(map(capture.tensor_id, traced), [*state, x.to(wick.device())], strict=True))
        (loss,) = replay([given.get(source.holder, source.tensor) for source in pending.sources])
        torch.testing.assert_close(loss.cpu(), step(*expected[:2], x))
    torch.testing.assert_close([tensor.cpu() for tensor in state], expected[:2])


def test_a_write_to_part_of_a_tensor_is_refused():
    part = torch.ones(4).to(wick.device())[1:].add_(1)
    with pytest.raises(RuntimeError, match="contiguous and whole"):
        capture.Replay(capture.Capture([part]), write_count=1)
