"""Writes the sample files of the present version of the format, with inputs and eager's outputs.

Run it once for each new version. The samples of a version that has been released never change: they show that
its files still open. They also seed the loader's fuzzer, which is why they are small and many.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torchvision import ops

import wick
from export_checks import Of
from wick import _native


def rows(*sizes):
    return lambda count: (torch.randn(count, *sizes),)


def with_positions(count):
    return torch.randn(count, 4), torch.randint(4, (count, 3))


def unary(_, x):
    names = "neg abs floor ceil trunc round sqrt exp exp2 expm1 log log2 log10 log1p sin cos erf erfc lgamma"
    x = x.abs() + 0.5
    return *(getattr(torch, name)(x) for name in names.split()), *x.frexp()


def activations(_, x):
    return x.tanh(), x.sigmoid(), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.hardswish(x)


def binary(_, x):
    a, b = x[:, :2].abs() + 1, x[:, 2:].abs() + 1.5
    names = "sub div fmod atan2 pow copysign nextafter igamma igammac maximum minimum eq ne lt le"
    return (
        *(getattr(torch, name)(a, b) for name in names.split()),
        torch.special.zeta(b, a),
        torch.special.legendre_polynomial_p(a, 3),
        torch.where(a > b, a.clamp(1.2, 2), torch.addcmul(a, a, b)),
    )


def integers(_, x, k):
    n = (x[:, :3] * 100).long()
    return n & k, n | k, n ^ k, ~n, n << k, n >> k, n.gcd(k), n // (k + 1), n.t() @ k, n.to(torch.int8)


def reductions(_, x):
    return x.sum(0), x.prod(1), x.amax(1), x.amin(0), x.var(1), x.softmax(1), F.layer_norm(x, (4,))


def layouts(_, x):
    return torch.cat([x.flip(0), F.pad(x[:, 1:], (1, 0)), x.tril()]).t(), x.unfold(1, 2, 1), x.repeat(2, 1)


def convolutions(self, x):
    return self.back(self.depthwise(self.first(x).relu()) + self.point(x)), self.groups(x)


def pooling(_, x):
    return *F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 2), F.max_pool2d(x, 2)


def resampling(_, x):
    return (
        F.interpolate(x, (7, 4), mode="bilinear"),
        *F.adaptive_max_pool2d(x, 4, return_indices=True),
        F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
    )


def gradients(_, x):
    aten, (small, places) = torch.ops.aten, F.max_pool2d(x, 2, return_indices=True)
    window = [2, 2], [2, 2], [0, 0]
    return (
        aten.max_pool2d_with_indices_backward(small, x, *window, [1, 1], False, places),
        aten.avg_pool2d_backward(small, x, *window, False, True, None),
        aten.upsample_bilinear2d_backward(x.sum(0, keepdim=True), [6, 6], [1, 4, 4, 5], False),
        nn.grad.conv2d_weight(x, (4, 4, 2, 2), small, stride=2),
    )


def detection(_, x):
    corners = x[:, 0, 0, :2].abs()
    boxes = torch.cat([corners, corners + 3], 1)
    return ops.nms(boxes, x[:, 1, 0, 0], 0.5), ops.roi_align(x, F.pad(boxes, (1, 0)), 2, sampling_ratio=2)


def of_sizes(_, x):
    count = x.shape[0]
    return x.mean(0) / count**0.5, x * (count % 2) + torch.sym_max(count, 3), x * torch.sym_sqrt(count)


def attention(_, x):
    attend = F.scaled_dot_product_attention
    return attend(x, x * 2, x + 1, is_causal=True), attend(x, x[:, :1], x[:, 1:], x[..., :5], enable_gqa=True)


def indexing(_, x, k):
    return x.gather(1, k), x.scatter_add(1, k, x), x.scatter_reduce(1, k, x, "amax"), x.t()[k]


def tables(self, x, k):
    return self.table(k), self.bags(k.amax(0, keepdim=True)), torch.searchsorted(x.abs().cumsum(1), x)


def sorting(_, x):
    return *x.sort(0), *x.topk(2), *x.kthvalue(2), *x.median(1), x.round().mode(1)[0], x.argmax(1)


def scans(_, x):
    return x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), *x.cummax(0), *x.cummin(1)


def recurrent(self, x):
    return tuple(layer(x)[0] for layer in self.children())


def branch(self, x):
    return torch.cond(x.sum() > 0, self.linear.forward, lambda x: x.cos() * 2, (x,))


def loop(_, x):
    return while_loop(lambda n, x: x.abs().max() > 0.2, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))


def over_rows(self, x):
    last, each = scan(lambda h, row: ((y := self.linear(h + row).tanh()), y * 2), torch.zeros(4), x)
    return last, map_rows(lambda row: row.softmax(0), each)


def counted(_, x):
    return x[x[:, 0] > 0] * x.amax().item(), (x > 0).nonzero()


def remember(self, x):
    self.rows.index_copy_(0, self.count[None], x.sum(0, keepdim=True))
    self.count += 1
    return self.rows * 2


def random(_, x):
    return (x + torch.rand_like(x)).ge(x).all(1)


def samples():
    """By name: the model, what makes its inputs for a number of rows, and the options."""
    linear, images = nn.Linear(4, 4), rows(4, 6, 6)
    layers = {
        "first": nn.Conv2d(4, 4, 3, padding=1),
        "depthwise": nn.Conv2d(4, 4, 3, padding=1, groups=4),
        "point": nn.Conv2d(4, 4, 1),
        "groups": nn.Conv2d(4, 4, 2, 2, dilation=2, groups=2),
        "back": nn.ConvTranspose2d(4, 1, 2, 2),
    }
    cells = {
        "tanh": nn.RNN(4, 2),
        "relu": nn.RNN(4, 2, nonlinearity="relu"),
        "gru": nn.GRU(4, 2),
        "lstm": nn.LSTM(4, 2),
        "projected": nn.LSTM(4, 3, proj_size=2),
    }
    plain = unary, activations, binary, reductions, layouts, sorting, scans, loop, counted, random
    return {
        **{each.__name__: (Of(each), rows(4), None) for each in (*plain, of_sizes)},
        **{each.__name__: (Of(each), images, None) for each in (pooling, resampling, gradients, detection)},
        **{each.__name__: (Of(each), with_positions, None) for each in (integers, indexing)},
        **{each.__name__: (Of(each, linear=linear), rows(4), None) for each in (branch, over_rows)},
        "convolutions": (Of(convolutions, **layers), images, None),
        "recurrent": (Of(recurrent, **cells), rows(2, 4), None),
        "attention": (Of(attention), rows(2, 5, 8), None),
        "tables": (Of(tables, table=nn.Embedding(4, 2), bags=nn.EmbeddingBag(4, 2)), with_positions, None),
        "state": (Of(remember, rows=torch.zeros(2, 4), count=torch.tensor(0)), rows(4), None),
        "linear": (linear, rows(4), None),
        "quantized": (nn.Linear(32, 16), rows(32), {"weights": "int8"}),
        "narrow": (nn.Linear(32, 16), rows(32), {"precision": "bf16"}),
    }


def main(folder: Path) -> None:
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    arrays = {}
    for name, (model, make, options) in samples().items():
        example = make(3)
        sizes = ({0: Dim("rows", max=1000)},) * len(example)
        sizes = (sizes,) if isinstance(model, Of) else sizes
        wick.export(model.eval(), example, folder / f"{name}.wick", dynamic_shapes=sizes, options=options)
        for call, inputs in enumerate([make(2), make(5)]):
            with torch.no_grad():
                outputs = model(*inputs)
            for side, tensors in ("in", inputs), ("out", outputs if type(outputs) is tuple else [outputs]):
                arrays |= {f"{name}.{call}.{side}.{i}": tensor.numpy() for i, tensor in enumerate(tensors)}
    np.savez_compressed(folder / "calls.npz", **arrays)


if __name__ == "__main__":
    default = Path(__file__).with_name(f"version_{_native.FORMAT_VERSION}")
    main(Path(sys.argv[1]) if sys.argv[1:] else default)
