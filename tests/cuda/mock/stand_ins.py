"""CPU code for the CUDA kernels that the CPU lacks, or whose arguments and results differ from the CPU's.

eager.py converts each result to the dtype and strides that it has on a GPU. With cuDNN enabled again,
convolutions and batch norm work, and take cuDNN's layouts. The fused cells of LSTM and GRU are missing.
"""

import math
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _widened(tensor):
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _in_float32(op, *args, **kwargs):
    """A GPU computes on halves in float32, and keeps statistics so."""
    return op(*tree_map_only(torch.Tensor, _widened, args), **kwargs)


def _batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon):
    """Outside training too, a GPU returns the statistics that it used."""
    running = tree_map_only(torch.Tensor, _widened, (mean, variance))
    results = _in_float32(aten.native_batch_norm, x, weight, bias, *running, training, momentum, epsilon)
    if not training:
        return results[0], running[0], (running[1] + epsilon).rsqrt()
    if mean is not None:
        mean.copy_(running[0])
        variance.copy_(running[1])
    return results


def _cudnn_batch_norm(*args):
    output, *statistics = _batch_norm(*args)
    return output, *(statistics if args[5] else (None, None)), None


def _cudnn_batch_norm_backward(x, grad, weight, *saved):
    *statistics, epsilon, _ = saved
    return _in_float32(
        aten.native_batch_norm_backward, grad, x, weight, *statistics, True, epsilon, [True] * 3
    )


def _rms_norm(x, shape, weight, epsilon):
    axes = list(range(-len(shape), 0))
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    factor = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return x * factor * (1 if weight is None else weight), factor


def _rms_norm_backward(grad, x, shape, factor, weight, wanted):
    axes = list(range(-len(shape), 0))
    normal, scaled = x * factor, grad * (1 if weight is None else weight)
    of_x = (scaled - normal * (scaled * normal).mean(axes, keepdim=True)) * factor
    return of_x, (grad * normal).sum_to_size(shape)


def _embedding_bag(weight, indices, offsets, *options):
    """A GPU always gives each index's bag, and a size for each offset."""
    output, _, sizes, largest = aten._embedding_bag(weight, indices, offsets, *options)
    bags = torch.bucketize(torch.arange(len(indices)), offsets, right=True) - 1
    return output, bags, torch.nn.functional.pad(sizes, (0, len(offsets) - len(sizes))), largest


def _log_sigmoid_backward(grad, x, _):
    return grad * torch.sigmoid(-x)


def _softmax(op, x, dim, half_to_float):
    return op(_widened(x), dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(_widened(grad), _widened(output), dim, _widened(grad).dtype)


def _attention_weights(query, key, bias, dropout, seed, is_causal, scale):
    """The softmax, the factors of its dropout, the log of its denominators, and the scale."""
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return aten._safe_softmax(scores, -1), (draws >= dropout) / (1 - dropout), scores.logsumexp(-1), scale


def _attention(query, key, value, bias, dropout, is_causal, scale):
    seed = torch.randint(2**62, ())
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    weights, kept, log_sums, _ = _attention_weights(query, key, bias, dropout, seed, is_causal, scale)
    return (weights * kept) @ value, log_sums, seed


def _attention_backward(grad, query, key, value, bias, dropout, seed, is_causal, scale):
    heads = key.shape[1]
    key, value = (t.repeat_interleave(query.shape[1] // heads, 1) for t in (key, value))
    weights, kept, _, scale = _attention_weights(query, key, bias, dropout, seed, is_causal, scale)
    of_scores = aten._softmax_backward_data(grad @ value.mT * kept, weights, -1, weights.dtype)
    of_key, of_value = of_scores.mT @ query * scale, (weights * kept).mT @ grad
    of_key, of_value = (t.unflatten(1, (heads, -1)).sum(2) for t in (of_key, of_value))
    return of_scores @ key * scale, of_key, of_value, of_scores


def _efficient(query, key, value, bias, with_log_sums, dropout=0.0, is_causal=False, *, scale=None):
    output, log_sums, seed = _attention(query, key, value, bias, dropout, is_causal, scale)
    log_sums = torch.nn.functional.pad(log_sums, (0, -log_sums.shape[-1] % 32), value=math.inf)
    return output, log_sums if with_log_sums else None, seed, torch.tensor(0)


def _efficient_backward(
    grad, query, key, value, bias, _, __, seed, ___, dropout, ____, is_causal=False, *, scale=None
):
    return _attention_backward(grad, query, key, value, bias, dropout, seed, is_causal, scale)


def _flash(query, key, value, dropout=0.0, is_causal=False, with_debug_mask=False, *, scale=None):
    output, log_sums, seed = _attention(query, key, value, None, dropout, is_causal, scale)
    return output, log_sums, None, None, query.shape[2], key.shape[2], seed.repeat(2), torch.tensor(0), None


def _flash_backward(grad, query, key, value, *saved, scale=None):
    *_, dropout, is_causal, state, _ = saved
    return _attention_backward(grad, query, key, value, None, dropout, state[0], is_causal, scale)[:3]


STAND_INS = {
    aten.log_sigmoid_backward.default: partial(_in_float32, _log_sigmoid_backward),
    aten._embedding_bag.default: _embedding_bag,
    aten._embedding_bag_forward_only.default: _embedding_bag,
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten._fused_rms_norm.default: partial(_in_float32, _rms_norm),
    aten._fused_rms_norm_backward.default: partial(_in_float32, _rms_norm_backward),
    **{
        op: partial(_in_float32, op)
        for op in [
            aten.convolution.default,
            aten.convolution_backward.default,
            aten.native_layer_norm.default,
            aten.native_layer_norm_backward.default,
            aten.native_batch_norm_backward.default,
            aten.native_group_norm.default,
            aten.native_group_norm_backward.default,
        ]
    },
    **{op: partial(_softmax, op) for op in [aten._softmax.default, aten._log_softmax.default]},
    **{
        op: partial(_softmax_backward, op)
        for op in [aten._softmax_backward_data.default, aten._log_softmax_backward_data.default]
    },
    aten._scaled_dot_product_efficient_attention.default: partial(_in_float32, _efficient),
    aten._scaled_dot_product_efficient_attention_backward.default: partial(_in_float32, _efficient_backward),
    aten._scaled_dot_product_flash_attention.default: partial(_in_float32, _flash),
    aten._scaled_dot_product_flash_attention_backward.default: partial(_in_float32, _flash_backward),
}
