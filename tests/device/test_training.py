"""Training on the device."""

import copy
import io

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import wick
from device_helpers import assert_equal, assert_same, count, pending


def small_network(dropout=0.0):
    features = [nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.AvgPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(dropout), nn.Linear(72, 5))


def batch(step, device):
    generator = torch.Generator().manual_seed(step)
    images, labels = torch.randn(6, 2, 8, 8, generator=generator), torch.randint(5, (6,), generator=generator)
    return images.to(device), labels.to(device)


def loss_of(model, step):
    images, labels = batch(step, next(model.parameters()).device)
    return functional.cross_entropy(model(images), labels)


def train_step(model, optimizer, step):
    optimizer.zero_grad()
    loss = loss_of(model, step)
    loss.backward()
    optimizer.step()
    return loss


def twins(device, model):
    return copy.deepcopy(model).to(device), model


def assert_same_gradients(lazy, eager):
    for actual, expected in zip(lazy.parameters(), eager.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            assert_same(actual.grad, expected.grad)
            assert actual.grad.stride() == expected.grad.stride()


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.01, "nesterov": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adagrad": {},
    "Adadelta": {},
    "Adamax": {},
    "ASGD": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
}
VARIANTS = [
    *((name, {}) for name in OPTIMIZERS),
    *((name, {"foreach": False}) for name in ("SGD", "Adam", "AdamW", "RMSprop")),
    *((name, {"fused": True}) for name in ("SGD", "Adam", "AdamW", "Adagrad")),
]


@pytest.mark.parametrize(("name", "variant"), VARIANTS, ids=str)
def test_optimizers_follow_eager_and_stop_compiling(device, name, variant):
    models, compiles = twins(device, small_network()), []
    for model in models:
        optimizer = getattr(optim, name)(model.parameters(), lr=0.01, **OPTIMIZERS[name], **variant)
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        for step in range(7):
            train_step(model, optimizer, step)
            schedule.step()
            compiles.append(count("compiles"))
    assert wick.metrics.fallbacks() == {}
    assert compiles[2] == compiles[-1]
    for actual, expected in zip(*(model.state_dict().values() for model in models), strict=True):
        assert_same(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["LBFGS", "Adafactor"])
def test_optimizers_that_read_values(device, name):
    models = twins(device, nn.Linear(4, 3))
    for model in models:
        optimizer = getattr(optim, name)(model.parameters(), **({"max_iter": 2} if name == "LBFGS" else {}))

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = model(torch.eye(4, device=model.weight.device)).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_same(*(model.weight for model in models))


def test_a_step_is_one_program_that_updates_in_place(device):
    model, total = small_network(dropout=0.2).to(device), torch.zeros((), device=device)
    optimizer = optim.AdamW(model.parameters())
    for step in range(12):
        if step == 3:
            wick.metrics.reset()
            addresses = [wick._native.device_peek(p).data_ptr() for p in model.parameters()]
        optimizer.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        total += loss.detach()
        if step % 5 == 4:
            assert loss.item() > 0
    assert (count("executions"), count("compiles"), wick.metrics.fallbacks()) == (9, 0, {})
    assert addresses == [wick._native.device_peek(p).data_ptr() for p in model.parameters()]


def test_a_cpu_optimizer_is_no_barrier(device):
    x, model = torch.ones(2, device=device), nn.Linear(1, 1)
    optim.SGD(model.parameters()).step()
    assert pending() == 1
    del x


@pytest.mark.parametrize("steps", [600, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("by_hand", [False, True])
def test_memory_is_flat_without_sync(device, by_hand, steps):
    model, total, usage = small_network().to(device), torch.zeros((), device=device), []
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, step % 10)
        loss.backward()
        if by_hand:
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
        else:
            optimizer.step()
        total += loss.detach()
        usage.append((wick._native.pool_bytes_in_use(), pending(), count("compiles")))
    for column in zip(*usage, strict=True):
        assert max(column[steps // 2 :]) <= 1.02 * max(column[: steps // 2])
    assert 0 < total.item() < 2 * steps


def test_a_resumed_run_has_the_same_bits(device):
    def start():
        model = small_network(dropout=0.3).to(device)
        return model, optim.AdamW(model.parameters(), lr=0.01)

    model, optimizer = start()
    file = io.BytesIO()
    for step in range(8):
        if step == 4:
            torch.save([model.state_dict(), optimizer.state_dict(), torch.wick.get_rng_state()], file)
        train_step(model, optimizer, step)

    for location in ("cpu", device):
        resumed, optimizer = start()
        weights, state, random_state = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        resumed.load_state_dict(weights)
        optimizer.load_state_dict(state)
        torch.wick.set_rng_state(random_state)
        for step in range(4, 8):
            train_step(resumed, optimizer, step)
        for actual, expected in zip(resumed.state_dict().values(), model.state_dict().values(), strict=True):
            assert_equal(actual, expected.cpu())


def accumulate(model):
    for step in range(3):
        loss_of(model, step).backward()


def with_hooks(model):
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    model[-1].register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,))
    loss_of(model, 0).backward()


def twice_through_one_graph(model):
    loss = loss_of(model, 0)
    loss.backward(retain_graph=True)
    loss.item()
    loss.backward()


def gradient_penalty(model):
    grads = torch.autograd.grad(loss_of(model, 0), list(model.parameters()), create_graph=True)
    sum(grad.square().sum() for grad in grads).mul(0.1).backward()


def frozen_features(model):
    model[:2].requires_grad_(False).eval()
    loss_of(model, 0).backward()


def non_contiguous_parameters(model):
    model.to(memory_format=torch.channels_last)
    model[-1].weight.data = model[-1].weight.data.T.contiguous().T
    loss_of(model, 0).backward()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def custom_function(model):
    Cube.apply(loss_of(model, 0) / 2).backward()


@pytest.mark.parametrize(
    "backward",
    [
        accumulate,
        with_hooks,
        twice_through_one_graph,
        gradient_penalty,
        frozen_features,
        non_contiguous_parameters,
        custom_function,
    ],
)
def test_what_real_loops_do(device, backward):
    models = twins(device, small_network())
    for model in models:
        backward(model)
    assert_same_gradients(*models)
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_dropout_mask(device, reentrant):
    x = torch.ones(500, device=device, requires_grad=True)
    y = checkpoint(lambda t: functional.dropout(t * 3).square(), x, use_reentrant=reentrant)
    torch.rand(3, device=device)
    y.sum().backward()
    assert_equal(x.grad, 2 * y.cpu())


def test_autocast_follows_the_cpus(device):
    models, outputs = twins(device, small_network()), []
    for model in models:
        images, labels = batch(0, next(model.parameters()).device)
        with torch.autocast(images.device.type, dtype=torch.bfloat16):
            logits = model(images)
            loss = functional.cross_entropy(logits, labels)
            outputs.append(
                [logits, loss, torch.cat([logits, logits.float()]), logits.double() @ logits.double().T]
            )
        loss.backward()
        outputs[-1].append(model[0].weight.grad)
    assert outputs[0][0].dtype == torch.bfloat16
    for actual, expected in zip(*outputs, strict=True):
        assert_same(actual, expected, rtol=0.05, atol=0.02)
    assert wick.metrics.fallbacks() == {}


def smoothed(model):
    for name, child in model.named_children():
        if isinstance(child, nn.ReLU | nn.MaxPool2d):
            setattr(model, name, nn.SiLU() if isinstance(child, nn.ReLU) else nn.AvgPool2d(3, 2, 1))
        smoothed(child)
    return model


@pytest.mark.parametrize("size", [64, pytest.param(224, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("change", "bound"), [(smoothed, 1e-4), (lambda model: model, 5e-2)])
def test_resnet18_gradients_against_float64(device, size, change, bound):
    eager = change(pytest.importorskip("torchvision.models").resnet18())
    lazy, exact = copy.deepcopy(eager).to(device), copy.deepcopy(eager).double()
    images, labels = torch.randn(4, 3, size, size), torch.randint(1000, (4,))
    output = lazy(images.to(device))
    functional.cross_entropy(output, labels.to(device)).backward()
    functional.cross_entropy(exact(images.double()), labels).backward()
    wick.sync()
    if (
        size == 224
    ):  # on small images, the last layers normalise so few values that eager's own error is larger
        assert_same(output, eager(images), rtol=1e-5, atol=1e-5)
    for actual, expected in zip(lazy.parameters(), exact.parameters(), strict=True):
        assert (actual.grad.cpu() - expected.grad).norm() <= bound * expected.grad.norm()
    assert wick.metrics.fallbacks() == {}


def test_a_resnet18_step_compiles_nothing_after_the_third(device):
    model = pytest.importorskip("torchvision.models").resnet18().to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for step in range(6):
        if step == 3:
            wick.metrics.reset()
        optimizer.zero_grad()
        images, labels = torch.randn(4, 3, 32, 32).to(device), torch.randint(1000, (4,)).to(device)
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert (count("executions"), count("compiles"), wick.metrics.fallbacks()) == (3, 0, {})
