"""The operators that the `ops` suite times. The largest operand or result of each has about 2^20 elements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Maker = Callable[[], Tensor]
Function = Callable[..., Any]

SIDE = 1024
LAYOUTS = ("contiguous", "transposed", "broadcast")


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    function: Function
    makers: tuple[Maker, ...]
    varied: int = 0  # the operand whose layout changes
    is_random: bool = False

    def inputs(self, layout: str) -> list[Tensor]:
        """Transposed images are channels-last. A broadcast operand repeats its first slice."""
        torch.manual_seed(0)
        inputs = [make() for make in self.makers]
        x = inputs[self.varied]
        if layout == "transposed":
            dim = 1 if x.dim() > 2 else 0
            inputs[self.varied] = x.movedim(dim, -1).contiguous().movedim(-1, dim)
        if layout == "broadcast":
            inputs[self.varied] = x[:1].clone().expand(x.shape)
        return inputs


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    return lambda: torch.randn(shape).to(dtype)


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Maker:
    return lambda: torch.randint(low, high, shape or (SIDE, SIDE)).to(dtype)


def unit(dtype: torch.dtype = torch.float32) -> Maker:
    """In the domain of nearly every function."""
    return lambda: (torch.rand(SIDE, SIDE) * 0.98 + 0.01).to(dtype)


def permutations() -> Tensor:
    return torch.rand(SIDE, SIDE).argsort()


MATRIX, VECTOR, MASK = normal(SIDE, SIDE), normal(SIDE), integers(0, 2, dtype=torch.bool)
INDEX, ROWS = integers(0, SIDE), integers(0, SIDE, SIDE)
IMAGES, VOLUMES, SMALL_IMAGES = normal(8, 32, 64, 64), normal(2, 16, 32, 32, 32), normal(8, 32, 32, 32)


def named(space: Any, names: str) -> dict[str, Function]:
    return {name: getattr(space, name) for name in names.split()}


def group(family: str, functions: dict[str, Function], *makers: Maker, **options: Any) -> list[Case]:
    return [Case(family, name, function, makers, **options) for name, function in functions.items()]


def element_wise() -> Iterator[Case]:
    unary = named(torch, "abs neg floor round sign exp expm1 sin cos tan atan sinh asinh erf erfc tanh isnan")
    yield from group("Functions", unary, MATRIX)
    bounded = named(torch, "sqrt rsqrt reciprocal log log2 log1p asin atanh erfinv lgamma digamma logit")
    yield from group("Functions", bounded, unit())
    special = named(torch.special, "i0 erfcx ndtri log_ndtr entr sinc bessel_j0")
    yield from group("Functions", special, unit())
    activations = named(F, "relu leaky_relu gelu silu sigmoid elu softplus mish hardswish logsigmoid glu")
    yield from group("Activations", activations, MATRIX)
    binary = named(torch, "add mul div maximum lt remainder floor_divide atan2 hypot logaddexp copysign")
    yield from group("Arithmetic", binary, MATRIX, MATRIX, varied=1)
    yield from group("Arithmetic", named(torch, "pow xlogy"), unit(), unit(), varied=1)
    yield from group("Arithmetic", named(torch, "lerp addcmul"), MATRIX, MATRIX, MATRIX, varied=1)
    yield Case("Arithmetic", "where", torch.where, (MASK, MATRIX, MATRIX), 1)
    yield Case("Arithmetic", "masked_fill", lambda x, mask: x.masked_fill(mask, 0), (MATRIX, MASK), 1)
    yield from group("Arithmetic", {"clamp": lambda x: x.clamp(-1, 1), "square": lambda x: x**2}, MATRIX)


def other_dtypes() -> Iterator[Case]:
    chosen = {
        torch.float64: ("exp log sin tanh erf sum", "add div pow"),
        torch.bfloat16: ("exp sum", "add"),
        torch.float16: ("sigmoid", "mul"),
        torch.int64: ("sum", "add mul floor_divide eq"),
        torch.int32: ("amax", "add remainder"),
        torch.int16: ("", "sub"),
        torch.uint8: ("sum", "add bitwise_xor"),
        torch.bool: ("any", "logical_and"),
    }
    for dtype, by_arity in chosen.items():
        make = unit(dtype) if dtype.is_floating_point else integers(1, 100, dtype=dtype)
        for varied, names in enumerate(by_arity):
            functions = {f"{name}, {str(dtype)[6:]}": each for name, each in named(torch, names).items()}
            yield from group("Other dtypes", functions, *[make] * (varied + 1), varied=varied)
    casts = {f"to {name}": getattr(Tensor, name) for name in ("double", "bfloat16", "long", "bool")}
    yield from group("Other dtypes", casts, MATRIX)


def reductions() -> Iterator[Case]:
    yield from group("Reductions", named(torch, "sum max argmax var count_nonzero"), MATRIX)
    for name, each in named(torch, "sum mean prod amax argmax max std logsumexp norm").items():
        yield Case("Reductions", f"{name} of rows", partial(each, dim=1), (MATRIX,))
    for name, each in named(torch, "softmax log_softmax").items():
        yield Case("Normalisation", name, partial(each, dim=1), (MATRIX,))
    yield Case("Normalisation", "layer_norm", lambda x, w: F.layer_norm(x, (SIDE,), w, w), (MATRIX, VECTOR))
    yield Case("Normalisation", "rms_norm", lambda x, w: F.rms_norm(x, (SIDE,), w), (MATRIX, VECTOR))
    yield Case("Normalisation", "group_norm", lambda x: F.group_norm(x, 8), (IMAGES,))
    yield Case("Normalisation", "batch_norm", lambda x: F.batch_norm(x, None, None, training=True), (IMAGES,))
    losses = named(F, "mse_loss smooth_l1_loss binary_cross_entropy_with_logits")
    yield from group("Losses", losses, MATRIX, unit())
    yield Case("Losses", "cross_entropy", F.cross_entropy, (MATRIX, ROWS))


def ordering() -> Iterator[Case]:
    for name, each in named(torch, "cumsum cumprod cummax logcumsumexp").items():
        yield Case("Scans", name, partial(each, dim=1), (MATRIX,))
    functions: dict[str, Function] = {
        **named(torch, "sort mode"),
        "stable argsort": lambda x: x.argsort(stable=True),
        "top 8": lambda x: x.topk(8),
        "top 256": lambda x: x.topk(256),
        "kthvalue": lambda x: x.kthvalue(100),
        "median": lambda x: x.median(1),
    }
    yield from group("Sorting", functions, MATRIX)
    yield Case("Sorting", "bucketize", torch.bucketize, (MATRIX, partial(torch.linspace, -3, 3, 100)))


def movement() -> Iterator[Case]:
    functions: dict[str, Function] = {
        **named(torch, "clone tril ones_like"),
        "cat": lambda x: torch.cat([x[:, 300:], x[:, :300]], 1),
        "flip": lambda x: x.flip(1),
        "roll": lambda x: x.roll(100, 1),
        "pad": lambda x: F.pad(x, (3, 3, 1, 1)),
        "repeat": lambda x: x[:256].repeat(2, 2),
    }
    yield from group("Movement", functions, MATRIX)
    of_images: dict[str, Function] = {
        "reflection pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
        "unfold": lambda x: F.unfold(x, 2, stride=2),
    }
    yield from group("Movement", of_images, IMAGES)
    draws: dict[str, Function] = {"dropout": F.dropout, **named(torch, "rand_like randn_like")}
    yield from group("Random", draws, MATRIX, is_random=True)


def indexing() -> Iterator[Case]:
    functions: dict[str, Function] = {
        "embedding": lambda x, rows: F.embedding(rows, x),
        "index_select": lambda x, rows: x.index_select(1, rows),
        "index_add": lambda x, rows: x.index_add(0, rows, x),
        "index_fill": lambda x, rows: x.index_fill(0, rows[:256], 1),
        "index_put": lambda x, rows: x.index_put((rows,), x, accumulate=True),
    }
    yield from group("Indexing", functions, MATRIX, ROWS)
    by_element: dict[str, Function] = {
        "gather": lambda x, index: x.gather(1, index),
        "index": lambda x, index: x[index, index.T],
        "scatter_add": lambda x, index: x.scatter_add(1, index, x),
        "scatter_reduce": lambda x, index: x.scatter_reduce(0, index, x, "amax"),
    }
    yield from group("Indexing", by_element, MATRIX, INDEX, varied=1)
    yield Case("Indexing", "scatter", lambda x, index: x.scatter(1, index, x), (MATRIX, permutations), 1)
    yield Case("Indexing", "embedding_bag", F.embedding_bag, (integers(0, 8192, 512, 16), normal(8192, 128)))


def windows() -> Iterator[Case]:
    functions: dict[str, Function] = {
        "max_pool2d": lambda x: F.max_pool2d(x, 3, 2, 1),
        "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
        "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 7),
        "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, 7),
    }
    yield from group("Pooling", functions, IMAGES)
    of_volumes: dict[str, Function] = {
        "max_pool3d": lambda x: F.max_pool3d(x, 2),
        "avg_pool3d": lambda x: F.avg_pool3d(x, 3, 2, 1),
    }
    yield from group("Pooling", of_volumes, VOLUMES)
    for mode in ("nearest", "bilinear", "bicubic"):
        yield Case("Resizing", mode, partial(F.interpolate, scale_factor=2, mode=mode), (SMALL_IMAGES,))
    yield Case(
        "Resizing", "antialiased", partial(F.interpolate, size=24, mode="bilinear", antialias=True), (IMAGES,)
    )
    yield Case("Resizing", "trilinear", partial(F.interpolate, size=24, mode="trilinear"), (VOLUMES,))
    sample = partial(F.grid_sample, align_corners=False)
    yield Case("Resizing", "grid_sample", sample, (IMAGES, lambda: torch.rand(8, 64, 64, 2) * 2 - 1))


def products() -> Iterator[Case]:
    yield Case("Products", "mv", torch.mv, (MATRIX, VECTOR))
    yield Case("Products", "bmm", torch.bmm, (normal(64, 128, 128), normal(64, 128, 64)))
    for dtype in (torch.float32, torch.float64, torch.int64):
        makers = (
            normal(SIDE, SIDE, dtype=dtype),
            normal(SIDE, 64 if dtype.is_floating_point else 16, dtype=dtype),
        )
        yield Case("Products", f"mm, {str(dtype)[6:]}", torch.mm, makers)
    yield Case("Convolution", "conv1d", F.conv1d, (normal(8, 32, 4096), normal(32, 32, 3)))
    yield Case("Convolution", "conv2d", partial(F.conv2d, padding=1), (IMAGES, normal(32, 32, 3, 3)))
    yield Case("Convolution", "depthwise", partial(F.conv2d, groups=32), (IMAGES, normal(32, 1, 3, 3)))
    transposed = partial(F.conv_transpose2d, stride=2, padding=1)
    yield Case("Convolution", "conv_transpose2d", transposed, (SMALL_IMAGES, normal(32, 32, 4, 4)))
    yield Case("Convolution", "conv3d", partial(F.conv3d, padding=1), (VOLUMES, normal(16, 16, 3, 3, 3)))
    makers = (normal(16, 16, 64, 64, dtype=torch.float64), normal(16, 16, 3, 3, dtype=torch.float64))
    yield Case("Convolution", "conv2d, float64", F.conv2d, makers)


CASES = {
    case.name: case
    for cases in (element_wise, other_dtypes, reductions, ordering, movement, indexing, windows, products)
    for case in cases()
}
