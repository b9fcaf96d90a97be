"""Maximum and average pooling in two dimensions, fixed and adaptive, and their gradients."""

from collections.abc import Sequence

import torch

from wick._ops import ir
from wick._ops.lowered import TensorMeta
from wick._ops.probes import miniature
from wick._ops.registry import lowers
from wick._ops.values import Shape, Value, need, node

# The probe's results have their true height and width.
_IMAGES = miniature(keeps=(-2, -1))


def _pool(op: str, operands: Sequence[Value], attributes: Sequence[int]) -> Value:
    """Applies a pooling primitive to images that may lack a batch dimension."""
    x = operands[0]
    need(x.is_float and x.dtype != torch.float64 and x.count, "single or half precision, and elements")
    images = [(each if each.rank == 4 else ir.unsqueeze(each, 0)).widened() for each in operands]
    pooled = node(op, *images, attributes=attributes)
    return pooled if x.rank == 4 else ir.drop(pooled, [0])


def _window(lists: Sequence[Sequence[int]], result_shape: Shape) -> list[int]:
    """From the kernel, stride, padding and dilation, each of which may be one number for both dimensions."""
    kernel, stride, padding, dilation = lists
    pairs = (kernel, stride or kernel, padding, dilation, result_shape[-2:])
    return [each[end] for each in pairs for end in (0, -1)]


@lowers("max_pool2d_with_indices", probe=_IMAGES)
def max_pool(
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *,
    eager: tuple[TensorMeta, TensorMeta],
) -> tuple[Value, Value]:
    window = _window((kernel, stride, padding, dilation), eager[0].shape)
    return _pool("max_pool", [x], window), _pool("max_pool_index", [x], window)


@lowers("max_pool2d_with_indices_backward", probe=_IMAGES)
def max_pool_backward(
    grad: Value,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    index: Value,
) -> Value:
    window = _window((kernel, stride, padding, dilation), x.shape)
    return _pool("max_pool_grad", [grad, index.to(torch.int32)], window)


@lowers("avg_pool2d", probe=_IMAGES)
def avg_pool(
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
    *,
    eager: TensorMeta,
) -> Value:
    window = _window((kernel, stride, padding, [1]), eager.shape)
    return _pool("avg_pool", [x], (*window, int(counts_padding), divisor or 0))


@lowers("avg_pool2d_backward", probe=_IMAGES)
def avg_pool_backward(
    grad: Value,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value:
    window = _window((kernel, stride, padding, [1]), x.shape)
    return _pool("avg_pool_grad", [grad], (*window, int(counts_padding), divisor or 0))


def _even_kernel(large: Shape, small: Sequence[int]) -> list[int] | None:
    """The fixed window that an adaptive pooling amounts to, if its sizes divide."""
    need(0 not in small, "elements")
    pairs = list(zip(large[-2:], small[-2:], strict=True))
    return None if any(size % parts for size, parts in pairs) else [size // parts for size, parts in pairs]


def _adaptive_windows(size: int, parts: int, trailing: int) -> tuple[Value, Value, Value]:
    """Along one dimension: each window's positions, padded to one length; which are real; and how many."""
    part = ir.iota(parts, 1)
    start, end = part * size / parts, ((part + 1) * size + (parts - 1)) / parts
    positions = start + ir.iota(min(size // parts + 2, size))
    ones = (1,) * trailing
    is_real = ir.reshape(positions < end, (*positions.shape, *ones))
    return ir.minimum(positions, size - 1), is_real, ir.reshape(end - start, (parts, 1, *ones))


@lowers("_adaptive_avg_pool2d", probe=_IMAGES)
def adaptive_avg_pool(x: Value, size: list[int]) -> Value:
    kernel = _even_kernel(x.shape, size)
    if kernel is not None and x.dtype != torch.float64:
        return _pool("avg_pool", [x], (*_window((kernel, kernel, [0], [1]), tuple(size)), 0, 0))
    x = x.widened()
    for trailing, parts in ((1, size[0]), (0, size[-1])):
        dim = x.rank - 1 - trailing
        positions, is_real, length = _adaptive_windows(x.shape[dim], parts, trailing)
        windows = ir.select(is_real, ir.take_slices(x, dim, positions), 0)
        x = ir.drop(ir.total(windows, [dim + 1]) / length.to(x.dtype), [dim + 1])
    return x


@lowers("_adaptive_avg_pool2d_backward", probe=_IMAGES)
def adaptive_avg_pool_backward(grad: Value, x: Value) -> Value:
    kernel = _even_kernel(x.shape, grad.shape)
    if kernel is not None and x.dtype != torch.float64:
        return _pool("avg_pool_grad", [grad], (*_window((kernel, kernel, [0], [1]), x.shape), 0, 0))
    grad = grad.widened()
    for trailing in (0, 1):
        dim = x.rank - 1 - trailing
        positions, is_real, length = _adaptive_windows(x.shape[dim], grad.shape[dim], trailing)
        shares = ir.select(is_real, ir.unsqueeze(grad, dim + 1) / length.to(grad.dtype), 0)
        grad = ir.spread_slices(shares, dim, positions, x.shape[dim])
    return grad


def _even_window(x: Value, small: Sequence[int], result_shape: Shape) -> list[int]:
    kernel = _even_kernel(x.shape, small)
    need(kernel is not None, "sizes that divide")
    assert kernel is not None
    return _window((kernel, kernel, [0], [1]), result_shape)


@lowers("adaptive_max_pool2d", probe=_IMAGES)
def adaptive_max_pool(x: Value, size: list[int]) -> tuple[Value, Value]:
    window = _even_window(x, size, tuple(size))
    return _pool("max_pool", [x], window), _pool("max_pool_index", [x], window)


@lowers("adaptive_max_pool2d_backward", probe=_IMAGES)
def adaptive_max_pool_backward(grad: Value, x: Value, index: Value) -> Value:
    return _pool("max_pool_grad", [grad, index.to(torch.int32)], _even_window(x, grad.shape, x.shape))
