"""The models, and their files for each engine. Those are made once, in the folder of temporary files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench import exported, language, llama

SMALL, LARGE, WHISPER = "SmolLM2-135M", "Llama-550M", "whisper-tiny"
WHISPER_NAME = f"openai/{WHISPER}"
VOCABULARIES = {SMALL: 49152, LARGE: 32000}
_GGUF_TYPES = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}


def kept(name: str, write: Callable[[Path], object]) -> Path:
    return exported.kept(f"generation-{name}", write)


def _write_large(path: Path) -> None:
    """Eight of Llama 3.2 1B's layers, with random weights."""
    import transformers

    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=8, vocab_size=VOCABULARIES[LARGE], tie_word_embeddings=True
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    transformers.AutoTokenizer.from_pretrained(language.SMOLLM).save_pretrained(path)  # for CTranslate2


def source(title: str) -> str:
    return {SMALL: language.SMOLLM, WHISPER: WHISPER_NAME}.get(title) or str(kept(title, _write_large))


def load(title: str) -> Any:
    return language.pretrained(source(title), generates=True)


def for_llama(title: str, precision: str) -> Path:
    return kept(
        f"{title}-{precision}.gguf", lambda path: llama.write(load(title), path, _GGUF_TYPES[precision])
    )


def for_ctranslate2(title: str) -> str:
    """It quantizes as it loads."""

    def convert(path: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        files = ["tokenizer.json", "preprocessor_config.json"] if title == WHISPER else None
        TransformersConverter(source(title), copy_files=files).convert(
            str(path), quantization="float32", force=True
        )

    return str(kept(f"{title}.ct2", convert))
