"""Seeded programs over tensors of awkward sizes, with random marks on their inputs and activations."""

import math
import random

import torch
from torch.nn import functional as F

import wick
from wick import spmd

SIZES = (1, 2, 3, 4, 5, 6, 8, 12)


def random_mesh(rng):
    count = spmd.device_count()
    shape = []
    while (rest := count // math.prod(shape)) > 1 or not shape:
        shape.append(rng.choice([size for size in range(1, rest + 1) if rest % size == 0]))
    return spmd.Mesh(rng.sample(range(count), count) if rng.random() < 0.3 else range(count), shape)


def random_spec(rng, mesh, rank):
    groups = [[] for _ in range(rank + 1)]
    for axis in rng.sample(range(len(mesh.shape)), len(mesh.shape)):
        rng.choices(groups, [3] * rank + [1])[0].append(axis)
    return tuple(map(tuple, groups[:rank]))


def _reshaped(rng, shape):
    sizes, rest = [], math.prod(shape)
    for _ in range(rng.randrange(3)):
        sizes.append(rng.choice([size for size in range(1, rest + 1) if rest % size == 0]))
        rest //= sizes[-1]
    return [*sizes, rest]


def _written(x, part, dim, start):
    x = x.clone()
    x.narrow(dim, start, part.shape[dim]).mul_(part)
    return x


def _as_images(x):
    return x.reshape(*x.shape[:-1][:2], *[1] * (3 - min(x.dim(), 3)), -1, x.shape[-1])


def random_step(rng, x):
    """A function of x and of some new tensors, with their shapes."""
    shape, dim = list(x.shape), rng.randrange(x.dim())
    size, width = shape[dim], rng.choice(SIZES)
    start = rng.randrange(size)
    length = rng.randint(1, size - start)
    order, reshaped = rng.sample(range(x.dim()), x.dim()), _reshaped(rng, shape)
    picks = [rng.randrange(size) for _ in range(width)]
    part = [*shape[:dim], length, *shape[dim + 1 :]]
    channels = _as_images(x).shape[1]
    return rng.choice(
        [
            (torch.tanh, []),
            (
                lambda x, y: x * y + y,
                [[rng.choice((1, size)) for size in shape[rng.randrange(len(shape)) :]]],
            ),
            (lambda x, w, b: F.linear(x, w, b) / shape[-1] ** 0.5, [[width, shape[-1]], [width]]),
            (lambda x, y: x @ y / shape[-1] ** 0.5, [[*shape[:-2], shape[-1], width]]),
            (lambda x: x.mean(dim, keepdim=True), []),
            (lambda x: x - x.amax(dim, keepdim=True), []),
            (lambda x: x.softmax(dim), []),
            (lambda x: x.cumsum(dim) / size, []),
            (lambda x, w, b: F.layer_norm(x, shape[-1:], w, b, eps=0.1), [shape[-1:], shape[-1:]]),
            (lambda x: x.permute(order), []),
            (lambda x: x.reshape(reshaped), []),
            (lambda x: x.narrow(dim, start, length), []),
            (lambda x: x.flip(dim), []),
            (lambda x: x.roll(start, dim), []),
            (lambda x: F.pad(x, (1, 2)), []),
            (lambda x, y: torch.cat([y, x], dim), [part]),
            (lambda x, y: _written(x, y, dim, start), [part]),
            (lambda x: x.index_select(dim, torch.tensor(picks, device=x.device)), []),
            (lambda x: x + torch.arange(shape[-1], device=x.device) / shape[-1], []),
            (lambda x, w: F.conv2d(_as_images(x), w, padding=1) / 3 / channels, [[width, channels, 3, 3]]),
            (lambda x: F.avg_pool2d(_as_images(x), 3, 2, 1), []),
            (lambda x, k: F.scaled_dot_product_attention(*map(_as_images, (x, k, k))), [shape]),
        ]
    )


def make_program(seed, steps=6):
    """Returns `program(mark, *inputs)`, its inputs, and for each of those a mesh and a spec, or None."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    meshes = [random_mesh(rng)] * 5 + [random_mesh(rng)]

    def choose_mark(tensor, chance):
        mesh = rng.choice(meshes)
        return (mesh, random_spec(rng, mesh, tensor.dim())) if rng.random() < chance else None

    x = torch.randn(rng.choices(SIZES, k=rng.randint(1, 4)), generator=generator)
    inputs, plan = [x], []
    while len(plan) < steps:
        function, shapes = random_step(rng, x)
        more = [torch.randn(shape, generator=generator) for shape in shapes]
        if (result := function(x, *more)).numel() <= 20_000:
            x = result
            plan.append((function, len(inputs), len(more), choose_mark(x, 0.4)))
            inputs += more

    def program(mark, *tensors):
        x, total = tensors[0], 0
        for function, first, count, annotation in plan:
            x = function(x, *tensors[first : first + count])
            if annotation:
                mark(x, *annotation)
            total = total + x.sin().mean()
        return x, total

    return program, inputs, [choose_mark(tensor, 0.7 if index else 1) for index, tensor in enumerate(inputs)]


def _results(program, mark, inputs):
    result, total = program(mark, *inputs)
    (result.square().mean() + total).backward()
    outcome = [result.detach(), total.detach(), *(tensor.grad for tensor in inputs)]
    wick.sync()
    return [tensor.cpu() for tensor in outcome]


def check_program(seed, front_end="device"):
    """The front end is "device", or "compile" on the device, or "cpu", which is compiled too."""
    program, inputs, marks = make_program(seed)
    expected = _results(program, lambda *_: None, [tensor.double().requires_grad_() for tensor in inputs])

    def mark_inputs(tensors):
        for tensor, annotation in zip(tensors, marks, strict=True):
            if annotation:
                spmd.mark_sharding(tensor, *annotation)

    def marking_first(mark, *tensors):
        mark_inputs(tensors)
        return program(mark, *tensors)

    moved = [tensor.to("cpu" if front_end == "cpu" else wick.device()).requires_grad_() for tensor in inputs]
    if front_end != "cpu":
        mark_inputs(moved)
    run = marking_first if front_end == "cpu" else program
    if front_end != "device":
        torch.compiler.reset()
        run = torch.compile(run, backend="wick", fullgraph=True)
    results = _results(run, spmd.mark_sharding, moved)
    torch.testing.assert_close(
        results, expected, rtol=1e-4, atol=1e-5, check_dtype=False, msg=lambda text: f"seed {seed}: {text}"
    )
