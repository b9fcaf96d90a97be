"""Greedy tokens and their logits equal eager's, with no code for any of these architectures."""

import pytest
import torch
import transformers as hf

import wick
from miniatures import DECODERS, ENCODER_DECODERS, assert_like_eager, generate, new, prompt, shared

QUICK = ("llama", "mistral", "mixtral", "gptj", "bart")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow)
        for each in DECODERS | ENCODER_DECODERS
    ],
)
def test_a_padded_batch_and_one_stream(family):
    model = shared(family)
    assert_like_eager(model, **prompt(model))
    assert_like_eager(model, **prompt(model, rows=1, length=1), max_new_tokens=3)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_long_prompt_crosses_chunks_pages_and_parts(family):
    model = shared(family)
    assert_like_eager(model, **prompt(model, rows=2, length=570), tolerance=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_halves(dtype):
    model = new("llama", initializer_range=0.1).to(dtype)
    assert_like_eager(model, **prompt(model), max_new_tokens=2, tolerance=0.05)


@pytest.mark.parametrize(
    ("heads", "width"),
    [(1, 72), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(3, 34), (5, 64)])],
)
def test_groups_of_heads_and_widths_around_the_registers(heads, width):
    sizes = {"hidden_size": 30, "num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": width}
    model = new("llama", **sizes, num_hidden_layers=1)
    assert_like_eager(model, **prompt(model, length=300), max_new_tokens=3, tolerance=2e-3)


@pytest.mark.slow
def test_new_lengths_compile_little_however_deep_the_model():
    model = new("llama", num_hidden_layers=12)
    generate(model, **prompt(model, rows=1), max_new_tokens=2)
    wick.metrics.reset()
    generate(model, **prompt(model, rows=1, length=23), max_new_tokens=90)
    assert 1 <= wick.metrics.counters()["compiles"] <= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("GPT2LMHeadModel", "openai-community/gpt2"),
        ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("T5ForConditionalGeneration", "google-t5/t5-small"),
        ("WhisperForConditionalGeneration", "openai/whisper-tiny"),
    ],
)
def test_pretrained_models(kind, name):
    model = getattr(hf, kind).from_pretrained(name, dtype=torch.float32).eval()
    if model.main_input_name == "input_features":
        inputs = {**prompt(model, rows=1), "language": "en"}
    else:
        side = "right" if model.config.is_encoder_decoder else "left"
        tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = ["translate English to German: The candle burns at both ends.", "The sky is blue because"]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
    for beams in (1, 3):
        settings = {"max_new_tokens": 16, "do_sample": False, "num_beams": beams}
        assert generate(model, **inputs, **settings).tolist() == model.generate(**inputs, **settings).tolist()
