"""Training loops that fail at random points and go on. After each batch the device must be where eager is."""

import contextlib
import random
import resource
import threading
from dataclasses import dataclass, replace

import torch
from torch import nn, optim
from torch.nn import functional

from wick import _native

WORDS, WIDTH, CLASSES, ROWS = 7, 8, 5, 6

# The options keep rounding from being magnified.
OPTIMIZERS = {
    "SGD": (optim.SGD, {}),
    "SGD with momentum": (optim.SGD, {"momentum": 0.9}),
    "Adam": (optim.Adam, {"eps": 1e-2}),
    "AdamW": (optim.AdamW, {"eps": 1e-2, "amsgrad": True}),
    "NAdam": (optim.NAdam, {"eps": 1e-2}),
    "RMSprop": (optim.RMSprop, {"eps": 1e-1, "momentum": 0.5}),
}
FUSED = ("SGD", "SGD with momentum", "Adam", "AdamW")
ORDERS = (
    ("zero_grad", "forward", "backward", "step"),
    ("forward", "zero_grad", "backward", "step"),
    ("forward", "backward", "step", "zero_grad"),
)
# How labels and words reach their op.
ROUTES = {
    "at hand": lambda numbers, x: numbers,
    "sliced": lambda numbers, x: torch.stack([numbers.cpu() + 99, numbers.cpu()], 1).to(x.device)[:, 1],
    "shifted": lambda numbers, x: functional.pad(numbers, (1, 0), value=-100)[1:] + 0,
    "rounded": lambda numbers, x: (numbers + 0.25).floor().long(),
    "from the model": lambda numbers, x: numbers + (x.detach().flatten()[0] * 0).long(),
}
FAULTS = ("label", "word", "early memory", "late memory", "allocation", "other thread")


@dataclass(frozen=True)
class Batch:
    seed: int
    fault: str | None


@dataclass(frozen=True)
class Loop:
    optimizer: str
    form: dict
    order: tuple
    route: str
    accumulates: int  # batches to a step
    sets_to_none: bool
    reads_loss: bool
    batches: tuple


def draw(seed):
    rng = random.Random(f"training {seed}")
    name, accumulates = rng.choice(list(OPTIMIZERS)), rng.choice((1, 1, 2, 3))
    forms = [{"foreach": False}, {"foreach": True}, *[{"fused": True}] * (name in FUSED)]
    loop = Loop(
        name,
        rng.choice(forms),
        rng.choice(ORDERS),
        rng.choice(list(ROUTES)),
        accumulates,
        rng.random() < 0.6,
        rng.random() < 0.4,
        (),
    )

    def fault_of(number):
        """Lack of memory shows only at a barrier, which may belong to a later batch."""
        fault = rng.choice(FAULTS) if rng.random() < 0.4 else None
        has_barrier = loop.reads_loss or (number + 1) % accumulates == 0
        return None if fault and "memory" in fault and not has_barrier else fault

    return replace(loop, batches=tuple(Batch(rng.randrange(1 << 30), fault_of(i)) for i in range(9)))


@contextlib.contextmanager
def scarce_memory(spare=1 << 30):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def oversized(x):
    """`x`, by way of 128 GiB that no fusion avoids."""
    return x + x.detach().flatten()[0].expand(1 << 35).cumsum(0)[-1] * 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.first, self.second = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)
        self.hidden, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, CLASSES)

    def forward(self, x, words, labels, route, fault):
        x = self.first(oversized(x) if fault == "early memory" else x)
        x = self.hidden(x + self.words(route(words, x))).tanh()
        x = self.head(self.second(oversized(x) if fault == "late memory" else x))
        return functional.cross_entropy(x, route(labels, x))


class Trainer:
    def __init__(self, loop, device):
        torch.manual_seed(0)
        self.loop, self.device, self.model = loop, device, Model().to(device)
        kind, options = OPTIMIZERS[loop.optimizer]
        self.optimizer = kind(self.model.parameters(), lr=0.02, **options, **loop.form)

    def data(self, batch):
        generator = torch.Generator().manual_seed(batch.seed)
        x = torch.randn(ROWS, WIDTH, generator=generator)
        words, labels = (torch.randint(count, (ROWS,), generator=generator) for count in (WORDS, CLASSES))
        labels[batch.seed % 2] = -100
        if batch.fault in ("label", "word"):
            (labels if batch.fault == "label" else words)[batch.seed % ROWS] = 9 if batch.seed % 5 else -3
        return [tensor.to(self.device) for tensor in (x, words, labels)]

    def serve_badly(self):
        with contextlib.suppress(IndexError):
            self.model.head.bias.detach()[ROUTES[self.loop.route](*[torch.tensor([99]).to(self.device)] * 2)]

    def step(self, batch, must_fail):
        """Eager has no allocation to fail, so it is told whether the device's did."""
        if must_fail:
            raise MemoryError
        if batch.fault == "allocation" and self.device != "cpu":
            _native.fail_allocation_after(batch.seed % (20, 200, 600)[batch.seed % 3])
        try:
            self.optimizer.step()
        finally:
            _native.fail_allocation_after(-1)

    def run(self, number, batch, step_must_fail):
        loop = self.loop
        starts, ends = number % loop.accumulates == 0, (number + 1) % loop.accumulates == 0
        for action in loop.order:
            if action == "zero_grad" and (ends if loop.order[-1] == action else starts):
                self.optimizer.zero_grad(loop.sets_to_none)
            elif action == "forward":
                loss = self.model(*self.data(batch), ROUTES[loop.route], batch.fault)
            elif action == "backward":
                loss.backward()
                if batch.fault == "other thread":
                    (thread := threading.Thread(target=self.serve_badly)).start()
                    thread.join()
                if loop.reads_loss:
                    loss.item()
            elif action == "step" and ends:
                self.step(batch, step_must_fail)

    def train(self, number, batch, step_must_fail=False):
        """The kind of error that the batch met, if any."""
        try:
            with scarce_memory() if "memory" in str(batch.fault) else contextlib.nullcontext():
                self.run(number, batch, step_must_fail)
        except IndexError:
            return "index"
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "allocate" not in str(error):
                raise
            return "memory"
        return None

    def state(self):
        gradients = {name: parameter.grad for name, parameter in self.model.named_parameters()}
        return self.model.state_dict(), self.optimizer.state_dict()["state"], gradients


def fault(loop, device):
    """How the device strays from eager, or None."""
    ours, eager = Trainer(loop, device), Trainer(loop, "cpu")
    for number, batch in enumerate(loop.batches):
        try:
            error = ours.train(number, batch)
            expected = eager.train(number, batch, batch.fault == "allocation" and error == "memory")
            assert error == expected, f"the error is {error}, but eager's is {expected}"
            if error and loop.order[1] == "zero_grad" and number % loop.accumulates == 0:
                for trainer in (ours, eager):  # eager has not come to this call, and the device may have
                    trainer.optimizer.zero_grad(loop.sets_to_none)
            if batch.seed % 4 == 0 or error or batch is loop.batches[-1]:  # reading is a barrier too
                torch.testing.assert_close(
                    ours.state(), eager.state(), rtol=1e-3, atol=1e-4, check_device=False
                )
        except Exception as error:
            return f"batch {number}: {type(error).__name__}: {str(error)[:400]}"
    return None


def shrink(loop, device):
    """Takes away the faults that it can do without."""
    for number, batch in enumerate(loop.batches):
        batches = (*loop.batches[:number], replace(batch, fault=None), *loop.batches[number + 1 :])
        if batch.fault and fault(simpler := replace(loop, batches=batches), device):
            loop = simpler
    return loop
