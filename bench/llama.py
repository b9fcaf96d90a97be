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
from torch import Tensor, nn

from bench.exported import Call

BUILDS = Path(__file__).resolve().parent.parent / "build/llama"


class _Parameters(ctypes.Structure):
    """Larger than llama.cpp's structures of parameters, whose fields change between releases."""

    _fields_ = (("first", ctypes.c_uint32), ("rest", ctypes.c_uint64 * 64))


class _Batch(ctypes.Structure):
    _fields_ = (("count", c_int32), ("arrays", c_void_p * 6))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_model_default_params": (_Parameters,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _Parameters),
    "llama_context_default_params": (_Parameters,),
    "llama_init_from_model": (c_void_p, c_void_p, _Parameters),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_batch_get_one": (_Batch, c_void_p, c_int32),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
}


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


def _write(model: Any, path: Path, weights: str) -> None:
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


def next_token(step: nn.Module, _: tuple[Tensor, ...], weights: str) -> Call:
    """What `language.NextToken` does. `weights` names one of GGUF's types."""
    model: Any = step.model
    prompt: Any = step.prompt
    llama, length = _library(), prompt.shape[1]
    llama.llama_backend_init()
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        _write(model, Path(file.name), weights)
        loaded = llama.llama_model_load_from_file(file.name.encode(), llama.llama_model_default_params())
    parameters = llama.llama_context_default_params()
    parameters.first = 2 * length  # the length of the cache
    context = loaded and llama.llama_init_from_model(loaded, parameters)
    if not context:
        raise RuntimeError("llama.cpp refused the model")
    llama.llama_set_n_threads(context, torch.get_num_threads(), torch.get_num_threads())

    def decode(tokens: Tensor) -> None:
        ids = tokens.numpy().astype(numpy.int32)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(ids.ctypes.data, ids.size)):
            raise RuntimeError(f"llama_decode returned {status}")

    def call(token: Tensor) -> Tensor:
        decode(token)
        logits = numpy.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (1, 1, vocabulary))
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, length, -1)
        return torch.from_numpy(logits)

    vocabulary = model.config.vocab_size
    decode(prompt)
    return call
