"""Decoding with llama.cpp, through its C API, on the weights of a GPT-2 or Llama model from Transformers."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bench.exported import Call

BUILDS = Path(__file__).resolve().parent.parent / "build/llama"


class _Parameters(ctypes.Structure):
    """Larger than llama.cpp's structures of parameters. The names are those of a context's, in the release
    that scripts/llama-cpp builds."""

    _fields_ = (
        *((name, c_int32) for name in ("n_ctx", "n_batch", "n_ubatch", "n_seq_max")),
        ("unused", c_int32 * 9),
        ("flash_attn_type", c_int32),
        ("rope_and_callback", c_void_p * 6),
        ("type_k", c_int32),
        ("type_v", c_int32),
        ("rest", ctypes.c_uint64 * 64),
    )


class _Batch(ctypes.Structure):
    _fields_ = (("count", c_int32), ("arrays", c_void_p * 6))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_model_default_params": (_Parameters,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _Parameters),
    "llama_context_default_params": (_Parameters,),
    "llama_init_from_model": (c_void_p, c_void_p, _Parameters),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_free": (None, c_void_p),
    "llama_model_free": (None, c_void_p),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_memory_seq_cp": (None, c_void_p, c_int32, c_int32, c_int32, c_int32),
}
_F32, _F16 = 0, 1  # as ggml_type
_MOST_AT_ONCE = 2048  # tokens, which is llama.cpp's default


def _library() -> ctypes.CDLL:
    build = "avx2" if os.environ.get("WICK_ISA") == "avx2" else "native"
    library = ctypes.CDLL(str(os.environ.get("LLAMA_LIBRARY") or BUILDS / build / "bin/libllama.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """As llama.cpp lays them out: rows are outputs, and rotary embeddings turn neighbouring channels."""
    config = model.config
    for name, weight in model.named_parameters():
        if config.model_type == "gpt2" and ".h." in name and weight.dim() == 2:
            weight = weight.T
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield name, weight.detach().contiguous()


def write(model: Any, path: Path, weights: str) -> None:
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in _tensors(model):
        kind = gguf.GGMLQuantizationType[weights if weight.dim() == 2 and "wpe" not in name else "F32"]
        known = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert known, f"llama.cpp has no name for {name}"
        writer.add_tensor(known, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Context:
    """A model with a cache for `rows` sequences, each of up to `length` tokens."""

    def __init__(
        self, path: Path, vocabulary: int, length: int, rows: int = 1, exact: bool = False, flash: bool = True
    ) -> None:
        """An exact cache is float32, where llama.cpp's default is float16."""
        self._llama = llama = _library()
        self._vocabulary = vocabulary
        llama.llama_backend_init()
        self._model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
        parameters = llama.llama_context_default_params()
        if (parameters.n_batch, parameters.flash_attn_type, parameters.type_v) != (_MOST_AT_ONCE, -1, _F16):
            raise RuntimeError(
                "this llama.cpp has other parameters than the one that scripts/llama-cpp builds"
            )
        parameters.n_ctx, parameters.n_seq_max, parameters.flash_attn_type = rows * length, rows, flash
        parameters.type_k = parameters.type_v = _F32 if exact else _F16
        self._context = self._model and llama.llama_init_from_model(self._model, parameters)
        if not self._context:
            raise RuntimeError("llama.cpp refused the model")
        llama.llama_set_n_threads(self._context, torch.get_num_threads(), torch.get_num_threads())
        self._memory = llama.llama_get_memory(self._context)

    def close(self) -> None:
        self._llama.llama_free(self._context)
        self._llama.llama_model_free(self._model)

    def decode(self, ids: NDArray[Any], past: int) -> list[NDArray[numpy.float32]]:
        """Takes [rows, tokens] after `past` others, and gives each row's last logits."""
        rows, count = ids.shape
        tokens, index = ids.astype(numpy.int32, order="C"), numpy.arange(ids.size, dtype=numpy.int32)
        owners = index // count
        places = owners.ctypes.data + owners.itemsize * index.astype(numpy.uint64)
        arrays = (
            tokens,
            None,
            past + index % count,
            numpy.ones_like(index),
            places,
            index % count == count - 1,
        )
        addresses = (c_void_p * 6)(*(None if each is None else each.ctypes.data for each in arrays))
        if status := self._llama.llama_decode(self._context, _Batch(ids.size, addresses)):
            raise RuntimeError(f"llama_decode returned {status}")
        found = (
            self._llama.llama_get_logits_ith(self._context, (row + 1) * count - 1) for row in range(rows)
        )
        return [numpy.ctypeslib.as_array(each, (self._vocabulary,)) for each in found]

    def keep(self, length: int) -> None:
        """Forgets each sequence's later tokens."""
        self._llama.llama_memory_seq_rm(self._memory, -1, length, -1)

    def copy_first(self, row: int) -> None:
        self._llama.llama_memory_seq_cp(self._memory, 0, row, -1, -1)


def next_token(step: nn.Module, _: tuple[Tensor, ...], weights: str) -> Call:
    """What `language.NextToken` does. `weights` names one of GGUF's types."""
    model: Any = step.model
    prompt: Any = step.prompt
    length = prompt.shape[1]
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        write(model, Path(file.name), weights)
        context = Context(Path(file.name), model.config.vocab_size, 2 * length)

    def call(token: Tensor) -> Tensor:
        (logits,) = context.decode(token.numpy(), length)
        context.keep(length)
        return torch.from_numpy(logits)[None, None]

    context.decode(prompt.numpy(), 0)
    return call
