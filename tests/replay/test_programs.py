"""Steps as people write them, against the undecorated function."""

import math

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional
from torch.optim import lr_scheduler

import wick


def randn(*shape):
    return torch.randn(shape).to(wick.device())


def labels(classes, *shape):
    return torch.randint(classes, shape).to(wick.device())


def training(model, loss_of, make_optimizer=torch.optim.AdamW, make_schedule=None):
    optimizer = make_optimizer(model.to(wick.device()).parameters())
    schedule = make_schedule and make_schedule(optimizer)

    def step(*batch):
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if schedule:
            schedule.step()
        return loss.item(), norm, [weight.detach().clone() for weight in model.parameters()]

    return step


def classify(model, x, y):
    return functional.cross_entropy(model(x), y)


def convolutions_case():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d()),
        *(nn.Flatten(), nn.Linear(72, 4)),
    )
    step = training(
        model,
        classify,
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=200),
    )
    return step, lambda: (randn(4, 3, 8, 8), labels(4, 4))


def transformer_case():
    model = nn.Sequential(nn.Embedding(9, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))

    def loss_of(model, tokens):
        with torch.autocast("wick", torch.bfloat16):
            return functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    def warm_up(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 100, 1 / math.sqrt(step + 1)))

    return training(model, loss_of, make_schedule=warm_up), lambda: (labels(9, 2, 5),)


def encoder_case():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval().to(wick.device())
    return torch.inference_mode()(model), lambda: (randn(2, 5, 16),)


def attention_case():
    layer = nn.MultiheadAttention(16, 2, batch_first=True).eval().to(wick.device())
    return torch.no_grad()(lambda x: layer(x, x, x)), lambda: (randn(2, 5, 16),)


def recurrent_case():
    model, state = nn.GRU(3, 4), {"hidden": randn(1, 2, 4)}

    def loss_of(model, x):
        outputs, hidden = model(x, state["hidden"])
        state["hidden"] = hidden.detach()
        return outputs.square().mean()

    return training(model, loss_of), lambda: (randn(5, 2, 3),)


def gradient_penalty_case():
    def loss_of(model, x):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 8)), nn.Tanh(), nn.Linear(8, 1)
    )
    return training(model, loss_of), lambda: (randn(4, 3),)


def distributions_case():
    def loss_of(model, x):
        mean, spread = model(x).chunk(2, 1)
        posterior = distributions.Independent(distributions.Normal(mean, spread.exp()), 1)
        z = posterior.rsample()
        choice = distributions.Categorical(logits=z)
        bits = distributions.Bernoulli(logits=z).log_prob((x > 0).float())
        return (posterior.log_prob(z) - choice.log_prob(choice.sample()) - bits.sum(1)).mean()

    return training(nn.Linear(3, 6), loss_of), lambda: (randn(4, 3),)


def custom_function_case():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x, scale):
            context.scale = scale
            return x.view_as(x)

        @staticmethod
        def backward(context, gradient):
            return -context.scale * gradient, None

    scales = iter(range(1000))
    step = training(nn.Linear(3, 2), lambda model, x, scale: Reverse.apply(model(x), scale).square().sum())
    return step, lambda: (randn(4, 3), next(scales) / 7)


def accumulation_and_average_case():
    model = nn.Linear(3, 2).to(wick.device())
    target, calls = nn.Linear(3, 2).to(wick.device()), 0
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        nonlocal calls
        calls += 1
        functional.smooth_l1_loss(model(x), target(x).detach()).backward()
        if calls % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            for old, new in zip(target.parameters(), model.parameters(), strict=True):
                old.data.copy_(0.9 * old.data + 0.1 * new.data)
        return target.weight.detach().clone(), calls

    return step, lambda: (randn(4, 3),)


def closure_case():
    model = nn.Linear(3, 2).to(wick.device())
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y):
        def closure():
            optimizer.zero_grad()
            loss = classify(model, x.to("wick"), y.to("wick"))
            loss.backward()
            return loss

        return optimizer.step(closure)

    return step, lambda: (torch.randn(4, 3), torch.randint(2, (4,)))


def sparse_gradient_case():
    table = nn.Embedding(20, 3, sparse=True).to(wick.device())
    optimizer = torch.optim.SparseAdam(table.parameters())

    def step(rows):
        optimizer.zero_grad()
        table(rows).sin().sum().backward()
        optimizer.step()
        return table.weight.detach().clone(), table.weight.grad

    return step, lambda: (labels(20, 6),)


def sparse_graph_case():
    def loss_of(model, edges, x):
        return torch.sparse.mm(edges, model(x)).square().mean() + (fixed @ model(x)).mean()

    def edges():
        return (torch.eye(5)[torch.randperm(5)] * (1 + torch.rand(5))).to_sparse().to(wick.device())

    fixed = edges().to_sparse_csr()
    return training(nn.Linear(3, 2), loss_of), lambda: (edges(), randn(5, 3))


def spectrum_case():
    total = torch.zeros(5, dtype=torch.cfloat).to(wick.device())

    def step(x, response):
        spectrum = torch.fft.rfft(x) * response.conj()
        return spectrum, spectrum.T[1:], total.add_(spectrum[0]).abs(), torch.fft.irfft(spectrum)

    return step, lambda: (randn(2, 8), torch.randn(5, dtype=torch.cfloat).to(wick.device()))


def caught_exception_case():
    def step(x, count):
        try:
            return x * (1 / (count % 5))
        except ZeroDivisionError:
            return -x

    counts = iter(range(1000))
    return step, lambda: (randn(3), next(counts))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("case", [value for name, value in [*globals().items()] if name.endswith("_case")])
def test_a_step_is_replayed_with_the_bits_of_the_undecorated_function(replays, case):
    def program(decorate):
        body, batch = case()
        step = decorate(body)
        yield from (step(*batch()) for _ in range(44))  # long enough for a check of the promise

    assert replays(program) >= 24


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"weights": "int8", "keep_originals": False}])
def test_weights_that_packs_have_replaced_are_read_written_and_loaded(replays, options):
    def program(decorate):
        model = (
            nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256)).to(wick.device()).requires_grad_(False)
        )
        wick.set_precision(model, **options)
        infer, shrink = decorate(model), decorate(lambda: model[0].weight.mul_(0.9)[:2].sum())
        total = decorate(lambda: model[1].weight.sum())
        for _ in range(5):
            yield shrink(), total()
        for change in (shrink, total, lambda: model[1].weight.cpu()[0], shrink, total):
            yield [infer(randn(4, 256)) for _ in range(12)], change()

    assert replays(program) >= 50
