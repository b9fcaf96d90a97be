"""Trains while another process presses Ctrl-C at random moments: interrupted_training.py FRONT_END PRESSES.

Each press must arrive as one KeyboardInterrupt. The weights and momenta must then be ones that eager could
have had at some point of the step, and the step, taken again, must give an undisturbed one's bits.
"""

import collections
import os
import random
import signal
import sys
import time

import torch
from torch import nn

import wick

MOMENTUM = 0.9


def start_presser():
    """Returns the pipe that takes each press's delay."""
    reader, writer = os.pipe()
    if os.fork():
        return writer
    os.close(writer)
    for line in os.fdopen(reader):
        time.sleep(float(line))
        os.kill(os.getppid(), signal.SIGINT)
    os._exit(0)


class Training:
    def __init__(self, front_end):
        self.device = "cpu" if front_end == "compile" else wick.device()
        self.model = nn.Sequential(
            *(nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 32), nn.GELU()),
            nn.Linear(32, 4),
        ).to(self.device)
        self.forward = self.model
        if front_end != "device":
            # With any backend, Dynamo takes an exception in one of its guards for a mismatch, and drops it.
            options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
            self.forward = torch.compile(self.model, backend="wick", options=options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=MOMENTUM)
        self.phase = "between steps"

    def step(self, images, labels):
        self.optimizer.zero_grad()
        logits = self.forward(images.to(self.device))
        loss = nn.functional.cross_entropy(logits, labels.to(self.device))
        loss = loss + torch.linalg.slogdet(logits[:4] + 9 * torch.eye(4, device=self.device))[1]  # falls back
        self.phase = "backward"
        loss.backward()
        self.phase = "optimizer"
        self.optimizer.step()
        self.phase = "between steps"

    def tensors(self):
        weights = list(self.model.parameters())
        return weights + [self.optimizer.state[weight]["momentum_buffer"] for weight in weights]

    def state(self):
        return [tensor.detach().to("cpu", copy=True) for tensor in self.tensors()]

    def restore(self, state):
        for tensor, saved in zip(self.tensors(), state, strict=True):
            tensor.detach().copy_(saved)


def batch(size):
    return torch.randn(size, 2, 8, 8), torch.randint(4, (size,))


def interrupt(training, data, presser, delay):
    """Returns the phase that the press met."""
    training.phase = "forward"
    try:
        os.write(presser, f"{delay}\n".encode())
        training.step(*data)
        time.sleep(30)
    except KeyboardInterrupt:
        torch.set_grad_enabled(True)  # PyTorch's optimizers can be left with it off, on any device
        return training.phase
    raise AssertionError("a Ctrl-C was lost")


def main(front_end, presses):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    presser, phases = start_presser(), collections.Counter()
    torch.manual_seed(0)
    random.seed(0)
    torch.set_num_threads(2)
    training = Training(front_end)
    for _ in range(3):
        training.step(*batch(16))
    seconds, size = [0.002, 0.02], 16
    while phases.total() - phases["between steps"] < presses:
        is_new = front_end == "device" and random.random() < 0.2  # a new size is lowered and compiled
        size += is_new
        data, before = batch(size if is_new else 16), training.state()
        start = time.process_time()
        phase = interrupt(training, data, presser, random.uniform(0, seconds[is_new]))
        # Keeps most presses inside a step.
        seconds[is_new] = time.process_time() - start if phase == "between steps" else seconds[is_new] * 1.1
        phases[phase] += 1
        found = training.state()
        training.restore(before)
        training.step(*data)
        after = training.state()
        for old, now, new in zip(before, found, after, strict=True):
            allowed = {"optimizer": [old, old * MOMENTUM, new], "between steps": [new]}.get(phase, [old])
            assert any(torch.equal(now, each) for each in allowed), f"a tensor was damaged in the {phase}"
        training.restore(before)
        training.step(*data)
        assert all(map(torch.equal, training.state(), after)), (
            f"the step after one cut in the {phase} differs"
        )
    print(dict(phases))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
