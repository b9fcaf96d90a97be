"""The jobs, written as their users write them. The device is the only thing that they are told."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

LEARNING_RATE = 1e-3
LONGEST_SEQUENCE = 48
TIME_STEP, INTEGRATOR_STEPS = 0.01, 10


@dataclass
class Job:
    """An iteration moves the tensors of a new batch to the device, calls `step`, and reads its results."""

    step: Callable[..., Any]
    batch: Callable[[], tuple[Any, ...]]
    model: nn.Module = field(default_factory=nn.Module)
    # The runners draw different random numbers, so the first results may be left out of the check,
    random_results: int = 0
    # or the others be this far from eager's, in the relative L2 norm.
    tolerance: float = 1e-4
    # What follows `step` and has sizes that depend on data. Users leave such a part out of `wick.replay`.
    finish: Callable[..., Any] | None = None


def perceptron(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def training(model: nn.Module, loss_of: Callable[..., Tensor], batch: Callable[[], tuple[Any, ...]]) -> Job:
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)

    def step(*inputs: Any) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(*inputs)
        loss.backward()
        optimizer.step()
        return loss

    return Job(step, batch, model)


def actor_and_critic(device: torch.device) -> nn.ModuleDict:
    return nn.ModuleDict({"actor": perceptron(8, 64, 64, 4), "critic": perceptron(8, 64, 64, 1)}).to(device)


def policy_action(device: torch.device) -> Job:
    """A policy's action for 8 environments"""
    agent = actor_and_critic(device)

    @torch.no_grad()
    def step(observations: Tensor) -> tuple[Tensor, ...]:
        policy = Categorical(logits=agent["actor"](observations))
        action = policy.sample()
        return action, policy.log_prob(action), policy.entropy(), agent["critic"](observations)

    return Job(step, lambda: (torch.randn(8, 8),), agent, random_results=2)


def policy_update(device: torch.device) -> Job:
    """A PPO update on 64 transitions"""
    agent = actor_and_critic(device)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE)

    def step(observations: Tensor, actions: Tensor, old: Tensor, gains: Tensor, returns: Tensor) -> Tensor:
        policy = Categorical(logits=agent["actor"](observations))
        ratio = (policy.log_prob(actions) - old).exp()
        gains = (gains - gains.mean()) / (gains.std() + 1e-8)
        policy_loss = -torch.min(gains * ratio, gains * ratio.clamp(0.8, 1.2)).mean()
        value_loss = functional.mse_loss(agent["critic"](observations).flatten(), returns)
        loss = policy_loss + 0.5 * value_loss - 0.01 * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return loss  # type: ignore[no-any-return]

    def batch() -> tuple[Tensor, ...]:
        old = math.log(1 / 4) + 0.2 * torch.randn(64)
        return torch.randn(64, 8), torch.randint(4, (64,)), old, torch.randn(64), torch.randn(64)

    return Job(step, batch, agent)


def tabular(device: torch.device) -> Job:
    """Training on 256 rows of 20 numbers and 4 categories"""
    embeddings = nn.ModuleList(nn.Embedding(50, 8) for _ in range(4))
    layers = nn.Sequential(
        *(nn.Linear(52, 128), nn.ReLU(), nn.BatchNorm1d(128)),
        *(nn.Linear(128, 64), nn.ReLU(), nn.BatchNorm1d(64)),
        nn.Linear(64, 5),
    )

    def loss_of(numbers: Tensor, categories: Tensor, labels: Tensor) -> Tensor:
        columns = [embedding(categories[:, index]) for index, embedding in enumerate(embeddings)]
        return functional.cross_entropy(layers(torch.cat([numbers, *columns], 1)), labels)

    return training(
        nn.ModuleDict({"embeddings": embeddings, "layers": layers}).to(device),
        loss_of,
        lambda: (torch.randn(256, 20), torch.randint(50, (256, 4)), torch.randint(5, (256,))),
    )


def text_classifier(device: torch.device) -> nn.ModuleDict:
    lstm = nn.LSTM(64, 128, batch_first=True)
    return nn.ModuleDict({"words": nn.Embedding(1000, 64), "lstm": lstm, "head": nn.Linear(128, 4)}).to(
        device
    )


def lstm(device: torch.device) -> Job:
    """Training an LSTM on 32 sequences of 48 tokens"""
    model = text_classifier(device)

    def loss_of(tokens: Tensor, labels: Tensor) -> Tensor:
        states, _ = model["lstm"](model["words"](tokens))
        return functional.cross_entropy(model["head"](states[:, -1]), labels)

    return training(
        model, loss_of, lambda: (torch.randint(1000, (32, LONGEST_SEQUENCE)), torch.randint(4, (32,)))
    )


def lstm_new_lengths(device: torch.device) -> Job:
    """The same, packed, with new lengths in each batch"""
    model = text_classifier(device)

    def loss_of(tokens: Tensor, lengths: list[int], labels: Tensor) -> Tensor:
        packed = pack_padded_sequence(model["words"](tokens), lengths, batch_first=True, enforce_sorted=False)
        _, (last, _) = model["lstm"](packed)
        return functional.cross_entropy(model["head"](last[-1]), labels)

    def batch() -> tuple[Any, ...]:
        lengths = torch.randint(5, int(torch.randint(24, LONGEST_SEQUENCE + 1, ())) + 1, (32,)).tolist()
        return torch.randint(1000, (32, max(lengths))), lengths, torch.randint(4, (32,))

    return training(model, loss_of, batch)


def physics(device: torch.device) -> Job:
    """A physics-informed network for Burgers' equation, at 512 points"""
    model = perceptron(2, 32, 32, 32, 1).to(device)

    def derivative(of: Tensor, by: Tensor) -> Tensor:
        return torch.autograd.grad(of, by, torch.ones_like(of), create_graph=True)[0]

    def loss_of(x: Tensor, t: Tensor, edge: Tensor) -> Tensor:
        x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
        u = model(torch.cat([x, t], 1))
        slope = derivative(u, x)
        residual = derivative(u, t) + u * slope - 0.01 / math.pi * derivative(slope, x)
        start = model(torch.cat([edge, torch.zeros_like(edge)], 1))
        return residual.square().mean() + functional.mse_loss(start, -torch.sin(math.pi * edge))  # type: ignore[no-any-return]

    return training(
        model, loss_of, lambda: (2 * torch.rand(512, 1) - 1, torch.rand(512, 1), 2 * torch.rand(64, 1) - 1)
    )


def graph_network(device: torch.device) -> Job:
    """Training a graph convolution on 1,000 nodes and 5,000 edges"""
    layers = nn.ModuleList([nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 7)]).to(device)

    def loss_of(nodes: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        source, target = edges
        degree = nodes.new_ones(len(nodes)).index_add_(0, target, nodes.new_ones(len(target)))
        weight = (degree[source] * degree[target]).rsqrt().unsqueeze(1)
        for index, layer in enumerate(layers):
            nodes = layer(nodes.relu() if index else nodes)
            nodes = (nodes / degree.unsqueeze(1)).index_add(0, target, nodes[source] * weight)
        return functional.cross_entropy(nodes, labels)

    return training(
        layers,
        loss_of,
        lambda: (torch.randn(1000, 32), torch.randint(1000, (2, 5000)), torch.randint(7, (1000,))),
    )


def mel_filters(bins: int = 201, bands: int = 64, highest: float = 8000) -> Tensor:
    mels = torch.linspace(0, math.log1p(highest / 700), bands + 2)
    corners, frequencies = 700 * mels.expm1(), torch.linspace(0, highest, bins).unsqueeze(1)
    rising = (frequencies - corners[:-2]) / corners.diff()[:-1]
    falling = (corners[2:] - frequencies) / corners.diff()[1:]
    return torch.min(rising, falling).clamp(min=0)


def audio_features(device: torch.device) -> Job:
    """Normalized log-mel spectrograms of 8 one-second clips"""
    window, filters = torch.hann_window(400).to(device), mel_filters().to(device)

    def step(clips: Tensor) -> Tensor:
        emphasized = clips[:, 1:] - 0.97 * clips[:, :-1]
        power = torch.stft(emphasized, 400, 160, window=window, return_complex=True).abs() ** 2
        features = (power.transpose(1, 2) @ filters + 1e-6).log()
        return (features - features.mean(1, keepdim=True)) / (features.std(1, keepdim=True) + 1e-5)

    return Job(step, lambda: (torch.randn(8, 16000),))


def integrator(device: torch.device) -> Job:
    """10 Runge-Kutta steps of 256 Lorenz systems"""

    def slope(state: Tensor) -> Tensor:
        x, y, z = state[:, 0], state[:, 1], state[:, 2]
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

    def step(state: Tensor) -> Tensor:
        for _ in range(INTEGRATOR_STEPS):
            first = slope(state)
            second = slope(state + TIME_STEP / 2 * first)
            third = slope(state + TIME_STEP / 2 * second)
            fourth = slope(state + TIME_STEP * third)
            state = state + TIME_STEP / 6 * (first + 2 * second + 2 * third + fourth)
        return state

    return Job(step, lambda: (10 * torch.randn(256, 3),))


def variational(device: torch.device) -> Job:
    """Variational inference for a regression on 32 features, with 16 samples"""
    truth = torch.randn(32).sign()
    guide = nn.ParameterDict({"mean": torch.zeros(32), "spread": torch.full((32,), -3.0)}).to(device)
    prior = Normal(torch.zeros(32).to(device), torch.ones(32).to(device))

    def loss_of(features: Tensor, targets: Tensor) -> Tensor:
        posterior = Normal(guide["mean"], functional.softplus(guide["spread"]))
        predictions = posterior.rsample((16,)) @ features.T
        likelihood = Normal(predictions, 5.0).log_prob(targets).sum(1).mean()
        return kl_divergence(posterior, prior).sum() - likelihood  # type: ignore[no-any-return]

    def batch() -> tuple[Tensor, ...]:
        features = torch.randn(256, 32)
        return features, features @ truth + torch.randn(256)

    job = training(guide, loss_of, batch)
    job.tolerance = 1e-2
    return job


def detection(device: torch.device) -> Job:
    """A small detector on an image of 128 by 128, with its threshold and suppression"""
    from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image

    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.SiLU())
        for before, after in pairwise((3, 16, 32, 64))
    ]
    model = nn.Sequential(*blocks, nn.Conv2d(64, 3 * (4 + 10), 3, padding=1))
    for _ in range(30):  # Without statistics, all scores would be alike.
        model(torch.rand(1, 3, 128, 128))
    model.eval().to(device)
    cells = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0)).flip(1).unsqueeze(1).to(device)
    anchors = torch.tensor([[16.0, 16], [24, 48], [48, 24]]).to(device)

    @torch.no_grad()
    def step(image: Tensor) -> tuple[Tensor, ...]:
        raw = model(image)[0].permute(1, 2, 0).reshape(-1, 3, 14)
        centres, sizes = 8 * (cells + raw[..., :2].sigmoid()), anchors * raw[..., 2:4].exp()
        boxes = box_convert(torch.cat([centres, sizes], -1).flatten(0, 1), "cxcywh", "xyxy")
        return boxes, *raw[..., 4:].flatten(0, 1).sigmoid().max(1)

    def suppress(boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        likely = scores > 0.57  # about 115 of the 768
        boxes, scores, labels = clip_boxes_to_image(boxes[likely], (128, 128)), scores[likely], labels[likely]
        kept = batched_nms(boxes, scores, labels, 0.5)[:20]
        return boxes[kept], scores[kept], labels[kept]

    return Job(step, lambda: (torch.rand(1, 3, 128, 128),), model, finish=suppress)


def recommender(device: torch.device) -> Job:
    """Training a recommender with sparse embeddings of 50,000 users and 20,000 items"""
    tables = nn.ModuleList(nn.Embedding(rows, 32, sparse=True) for rows in (50_000, 20_000))
    tower = perceptron(96, 64, 32, 1, activation=nn.ReLU)
    model = nn.ModuleList([tables, tower]).to(device)
    sparse = torch.optim.SparseAdam(tables.parameters(), LEARNING_RATE)
    dense = torch.optim.Adam(tower.parameters(), LEARNING_RATE)

    def step(users: Tensor, items: Tensor, clicks: Tensor) -> Tensor:
        model.zero_grad()
        user, item = tables[0](users), tables[1](items)
        scores = tower(torch.cat([user, item, user * item], 1)).squeeze(1)
        loss = functional.binary_cross_entropy_with_logits(scores, clicks)
        loss.backward()
        sparse.step()
        dense.step()
        return loss

    def batch() -> tuple[Tensor, ...]:
        return torch.randint(50_000, (512,)), torch.randint(20_000, (512,)), torch.rand(512).round()

    return Job(step, batch, model)


def speech(device: torch.device) -> Job:
    """Training a convolutional recognizer with CTC, on 8 clips of 100 frames"""
    model = nn.Sequential(
        *(nn.Conv1d(40, 96, 5, 2, 2), nn.GELU(), nn.Conv1d(96, 96, 5, padding=2), nn.GELU()),
        nn.Conv1d(96, 29, 1),
    ).to(device)

    def loss_of(frames: Tensor, letters: Tensor, frame_counts: Tensor, letter_counts: Tensor) -> Tensor:
        scores = model(frames).permute(2, 0, 1).log_softmax(2)
        return functional.ctc_loss(scores, letters, frame_counts // 2, letter_counts)

    def batch() -> tuple[Tensor, ...]:
        counts = torch.randint(70, 101, (8,)), torch.randint(5, 16, (8,))
        return torch.randn(8, 40, 100), torch.randint(1, 29, (8, 15)), *counts

    return training(model, loss_of, batch)


def kalman_filter(device: torch.device) -> Job:
    """A Kalman filter for 64 tracks, over 5 measurements"""
    motion = (torch.eye(6) + 0.1 * torch.ones(3).diag(3)).to(device)
    sensor, identity = torch.eye(3, 6).to(device), torch.eye(6).to(device)
    motion_noise, sensor_noise = 0.01 * identity, 0.25 * torch.eye(3).to(device)

    def step(state: Tensor, covariance: Tensor, measurements: Tensor) -> tuple[Tensor, ...]:
        for measured in measurements:
            state, covariance = motion @ state, motion @ covariance @ motion.T + motion_noise
            spread = sensor @ covariance @ sensor.T + sensor_noise
            gain = torch.linalg.solve(spread, sensor @ covariance).mT
            state = state + gain @ (measured - sensor @ state)
            covariance = (identity - gain @ sensor) @ covariance
        return state, covariance

    def batch() -> tuple[Tensor, ...]:
        return torch.randn(64, 6, 1), torch.diag_embed(1 + torch.rand(64, 6)), torch.randn(5, 64, 3, 1)

    return Job(step, batch)


JOBS = {
    build.__name__: build
    for build in (
        *(policy_action, policy_update, tabular, lstm, lstm_new_lengths, physics, graph_network),
        *(audio_features, integrator, variational, detection, recommender, speech, kalman_filter),
    )
}
