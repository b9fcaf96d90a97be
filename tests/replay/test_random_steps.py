"""Random training steps, with random changes of state between calls, against the undecorated function."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

import wick

OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.05),
    lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    lambda weights: torch.optim.Adam(weights, 0.01),
    lambda weights: torch.optim.Adam(weights, 0.01, amsgrad=True, foreach=False, weight_decay=0.1),
    lambda weights: torch.optim.AdamW(weights, 0.01),
    lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
    lambda weights: torch.optim.RMSprop(weights, 0.01, momentum=0.5),
    lambda weights: torch.optim.Adagrad(weights, 0.05, lr_decay=0.01),
    lambda weights: torch.optim.Adamax(weights, 0.01),
    lambda weights: torch.optim.NAdam(weights, 0.01),
    lambda weights: torch.optim.RAdam(weights, 0.01),
]
SCHEDULES = [
    lambda optimizer: None,
    lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.97),
    lambda optimizer: lr_scheduler.StepLR(optimizer, 25, 0.5),
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 300),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 30)),
]
LAYERS = [nn.ReLU, nn.Tanh, nn.GELU, nn.Dropout, lambda: nn.BatchNorm1d(6), lambda: nn.LayerNorm(6)]


class Program:
    """Two with one seed make the same choices."""

    def __init__(self, seed, decorate):
        self.random = choose = random.Random(seed)
        torch.manual_seed(seed)
        self.device = wick.device()
        layers = [layer() for layer in choose.sample(LAYERS, 2)]
        self.model = nn.Sequential(nn.Linear(4, 6), *layers, nn.Linear(6, 3)).to(self.device)
        self.make_optimizer, self.make_schedule = OPTIMIZERS[seed % len(OPTIMIZERS)], choose.choice(SCHEDULES)
        self.start_optimizer()
        self.zeroes, self.clips, self.validates, self.reads = (choose.random() < 0.4 for _ in range(4))
        self.schedules_inside, self.weight_moves = choose.random() < 0.3, choose.random() < 0.5
        self.options = {"smoothing": 0.0, "noise": 0.1}
        self.rows, self.weight, self.steps, self.context = 5, 0.5, 0, contextlib.nullcontext
        self.average = torch.zeros(3).to(self.device)
        self.saved, self.hooks, self.held = None, [], []
        self.step = decorate(self.body)

    def start_optimizer(self):
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.schedule = self.make_schedule(self.optimizer)

    def body(self, batch, weight):
        x, labels = batch["x"], batch["labels"][0]
        logits = self.model(x + self.options["noise"] * torch.randn_like(x)).float()
        loss = weight * functional.cross_entropy(logits, labels, label_smoothing=self.options["smoothing"])
        if self.validates:
            loss = loss - 0.01 * torch.distributions.Categorical(logits=logits).entropy().mean()
        if loss.requires_grad:
            self.optimizer.zero_grad(set_to_none=not self.zeroes)
            loss.backward()
            if self.clips:
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            if self.schedule and self.schedules_inside:
                self.schedule.step()
        self.steps += 1
        self.average = 0.9 * self.average + 0.1 * logits.detach().mean(0)
        return {"loss": loss.item() if self.reads else loss, "guesses": (logits.argmax(1), self.steps)}

    def call(self):
        labels = torch.randint(3, (self.rows,))
        if is_bad := self.random.random() < 0.02:
            labels[0] = 7
        self.weight *= 1.01 if self.weight_moves else 1
        batch = {"x": torch.randn(self.rows, 4).to(self.device), "labels": [labels.to(self.device)]}
        with self.context(), pytest.raises(IndexError) if is_bad else contextlib.nullcontext():
            result = self.step(batch, weight=self.weight)
        if self.schedule and not self.schedules_inside:
            self.schedule.step()
        return None if is_bad else result

    def change(self):
        changes = [name for name in vars(Program) if name.startswith("change_")]
        getattr(self, self.random.choice(changes))()

    def change_mode(self):
        self.random.choice([self.model, *self.model]).train(self.random.random() < 0.5)

    def change_checkpoint(self):
        if self.saved and self.saved[0] is self.optimizer:
            self.model.load_state_dict(copy.deepcopy(self.saved[1]))
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[2]))
        self.saved = self.optimizer, *copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def change_parameter(self):
        self.model[0].weight = nn.Parameter(torch.randn(6, 4).to(self.device))
        if self.random.random() < 0.5:
            self.start_optimizer()

    def change_data(self):
        self.model[-1].bias.data = torch.randn(3).to(self.device)
        self.model[0].bias.data.mul_(0.5)

    def change_frozen(self):
        parameter = self.random.choice([*self.model[0].parameters(), self.model[-1].bias])
        parameter.requires_grad_(not parameter.requires_grad)

    def change_gradients(self):
        self.model.zero_grad(set_to_none=self.random.random() < 0.5)

    def change_holders(self):
        gradient = self.model[-1].weight.grad
        if gradient is not None:
            self.held.append(self.random.choice([gradient, gradient[0], gradient.detach(), gradient.clone()]))
        self.held.append(self.model[-1].weight.detach().clone())

    def change_hooks(self):
        if self.hooks:
            self.hooks.pop().remove()
        elif self.random.random() < 0.5:
            self.hooks.append(self.model[0].register_forward_hook(lambda module, x, y: y * 2))
        else:
            self.hooks.append(self.model[-1].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1)))

    def change_options(self):
        self.options[self.random.choice([*self.options])] = self.random.choice([0.0, 0.1, 0.2])

    def change_rates(self):
        group = self.optimizer.param_groups[0]
        group["lr"], group["weight_decay"] = self.random.uniform(0, 0.02), self.random.choice([0, 0.05])

    def change_context(self):
        contexts = [contextlib.nullcontext, torch.no_grad, lambda: torch.autocast("wick", torch.bfloat16)]
        self.context = self.random.choice(contexts) if self.context is contextlib.nullcontext else contexts[0]

    def change_rows(self):
        self.rows = self.random.choice([2, 5, 8])

    def change_seed(self):
        torch.manual_seed(self.random.randrange(3))

    def state(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        own = self.steps, self.average, self.held, torch.wick.get_rng_state()
        return self.model.state_dict(), self.optimizer.state_dict(), gradients, own


def bits(tree):
    if isinstance(tree, torch.Tensor):
        return tree.dtype, tree.stride(), tree.detach().cpu().numpy().tobytes()
    if isinstance(tree, dict):
        return {key: bits(value) for key, value in tree.items()}
    return [*map(bits, tree)] if isinstance(tree, list | tuple) else (type(tree), repr(tree))


def history(seed, decorate, calls):
    program = Program(seed, decorate)
    for call in range(calls):
        if call > 8 and program.random.random() < 0.12:
            program.change()
        yield bits((program.call(), program.state()))


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    "seed", [*range(11), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(11, 99))]
)
def test_state_that_changes_between_calls_gives_the_bits_of_the_undecorated_step(seed):
    calls = 60
    expected = [*history(seed, lambda function: function, calls)]
    for call, state in enumerate(history(seed, wick.replay, calls)):
        assert state == expected[call], f"call {call}"
    assert wick.metrics.counters()["replays"] >= 4
