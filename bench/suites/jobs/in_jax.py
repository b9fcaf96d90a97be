"""The jobs that are easy to restate for `jax.jit`. Each takes the weights, by their names in PyTorch, a
random key and a batch. Those that train give their loss."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy
from jax import numpy as jnp
from jax.scipy.stats import norm

from bench.suites.jobs import programs

Array = Any
Weights = dict[str, Array]


def linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def perceptron(weights: Weights, prefix: str, depth: int, x: Array) -> Array:
    for index in range(depth):
        x = linear(weights, f"{prefix}{2 * index}", jnp.tanh(x) if index else x)
    return x


def chosen(scores: Array, indices: Array) -> Array:
    return jnp.take_along_axis(scores, indices[:, None], 1)[:, 0]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -chosen(jax.nn.log_softmax(logits), labels).mean()


def agent(weights: Weights, observations: Array) -> tuple[Array, Array, Array]:
    scores = jax.nn.log_softmax(perceptron(weights, "actor.", 3, observations))
    return scores, -(jnp.exp(scores) * scores).sum(1), perceptron(weights, "critic.", 3, observations)


def policy_action(weights: Weights, key: Array, observations: Array) -> Array:
    scores, entropy, value = agent(weights, observations)
    action = jax.random.categorical(key, scores)
    return action, chosen(scores, action), entropy, value


def policy_update(weights: Weights, _: Array, *batch: Array) -> Array:
    observations, actions, old, gains, returns = batch
    scores, entropy, value = agent(weights, observations)
    ratio = jnp.exp(chosen(scores, actions) - old)
    gains = (gains - gains.mean()) / (gains.std(ddof=1) + 1e-8)
    policy_loss = -jnp.minimum(gains * ratio, gains * ratio.clip(0.8, 1.2)).mean()
    return policy_loss + 0.5 * jnp.square(value[:, 0] - returns).mean() - 0.01 * entropy.mean()


def tabular(weights: Weights, _: Array, numbers: Array, categories: Array, labels: Array) -> Array:
    """It is spared batch norm's running statistics."""
    columns = [weights[f"embeddings.{index}.weight"][categories[:, index]] for index in range(4)]
    x = jnp.concatenate([numbers, *columns], 1)
    for index in (0, 3):
        x = jax.nn.standardize(jax.nn.relu(linear(weights, f"layers.{index}", x)), 0)
        x = x * weights[f"layers.{index + 2}.weight"] + weights[f"layers.{index + 2}.bias"]
    return cross_entropy(linear(weights, "layers.6", x), labels)


def lstm_new_lengths(weights: Weights, _: Array, tokens: Array, lengths: Array, labels: Array) -> Array:
    def advance(state: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (hidden, cell), (time, projected) = state, now
        admit, forget, update, emit = jnp.split(projected + hidden @ weights["lstm.weight_hh_l0"].T, 4, 1)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(admit) * jnp.tanh(update)
        following = jax.nn.sigmoid(emit) * jnp.tanh(cell)
        return (
            following if lengths is None else jnp.where(time < lengths[:, None], following, hidden),
            cell,
        ), None

    projected = weights["words.weight"][tokens.T] @ weights["lstm.weight_ih_l0"].T
    projected += weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
    zeros = jnp.zeros((len(tokens), 128))
    (last, _), _ = jax.lax.scan(advance, (zeros, zeros), (jnp.arange(len(projected)), projected))
    return cross_entropy(linear(weights, "head", last), labels)


def lstm(weights: Weights, key: Array, tokens: Array, labels: Array) -> Array:
    return lstm_new_lengths(weights, key, tokens, None, labels)


def physics(weights: Weights, _: Array, x: Array, t: Array, edge: Array) -> Array:
    def u(x: Array, t: Array) -> Array:
        return perceptron(weights, "", 4, jnp.stack([x, t], -1))[..., 0]

    def residual(x: Array, t: Array) -> Array:
        value, (slope, rate) = jax.value_and_grad(u, (0, 1))(x, t)
        return rate + value * slope - 0.01 / math.pi * jax.grad(jax.grad(u))(x, t)

    start = u(edge, jnp.zeros_like(edge)) + jnp.sin(math.pi * edge)
    return jnp.square(jax.vmap(residual)(x[:, 0], t[:, 0])).mean() + jnp.square(start).mean()


def graph_network(weights: Weights, _: Array, nodes: Array, edges: Array, labels: Array) -> Array:
    source, target = edges
    degree = jnp.ones(len(nodes)).at[target].add(1)
    weight = jax.lax.rsqrt(degree[source] * degree[target])[:, None]
    for index in range(3):
        nodes = linear(weights, str(index), jax.nn.relu(nodes) if index else nodes)
        nodes = (nodes / degree[:, None]).at[target].add(nodes[source] * weight)
    return cross_entropy(nodes, labels)


def audio_features(_: Weights, __: Array, clips: Array) -> Array:
    padded = jnp.pad(clips[:, 1:] - 0.97 * clips[:, :-1], ((0, 0), (200, 200)), "reflect")
    frames = padded[:, numpy.arange(0, padded.shape[1] - 399, 160)[:, None] + numpy.arange(400)]
    power = jnp.abs(jnp.fft.rfft(frames * numpy.hanning(401)[:-1])) ** 2
    features = jnp.log(power @ programs.mel_filters().numpy() + 1e-6)
    return (features - features.mean(1, keepdims=True)) / (features.std(1, ddof=1, keepdims=True) + 1e-5)


def integrator(_: Weights, __: Array, state: Array) -> Array:
    def slope(state: Array) -> Array:
        x, y, z = state.T
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

    def advance(_: Array, state: Array) -> Array:
        first = slope(state)
        second = slope(state + programs.TIME_STEP / 2 * first)
        third = slope(state + programs.TIME_STEP / 2 * second)
        fourth = slope(state + programs.TIME_STEP * third)
        return state + programs.TIME_STEP / 6 * (first + 2 * second + 2 * third + fourth)

    return jax.lax.fori_loop(0, programs.INTEGRATOR_STEPS, advance, state)


def variational(weights: Weights, key: Array, features: Array, targets: Array) -> Array:
    mean, scale = weights["mean"], jax.nn.softplus(weights["spread"])
    predictions = (mean + scale * jax.random.normal(key, (16, 32))) @ features.T
    divergence = (scale**2 + mean**2 - 1) / 2 - jnp.log(scale)
    return divergence.sum() - norm.logpdf(targets, predictions, 5.0).sum(1).mean()


def kalman_filter(_: Weights, __: Array, state: Array, covariance: Array, measurements: Array) -> Array:
    motion, sensor = jnp.eye(6) + 0.1 * jnp.eye(6, k=3), jnp.eye(3, 6)
    for measured in measurements:
        state, covariance = motion @ state, motion @ covariance @ motion.T + 0.01 * jnp.eye(6)
        gain = jnp.linalg.solve(sensor @ covariance @ sensor.T + 0.25 * jnp.eye(3), sensor @ covariance).mT
        state = state + gain @ (measured - sensor @ state)
        covariance = (jnp.eye(6) - gain @ sensor) @ covariance
    return state, covariance


def inference(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(weights: Weights, count: Array, *batch: Array) -> Any:
        return function(weights, jax.random.key(count), *batch)

    return step


def training(loss_of: Callable[..., Any], largest_norm: float | None = None) -> Callable[..., Any]:
    """Adam, as PyTorch defines it."""

    def step(state: tuple[Weights, Weights, Weights], count: Array, *batch: Array) -> Any:
        weights, means, squares = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, jax.random.key(count), *batch)
        if largest_norm:
            total = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
            scale = jnp.minimum(1, largest_norm / (total + 1e-6))
            gradients = {name: scale * gradient for name, gradient in gradients.items()}
        for name, gradient in gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.999 * squares[name] + 0.001 * gradient**2
            spread = jnp.sqrt(squares[name] / (1 - 0.999**count)) + 1e-8
            weights[name] -= programs.LEARNING_RATE / (1 - 0.9**count) * means[name] / spread
        return (weights, means, squares), loss

    return step


INFERENCE = {
    each.__name__: inference(each) for each in (policy_action, audio_features, integrator, kalman_filter)
}
TRAINING = {
    "policy_update": training(policy_update, largest_norm=0.5),
    **{
        each.__name__: training(each)
        for each in (tabular, lstm, lstm_new_lengths, physics, graph_network, variational)
    },
}


class Runner:
    """As `runners.TorchRunner`."""

    def __init__(self, name: str, job: programs.Job) -> None:
        self.trains = name in TRAINING
        self.step = jax.jit(TRAINING[name], donate_argnums=0) if self.trains else jax.jit(INFERENCE[name])
        self.count = 0
        weights = {name: jnp.array(weight.detach().numpy()) for name, weight in job.model.named_parameters()}
        self.state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2))

    def prepare(self, batch: tuple[Any, ...]) -> list[Array]:
        """Sequences of any lengths are padded to one shape, which spares JAX a compile for each."""
        arrays = [numpy.asarray(item) for item in batch]
        if any(isinstance(item, list) for item in batch):
            arrays[0] = numpy.pad(arrays[0], ((0, 0), (0, programs.LONGEST_SEQUENCE - arrays[0].shape[1])))
        return [array.astype(numpy.int32) if array.dtype == numpy.int64 else array for array in arrays]

    def iterate(self, batch: list[Array]) -> list[Array]:
        self.count += 1
        if self.trains:
            self.state, results = self.step(self.state, self.count, *batch)
        else:
            results = self.step(self.state[0], self.count, *batch)
        return [numpy.asarray(result) for result in (results if isinstance(results, tuple) else (results,))]

    def weights(self) -> Weights:
        return {name: numpy.array(weight) for name, weight in self.state[0].items()}
