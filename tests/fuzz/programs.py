"""A program is Python source, so that dropping a line shrinks it and printing it reports it."""

import math
import random
import re
from dataclasses import dataclass, field

import torch
from torch.nn import functional

import wick
from fuzz import statements

MOST_ELEMENTS = 200_000
DEVICES = 4
MESHES = ((4,), (2, 2), (1, 4))
ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)


def make(seed, shape, dtype, order=None, gap=1, special=False, below=None):
    """Small multiples of a quarter, which tie often; with `special`, also the ends of the dtype's range."""
    order = order or range(len(shape))
    sizes, generator = [*(shape[axis] for axis in order), gap], torch.Generator().manual_seed(seed)
    low, high = (0, below or 2) if below or dtype == torch.bool else (-8, 9)
    values = torch.randint(low, high, sizes, generator=generator)
    values = (values * 0.25 if dtype.is_floating_point else values).to(dtype)
    if special and dtype != torch.bool:
        info = None if dtype.is_floating_point else torch.iinfo(dtype)
        for value in (info.max, info.min + 1) if info else (math.nan, math.inf, -math.inf, -0.0):
            values[torch.rand(sizes, generator=generator) < 0.04] = value
    return values[..., -1].permute([list(order).index(axis) for axis in range(len(shape))])


def shard(tensor, mesh_shape, spec):
    _ = tensor.grad_fn  # Raises for a view that autograd can no longer follow, as marking it does.
    if tensor.device.type != "cpu":
        wick.spmd.mark_sharding(tensor, wick.spmd.Mesh(range(DEVICES), mesh_shape), spec)


def refused(call):
    """Eager refuses the call, so Wick must, by the next barrier."""
    try:
        call()
        wick.sync()
    except ERRORS:
        return
    raise AssertionError("a call that eager refuses was accepted")


NAMES = {"torch": torch, "F": functional, "wick": wick, "make": make, "shard": shard, "refused": refused}


@dataclass(frozen=True)
class Program:
    # "device", "sharded", "compile", "dynamic" or "cuda".
    front_end: str
    differentiates: bool
    inputs: dict = field(default_factory=dict)  # by name, the arguments of `make`
    lines: list = field(default_factory=list)
    results: list = field(default_factory=list)

    def used_inputs(self):
        used = set(re.findall(r"\bi\d+\b", " ".join([*self.lines, *self.results])))
        return {name: arguments for name, arguments in self.inputs.items() if name in used}

    def definition(self):
        body = "".join(f"    {line}\n" for line in self.lines)
        return (
            f"def program({', '.join(self.used_inputs())}):\n{body}    return [{', '.join(self.results)}]\n"
        )

    def function(self):
        names = dict(NAMES)
        exec(self.definition(), names)
        return names["program"]

    def arguments(self):
        return [eval(f"make({arguments})", NAMES) for arguments in self.used_inputs().values()]

    def __str__(self):
        inputs = "".join(f"{name} = make({arguments})\n" for name, arguments in self.used_inputs().items())
        return f"# {self.front_end}{', with gradients' * self.differentiates}\n{inputs}{self.definition()}"


def as_argument(tensor, differentiates):
    """The leaf that collects the gradient, and a tensor that the program may write to."""
    if not (differentiates and tensor.is_floating_point()):
        return None, tensor
    leaf = tensor.detach().requires_grad_()
    return leaf, leaf.clone()


def _may_overlap(tensor):
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _is_defined(template, operands, tensors):
    """Eager's result of a write is arbitrary if the memory overlaps in a way that it cannot see."""
    written = tensors[operands["x"]]
    address = written.untyped_storage().data_ptr()
    others = [tensors.get(operands[name]) for name in "yz" if name in operands]
    shares = any(
        o is not None and o is not written and o.untyped_storage().data_ptr() == address for o in others
    )
    return not template.startswith("!") or not (shares or _may_overlap(written))


class _Author:
    """Tries each statement in eager as it draws it."""

    def __init__(self, seed, front_end):
        self.rng = random.Random(f"{front_end} {seed}")
        self.program = Program(front_end, self.rng.random() < 0.35)
        self.tensors = {}
        dtype = self.rng.choice(statements.FLOATS if self.program.differentiates else statements.DTYPES)
        self.program.inputs["i0"] = statements.draw_input(self.rng, statements.first_shape(self.rng), dtype)
        self.tensors |= self.made(self.program.inputs, ["i0"])

    def made(self, inputs, names):
        tensors = {name: eval(f"make({inputs[name]})", NAMES) for name in names}
        return {name: as_argument(each, self.program.differentiates)[1] for name, each in tensors.items()}

    def add_statement(self):
        weights, kinds = zip(*statements.KINDS, strict=True)
        template = self.rng.choice(self.rng.choices(kinds, weights)[0])
        inputs = dict(self.program.inputs)
        operands = statements.Operands(self.rng, self.tensors, inputs)
        source = template.removeprefix("!").format_map(operands)
        writes, name = template.startswith("!"), f"t{len(self.program.lines)}"
        line = source if writes else f"{name} = {source}"
        if self.is_too_large(template, operands) or not _is_defined(template, operands, self.tensors):
            return
        scope = self.tensors | self.made(inputs, sorted(inputs.keys() - self.program.inputs.keys()))
        try:
            if writes:  # A write that fails halfway must not spoil the tensor.
                exec(line, NAMES, scope | {operands["x"]: operands.tensor.detach().clone()})
            exec(line, NAMES, scope)
        except ERRORS:
            if writes or self.program.front_end != "device" or self.rng.random() < 0.7:
                return
            line, scope = f"refused(lambda: {source})", scope
        if name in scope and (scope[name].numel() > MOST_ELEMENTS or scope[name].dim() > 6):
            return
        self.program.inputs.update(inputs)
        self.program.lines.append(line)
        self.tensors = dict(sorted(scope.items(), key=lambda item: item[0] == name))

    @staticmethod
    def is_too_large(template, operands):
        shape, grows = operands.shape, any(sign in template for sign in ("@", "conv", "linear", "attention"))
        rows = math.prod(shape[:-1])
        return grows and (rows * max(64, shape[-2:][0]) > 5 * MOST_ELEMENTS or max(shape) > 2000)

    def add_event(self):
        """Something that changes no value."""
        name = self.rng.choice(list(self.tensors))
        chance, rank = self.rng.random(), self.tensors[name].dim()
        if self.program.front_end == "sharded" and chance < 0.5 and rank:
            mesh, spec = self.rng.choice(MESHES), [[] for _ in range(rank + 1)]
            for axis in self.rng.sample(range(len(mesh)), len(mesh)):
                self.rng.choice(spec).append(axis)
            self.program.lines.append(f"shard({name}, {mesh}, {tuple(map(tuple, spec[:rank]))})")
        elif self.program.front_end in ("device", "sharded") and chance > 0.9:
            self.program.lines.append(self.rng.choice(("wick.sync()", f"{name}.detach().cpu()")))


def draw(seed, front_end):
    author = _Author(seed, front_end)
    for _ in range(author.rng.choice((4, 12, 24, 48))):
        author.add_event()
        author.add_statement()
    names = list(author.tensors)
    kept = author.rng.sample(names, min(len(names), author.rng.choice((1, 3, 8))))
    author.program.results.extend(dict.fromkeys([names[-1], *kept]))
    return author.program
