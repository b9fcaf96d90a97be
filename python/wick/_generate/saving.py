"""The part of a model's file that generates: its decoder, its settings and its tokenizer."""

import json
from typing import Any

import torch

from wick._compile.options import Options
from wick._export.file import Generation
from wick._export.weights import Quantizer
from wick._generate import calls, decoders, planes
from wick._generate.recording import Form
from wick._ops.symbols import word_of

_MOST_KEYS = 2**31 - 2
_NEW_TOKENS = 512  # for a model that states no limit
# These are in the file, or have no effect on the tokens.
_SERVED_SETTINGS = """
    do_sample temperature top_k top_p min_p repetition_penalty no_repeat_ngram_size suppress_tokens
    max_length max_new_tokens min_new_tokens prompt_lookup_num_tokens bos_token_id eos_token_id pad_token_id
    use_cache cache_implementation output_attentions output_hidden_states transformers_version
""".split()  # noqa: SIM905


def lost_settings(config: Any) -> list[str]:
    """Those of a GenerationConfig that a file cannot hold."""
    usual = config._get_default_generation_params()
    given = {name for name, value in config.to_diff_dict().items() if value not in (None, usual.get(name))}
    return sorted(name for name in given.difference(_SERVED_SETTINGS) if not name.startswith("_"))


def _tokens(given: int | list[int] | None) -> list[int]:
    tokens = torch.tensor([] if given is None else given, dtype=torch.int64).flatten().tolist()
    return [len(tokens), *tokens]


def _settings(config: Any) -> list[int]:
    usual = config._get_default_generation_params()

    def setting(name: str) -> Any:
        return usual.get(name, 0) if (own := getattr(config, name)) is None else own

    def real(name: str) -> int:
        return word_of(float(setting(name)))

    return [
        config.max_new_tokens or config.max_length or _NEW_TOKENS,
        setting("min_new_tokens"),
        real("temperature") if config.do_sample else 0,
        setting("top_k"),
        *map(real, ("top_p", "min_p", "repetition_penalty")),
        setting("no_repeat_ngram_size"),
        setting("prompt_lookup_num_tokens"),
        *_tokens(config.eos_token_id),
        *_tokens(config.suppress_tokens),
    ]


def _texts(tokenizer: Any) -> dict[str, str]:
    if tokenizer is None:
        return {}
    texts = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": json.dumps(tokenizer.special_tokens_map),
    }
    return texts | ({"chat_template": tokenizer.get_chat_template()} if tokenizer.chat_template else {})


def describe(
    model: Any, tokenizer: Any, cache: str | None, options: Options, quantizer: Quantizer
) -> Generation:
    """For a model without an encoder. Raises DeclinedError if it cannot be recorded."""
    calls.check_model(model)
    decoder, _ = decoders.record(model, Form(planes.DTYPES[cache] if cache else None), options, quantizer)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _MOST_KEYS
    sizes = decoder.layer_count, decoder.key_multiple, min(decoder.most_keys, positions, _MOST_KEYS)
    return Generation(decoder.step, [*sizes, *_settings(model.generation_config)], _texts(tokenizer))
