"""Writes small files that generate, with eager's tokens, as tests/export/write_samples.py writes the others."""

import json
from pathlib import Path

import torch

from miniatures import new
from wick import _export, _native
from wick._export import file
from wick._export.weights import Quantizer
from wick._generate import saving

FOLDER = Path(__file__).parents[1] / "export/decoders"
PROMPT = [3, 1, 4, 1, 5]
SMALL = {"vocab_size": 11, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
GROUPED = {**SMALL, "intermediate_size": 8, "num_key_value_heads": 1}
# The changes to a miniature, and its cache.
SAMPLES = {
    "llama": ({**GROUPED, "num_hidden_layers": 2}, None),
    "mixtral": ({**GROUPED, "num_local_experts": 3, "sliding_window": 4}, "int8"),
    "gptj": ({**SMALL, "n_positions": 64}, "f16"),
}


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    options = _export.parse_options(None)
    for family, (changes, cache) in SAMPLES.items():
        model, path = new(family, **changes), FOLDER / f"{family}_{_native.FORMAT_VERSION}.wick"
        model.generation_config.update(
            max_new_tokens=8, repetition_penalty=1.5, no_repeat_ngram_size=2, suppress_tokens=[0]
        )
        model.generation_config.update(prompt_lookup_num_tokens=2 if family == "llama" else None)
        with file.replacing(path) as output:
            file.write(output, [], saving.describe(model, None, cache, options, Quantizer(options.weights)))
        tokens = model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
        path.with_suffix(".json").write_text(json.dumps({"prompt": PROMPT, "tokens": tokens}) + "\n")


if __name__ == "__main__":
    main()
