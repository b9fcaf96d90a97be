"""Random ops that take more than a formula: choices, permutations, and the gamma family."""

import math

import torch

from wick._ops import ir
from wick._ops.lowered import TensorMeta
from wick._ops.nesting import call
from wick._ops.probes import Arguments, contiguous_meta
from wick._ops.registry import aten, lowers
from wick._ops.rules.random.sampling import gaussian, long_words, open_unit, with_generator
from wick._ops.values import Value, need
from wick._torch_private import OpOverload

# A permutation is a sort of random keys. Beyond this length, PyTorch's shuffle repays its fallback.
_LONGEST_PERMUTATION = 1 << 12
# Each attempt succeeds at least 95 times in 100, so all fail less often than float32 can show.
_GAMMA_ATTEMPTS = 6


def _choices(op: OpOverload, arguments: Arguments) -> TensorMeta:
    weights, count = arguments["self"], arguments["num_samples"]
    need(weights.rank in (1, 2) and weights.is_float and weights.count, "one or two dimensions of floats")
    need(count > 0 and (arguments["replacement"] or count <= weights.shape[-1]), "enough categories")
    need(weights.shape[-1] <= 1 << 24, "no more categories than eager takes")
    return contiguous_meta(torch.int64, (*weights.shape[:-1], count))


@lowers("multinomial", probe=_choices)
def multinomial(weights: Value, count: int, replaces: bool) -> Value:
    weights = weights.widened()
    message = "probability tensor contains either `inf`, `nan` or element < 0: {}"
    weights = ir.require(weights, (weights >= 0) & (weights < math.inf), RuntimeError, message)
    peak = ir.reduce("amax", weights, [-1])
    message = "invalid multinomial distribution: the probabilities add up to {}"
    weights = weights / ir.require(peak, peak > 0, RuntimeError, message)
    if replaces and count > 1:
        ends = call(aten("cumsum"), weights, -1, dtype=torch.float64)
        total = ir.narrow(ends, -1, ends.shape[-1] - 1, 1)
        points = open_unit((*weights.shape[:-1], count), torch.float64) * total
        chosen: Value = call(aten("searchsorted.Tensor"), ends, points)
        return chosen
    # Of exponential clocks with these rates, the first to ring. Among many, the winner's draw is near zero,
    # where float32's 24 random bits would be too coarse.
    draws = ir.minimum(open_unit(weights.shape, torch.float64).to(weights.dtype), 1 - 2.0**-24)
    speeds = weights / -ir.log1p(-draws)
    first: Value = (
        call(aten("argmax"), speeds, -1, True) if count == 1 else call(aten("topk"), speeds, count)[1]
    )
    return first


def _permutation(op: OpOverload, arguments: Arguments) -> TensorMeta:
    need(arguments["n"] <= _LONGEST_PERMUTATION, "a short permutation")
    meta: TensorMeta = with_generator("generator")(op, arguments)
    return meta


@lowers("randperm", "randperm.generator", probe=_permutation)
def randperm(count: int) -> Value:
    order: Value = call(aten("sort"), long_words((count,)))[1]
    return order


def _log_gamma_variates(shape_parameter: Value) -> Value:
    """By Marsaglia and Tsang's rejection method. As logarithms, small variates do not underflow."""
    need(shape_parameter.dtype == torch.float32, "float32")
    alpha, shape = shape_parameter, shape_parameter.shape
    is_small = alpha < 1
    centre = ir.select(is_small, alpha + 1, alpha) - 1 / 3
    spread = 1 / ir.sqrt(9 * centre)
    accepted = centre.peer(0)
    for _ in range(_GAMMA_ATTEMPTS):
        noise = gaussian(shape, alpha.dtype)
        log_cube = 3 * ir.log1p(spread * noise)  # NaN, and so rejected, where the cube is negative
        limit = 0.5 * noise * noise + centre * (log_cube - ir.expm1(log_cube))
        accepted = ir.select(ir.log(open_unit(shape, alpha.dtype)) < limit, log_cube, accepted)
    return ir.log(centre) + accepted + ir.select(is_small, ir.log(open_unit(shape, alpha.dtype)) / alpha, 0)


@lowers("_standard_gamma")
def standard_gamma(alpha: Value) -> Value:
    return ir.maximum(ir.exp(_log_gamma_variates(alpha)), torch.finfo(alpha.dtype).tiny)


@lowers("_sample_dirichlet")
def dirichlet(alpha: Value) -> Value:
    shares = call(aten("_softmax"), _log_gamma_variates(alpha), -1, False)
    return ir.clamp(shares, torch.finfo(alpha.dtype).tiny, 1 - 2.0**-24)
