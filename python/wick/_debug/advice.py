"""The few changes to a program that would gain most, each with the share of the time that it acts on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wick._debug.times import Times

_LEAST_SHARE = 0.05
_MOST_PIECES = 4
# A product with fewer operations for each byte than this waits for memory, not for arithmetic.
_MEMORY_BOUND = 4


class Advice(NamedTuple):
    share: float  # of the whole time; the change cannot gain more
    text: str

    def __str__(self) -> str:
        return f"{self.share:5.0%} {self.text}"


class Product(NamedTuple):
    """A matrix product or a convolution that ran in full precision."""

    seconds: float
    flops_per_byte: float
    is_packed: bool


def advise(times: Times, products: Sequence[Product] | None = None) -> tuple[Advice, ...]:
    """`products` is None where single kernels were not timed."""
    found = [*_outside_kernels(times), *_inside_kernels(times, products)]
    pieces = sorted((Advice(times.share(seconds), text) for seconds, text in found), reverse=True)
    return tuple(piece for piece in pieces[:_MOST_PIECES] if piece.share >= _LEAST_SHARE)


def as_text(advice: Sequence[Advice]) -> list[str]:
    return ["", "What would gain most:", *map(str, advice)] if advice else []


def _outside_kernels(times: Times) -> Iterator[tuple[float, str]]:
    if times.has_traced:
        yield times.python, "is Python and Dynamo's tracing, which a warm call skips."
    elif times.used_device:
        yield times.python, "is Python and recording. Put the step under @wick.replay, which skips both."
    else:
        yield (
            times.python,
            "is Python and Dynamo's guards. wick.export skips them, as does @wick.replay on the device.",
        )
    yield times.compiling, "is compiling. Warm up first; if that goes on, remove the causes listed above."
    for name, seconds in times.fallbacks.items():
        yield seconds, f"is {name}, which ran in PyTorch. Use another op, or call it less often."
    for name, seconds in times.eager.items():
        yield (
            seconds,
            f"is {name}, which ran in eager, outside the compiled graphs. fullgraph=True says why, "
            "and the device runs any code.",
        )


def _inside_kernels(times: Times, products: Sequence[Product] | None) -> Iterator[tuple[float, str]]:
    if products is None:
        yield times.kernels, "is kernels. wick.profile shows which, and whether freezing or int8 would help."
        return
    thin = sum(product.seconds for product in products if product.flops_per_byte < _MEMORY_BOUND)
    yield thin, 'is products that wait for their weights. For inference, weights="int8" reads a quarter.'
    wide = [product for product in products if product.flops_per_byte >= _MEMORY_BOUND]
    yield (
        sum(product.seconds for product in wide),
        'is float32 products and convolutions. Try precision="int8" for inference, or "bf16".',
    )
    if not times.used_device:
        yield (
            sum(product.seconds for product in wide if not product.is_packed),
            'is products that pack their operands in each call. For inference, use {"freeze": True}.',
        )
