"""Writes the sample files of what the present version of the format adds, with inputs and eager's outputs.

The samples of a version that has been released never change: they show that its files still open. They also
seed the loader's fuzzer, which is why they are small and many. For a new version, replace the models here,
and give them new names.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import wick
from export_checks import Of
from wick import _gguf, _native, _quantized


def rows(*sizes):
    return lambda count: (torch.randn(count, *sizes),)


def random_bytes(*sizes):
    return torch.randint(-128, 128, sizes, dtype=torch.int8)


def read_weight(name, data, columns, channels):
    format = _native.FORMATS.index(name)

    def read(self, x, k):
        def look_up(index):
            return _quantized.embedding(index, self.data, format, columns, channels, torch.float32)

        if torch.compiler.is_exporting():
            return _quantized.linear(x, self.data, None, format, columns), look_up(k)
        return F.linear(x, look_up(torch.arange(columns))), look_up(k)

    def make(count):
        return torch.randn(count, channels) / 2, torch.randint(columns, (count,))

    return Of(read, data=data), make, None


def own_weight(name):
    weight = torch.randn(1, 18, 40) / 8 + torch.randn(40) / 8
    return read_weight(name, _quantized.quantize(weight, _native.FORMATS.index(name)), 18, 40)


def gguf_weight(name, block_channels, block_bytes, places, scale):
    """`places` are those of a block's 16-bit floats."""
    blocks = random_bytes(5, 2, block_bytes).view(torch.uint8).numpy()
    blocks.view(np.float16)[..., places] = scale
    return read_weight(name, _gguf.reordered(name, blocks.reshape(5, -1)).data.data, 5, 2 * block_channels)


def of_bytes(self, x):
    ops, grid = torch.ops.quantized_decomposed, (1 / 32, 99, 0, 255, torch.uint8)
    x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)
    matrix, kernel = (
        ops.dequantize_per_tensor(each, 1 / 256, 0, -128, 127, torch.int8) for each in self.buffers()
    )
    integers = torch._int_mm(x[:, 0, 0].mul(9).to(torch.int8), self.matrix.T)
    return F.linear(x, matrix), F.conv2d(x, kernel, padding=1), integers


def of_nibbles(self, x):
    return torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.packed, 32, self.grid)


def spectra(_, x):
    spectrum = torch.fft.rfft(x)
    return (
        torch.view_as_real(torch.fft.fft(spectrum)),
        torch.fft.irfft(spectrum * spectrum),
        x.round().unique(),
    )


def solves(_, x):
    matrices = x @ x.mT + 4 * torch.eye(3)
    factor = torch.linalg.cholesky(matrices)
    return torch.linalg.solve_triangular(factor, x, upper=False), torch.linalg.solve(matrices, x)


def both_ways(self, x):
    return tuple(layer(x)[0] for layer in self.children())


def samples():
    """By name: the model, what makes its inputs for a number of rows, and the options."""
    cells = {"gru": nn.GRU(4, 2, bidirectional=True), "lstm": nn.LSTM(4, 3, proj_size=2, bidirectional=True)}
    layers = nn.Sequential(nn.Conv2d(16, 32, 2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(288, 32))
    weights = {"matrix": random_bytes(8, 6), "kernel": random_bytes(3, 4, 3, 3)}
    return {
        **{name: own_weight(name) for name in ("int8", "int6", "int5", "int4", "w8a8")},
        "q8_0": gguf_weight("q8_0", 32, 34, [0], 1e-3),
        "q4_0": gguf_weight("q4_0", 32, 18, [0], 1e-2),
        "q4_k": gguf_weight("q4_k", 256, 144, [0, 1], 1e-4),
        "q6_k": gguf_weight("q6_k", 256, 210, [104], 2e-5),
        "bytes": (Of(of_bytes, **weights), rows(4, 6, 6), None),
        "int8_operands": (layers, rows(16, 2, 2), {"precision": "int8"}),
        "spectra": (Of(spectra), rows(6), None),
        "solves": (Of(solves), rows(3, 3), None),
        "both_ways": (Of(both_ways, **cells), rows(2, 4), None),
        "nibbles": (
            Of(of_nibbles, packed=random_bytes(80, 16).view(torch.uint8), grid=torch.randn(1, 80, 2) / 8),
            rows(32),
            None,
        ),
        "int8_depthwise": (nn.Conv2d(16, 16, 8, padding=3, groups=16), rows(16, 3, 3), {"precision": "int8"}),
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
