"""The three ops that all of `torch.fft`, `stft` and `istft` come down to."""

from typing import Any

from wick._ops import ir
from wick._ops.complex_primitives import on_each_part
from wick._ops.probes import Arguments, miniature, restride
from wick._ops.registry import lowers, lowers_complex
from wick._ops.rules.complex.arithmetic import conjugate
from wick._ops.rules.structural.movement import flip
from wick._ops.symbols import root
from wick._ops.values import Value, need, node
from wick._torch_private import OpOverload

# PyTorch's numbers for what a result is divided by.
_NOTHING, _ROOT_OF_LENGTH, _LENGTH = range(3)


def _transformed(z: Value, dims: list[int], is_inverse: bool) -> Value:
    for dim in reversed(dims):
        z = Value.of_stacked(node("fft", z.stacked(), attributes=(dim, int(is_inverse))))
    return z


def _normalised(x: Value, length: int, mode: int) -> Value:
    if mode == _NOTHING:
        return x
    factor = 1 / (length if mode == _LENGTH else root(length))
    return on_each_part(lambda part: part * factor, x) if x.dtype.is_complex else x * factor


@lowers("_fft_c2c")
@lowers_complex("_fft_c2c")
def complex_to_complex(z: Value, dims: list[int], mode: int, is_forward: bool) -> Value:
    return _normalised(_transformed(z, dims, not is_forward), ir.extent(z, dims), mode)


@lowers("_fft_r2c")
@lowers_complex("_fft_r2c")
def real_to_complex(x: Value, dims: list[int], mode: int, is_one_sided: bool) -> Value:
    *others, last = dims
    z = Value.of_stacked(node("rfft", x, attributes=(last,)))
    if not is_one_sided and (missing := x.shape[last] - z.shape[last]):
        z = ir.concatenate([z, conjugate(flip(ir.narrow(z, last, 1, missing), [last]))], last)
    return _normalised(_transformed(z, others, False), ir.extent(x, dims), mode)


def _probe_length(op: OpOverload, arguments: Arguments) -> Any:
    """A spectrum of two points goes with a length of two."""
    z, dims, length = arguments["self"], arguments["dim"], min(arguments["last_dim_size"], 2)
    need(dims and length > 0 and z.shape[dims[-1]] >= length, "a length, and half of its spectrum")

    def shortened(x: Value) -> Value:
        short = Value(None, x.dtype, ir.replaced(x.shape, dims[-1], length))
        short.strides = restride(x.meta, short.shape)
        return short

    tensors = {name: shortened(arguments[name]) for name in ("self", "out") if name in arguments}
    return miniature(last_dim_size=length)(op, {**arguments, **tensors})


@lowers("_fft_c2r", probe=_probe_length)
@lowers_complex("_fft_c2r")
def complex_to_real(z: Value, dims: list[int], mode: int, length: int) -> Value:
    *others, last = dims
    need(z.shape[last] > length // 2, "half of a spectrum")
    z = _transformed(ir.narrow(z, last, 0, length // 2 + 1), others, True)
    x = node("irfft", z.stacked(), attributes=(last, length))
    return _normalised(x, ir.extent(x, dims), mode)
