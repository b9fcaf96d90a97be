"""Small models of Transformers' with random weights, and a comparison of Wick's loop with theirs."""

import functools

import torch
import transformers as hf

import wick

VOCABULARY = 61
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_PLAIN = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
_GROUPED = {**_PLAIN, "intermediate_size": 48, "num_key_value_heads": 2}
_HALVES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
} | {"d_model": 32, "decoder_start_token_id": 3, "init_std": 0.4}

DECODERS = {
    "llama": {**_GROUPED, "num_hidden_layers": 3},
    "gpt2": _PLAIN,
    "mistral": {**_GROUPED, "sliding_window": 5},
    "qwen3": {**_GROUPED, "head_dim": 20},
    "gemma3_text": {
        **_GROUPED,
        "head_dim": 8,
        "num_key_value_heads": 1,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": _GROUPED,
    "gpt_neox": {**_PLAIN, "intermediate_size": 48},
    "opt": {**_PLAIN, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.3},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "deepseek_v3": {
        **_GROUPED,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
    # These spell their attention out.
    "gptj": {**_PLAIN, "rotary_dim": 4},
    "bloom": _PLAIN,
    "gpt_oss": {
        **_GROUPED,
        "head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 4,
    },
}
ENCODER_DECODERS = {
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bart": {**_HALVES, "forced_eos_token_id": None},
    "whisper": {**_HALVES, "max_source_positions": 20, "begin_suppress_tokens": None, "eos_token_id": 2},
}


def new(family, **changes):
    settings = {**_TOKENS, "initializer_range": 0.3, **(DECODERS | ENCODER_DECODERS)[family], **changes}
    kinds = {
        "whisper": hf.AutoModelForSpeechSeq2Seq,
        "t5": hf.AutoModelForSeq2SeqLM,
        "bart": hf.AutoModelForSeq2SeqLM,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        config = hf.AutoConfig.for_model(family, **settings)
        return kinds.get(family, hf.AutoModelForCausalLM).from_config(config).eval()


# For tests that leave the model as it is, which then share its recording.
shared = functools.cache(new)


def prompt(model, rows=2, length=9):
    """The first of several texts is padded, on the side that its model expects."""
    config = model.config
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)}
    ids, mask = torch.randint(4, VOCABULARY, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
    if rows > 1:
        padding = slice(length - length // 3, None) if config.is_encoder_decoder else slice(length // 3)
        ids[0, padding] = mask[0, padding] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generate(model, **arguments):
    """Fails if Transformers' own loop ran, and gives the reason."""
    explained = wick.explain(model.generate, **arguments, custom_generate=wick.generate)
    causes = [event.cause for event in explained.events if event.kind == "fallback"]
    assert not causes, causes
    return explained.result


def assert_like_eager(model, tolerance=2e-4, **arguments):
    """The tokens, and each step's logits and scores. Gives Wick's result."""
    arguments = {"max_new_tokens": 8, "output_scores": True, "output_logits": True, **arguments}
    expected = model.generate(**arguments, return_dict_in_generate=True)
    result = generate(model, **arguments, return_dict_in_generate=True)
    assert result.sequences.tolist() == expected.sequences.tolist()
    for name in expected.keys() - {"cache"}:
        torch.testing.assert_close(result[name], expected[name], rtol=tolerance, atol=tolerance)
    return result
