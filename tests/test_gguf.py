"""GGUF's quantized weights keep their numbers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import wick
from wick import _gguf, _quantized

gguf = pytest.importorskip("gguf")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("fresh_dynamo")

# Where a block has its 16-bit floats, and how large those are for weights of about 0.05.
SCALES = {"Q8_0": ([0], 6e-4), "Q4_0": ([0], 1e-2), "Q4_K": ([0, 1], 2e-4), "Q6_K": ([104], 3e-5)}


def random_rows(name, columns, channels, generator):
    block_channels, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = generator.integers(256, size=(columns, channels // block_channels, block_bytes), dtype=np.uint8)
    places, size = SCALES[name]
    for place, factor in zip(places, (1, 7.5), strict=False):
        blocks.view(np.float16)[..., place] = generator.uniform(0.8, 1.2, blocks.shape[:2]) * size * factor
    return blocks.reshape(columns, -1)


@pytest.mark.parametrize("name", SCALES)
def test_each_format_gives_the_floats_that_ggufs_own_package_does(name):
    rows = random_rows(name, 37, 768, np.random.default_rng(0))
    result = _quantized.embedding(torch.arange(37), *_gguf.reordered(name.lower(), rows), torch.float32)
    assert torch.equal(result, torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[name])))


def write_llama(path, is_tied):
    writer, generator = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 512}
    for key, size in (sizes | {"head_count": 4, "head_count_kv": 2, "vocab_size": 100}).items():
        getattr(writer, f"add_{key}")(size)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices = {
        "token_embd": ("Q6_K", 100, 256),
        "blk.0.attn_q": ("Q4_0", 256, 256),
        "blk.0.attn_k": ("Q4_K", 128, 256),
        "blk.0.attn_v": ("Q8_0", 128, 256),
        "blk.0.attn_output": ("Q4_K", 256, 256),
        "blk.0.ffn_gate": ("Q4_0", 512, 256),
        "blk.0.ffn_down": ("Q6_K", 256, 512),
    } | ({} if is_tied else {"output": ("Q8_0", 100, 256)})
    for name, (kind, *shape) in matrices.items():
        rows = random_rows(kind, *shape, generator)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.add_tensor("blk.0.ffn_up.weight", generator.normal(0, 0.05, (512, 256)).astype(np.float16))
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", generator.uniform(0.5, 1.5, 256).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("is_tied", [True, False])
@torch.no_grad()
def test_a_model_stays_as_small_as_its_file_and_agrees_with_transformers_everywhere(is_tied, tmp_path):
    write_llama(path := tmp_path / "model.gguf", is_tied)
    model, words = wick.load_gguf(path), torch.randint(100, (2, 7))
    wide = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    widened = 2 * 512 * 256
    assert sum(each.nbytes for each in model.parameters()) < 1.03 * path.stat().st_size + widened
    result, expected = model(words).logits, wide(words).logits
    assert (result - expected).norm() < 0.03 * expected.norm()
    if is_tied:
        wick.export(model, (words,), tmp_path / "model.wick", kwargs={"use_cache": False})
        results = [
            wick.load(tmp_path / "model.wick")(words)["logits"],
            torch.compile(model, backend="wick", fullgraph=True)(words, use_cache=False).logits,
            model.to(wick.device())(words.to(wick.device())).logits.cpu(),
        ]
        assert_close(results, [result] * 3, atol=0.03, rtol=0)
        assert not wick.metrics.fallbacks()


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        wick.load_gguf(tmp_path / "absent.gguf")


@pytest.mark.parametrize("front_end", ["eager", "compile", "device"])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_a_layer_has_the_gradients_of_its_floats(name, front_end):
    rows, bias = random_rows(name, 37, 512, np.random.default_rng(0)), nn.Parameter(torch.randn(37))
    floats = torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[name]))
    device = wick.device() if front_end == "device" else "cpu"
    layer = _gguf.QuantizedLinear(_gguf.reordered(name.lower(), rows), bias).to(device)
    x, gradient = torch.randn(2, 5, 512, device=device, requires_grad=True), torch.randn(2, 5, 37)
    call = torch.compile(layer, backend="wick", fullgraph=True) if front_end == "compile" else layer
    call(x).backward(gradient.to(device))
    assert_close((x.grad.cpu(), layer.bias.grad.cpu()), (gradient @ floats, gradient.sum((0, 1))))
    assert not wick.metrics.fallbacks()


@pytest.mark.slow
def test_peft_gives_it_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    write_llama(path := tmp_path / "model.gguf", is_tied=True)
    wide = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    words, gradients, state = torch.randint(100, (2, 7)), [], {}
    for base in wide, wick.load_gguf(path):
        model = peft.get_peft_model(
            base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        model.load_state_dict(state := state or trained, strict=False)
        found = torch.autograd.grad(model(words, labels=words).loss, [*trained.values()])
        gradients.append(torch.cat([each.flatten() for each in found]))
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()
