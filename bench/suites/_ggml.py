"""A language model's weights as llama.cpp's own quantizer rounds them, widened to float32 again."""

import copy
import ctypes
from typing import Any

import numpy
import torch
from torch import Tensor

from bench import llama


def _rounded(library: ctypes.CDLL, weight: Tensor, name: str) -> tuple[Tensor, int]:
    """Of [outputs, inputs]. Also gives its bytes in that format."""
    import gguf

    kind, source = gguf.GGMLQuantizationType[name], weight.contiguous()
    data = numpy.empty(gguf.quant_shape_to_byte_shape(weight.shape, kind), numpy.uint8)
    addresses = map(ctypes.c_void_p, (source.data_ptr(), data.ctypes.data))
    library.ggml_quantize_chunk(kind.value, *addresses, *map(ctypes.c_int64, (0, *weight.shape)), None)
    return torch.from_numpy(gguf.dequantize(data, kind)), data.nbytes


def rounded(model: Any, name: str) -> tuple[Any, int]:
    """A copy, and the bytes of its weights. The vocabulary is wider, as `llama-quantize` makes it."""
    library = ctypes.CDLL(str(llama.BUILDS / "native/bin/libggml-base.so"))
    result, total = copy.deepcopy(model), 0
    for key, weight in result.named_parameters():
        if weight.dim() < 2 or "wpe" in key:
            total += weight.nbytes
            continue
        is_vocabulary = len(weight) == model.config.vocab_size
        wider = "Q8_0" if weight.shape[1] % 256 else "Q6_K"
        matrix = weight.data.T if model.config.model_type == "gpt2" and not is_vocabulary else weight.data
        values, size = _rounded(library, matrix, wider if is_vocabulary else name)
        matrix.copy_(values)
        total += size
    return result, total
