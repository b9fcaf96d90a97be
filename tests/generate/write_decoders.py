"""Writes small files that generate, with eager's tokens. Those of a released version never change."""

import json
from pathlib import Path

import torch
import transformers as hf
from torch import nn
from torch.nn.functional import grouped_mm, scaled_dot_product_attention
from transformers.modeling_outputs import CausalLMOutputWithPast

from wick import _export, _native
from wick._export import file
from wick._export.weights import Quantizer
from wick._generate import saving

FOLDER = Path(__file__).parents[1] / "export/decoders"
PROMPT = [3, 1, 4, 1, 5]


class Toy(hf.PreTrainedModel, hf.GenerationMixin):
    """Few enough kinds of calls for the fuzzer's largest file."""

    def __init__(self, attend):
        super().__init__(hf.GPT2Config(n_layer=1, vocab_size=11, bos_token_id=0, eos_token_id=0))
        self.attend, self.table, self.head = attend, nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.experts = nn.Parameter(torch.randn(2, 8, 8))

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None, **_):
        x = self.table(input_ids)[:, None]
        keys, values = cache.update(x, x, 0)
        mask = torch.arange(keys.shape[2]) <= position_ids[:, None, :, None]
        mixed = self.attend(self, x, keys, values, mask)
        return CausalLMOutputWithPast(logits=self.head(mixed[:, 0]), cache=cache)


def paged(_, x, keys, values, mask):
    return scaled_dot_product_attention(x, keys, values, mask, scale=0.1)


def read(_, x, keys, values, mask):
    return mask.float() @ values


def experts(self, x, keys, values, mask):
    rows = paged(self, x, keys, values, mask).flatten(0, 2)
    ends = torch.arange(2).int() * rows.shape[0]
    return grouped_mm(rows, self.experts.transpose(1, 2), offs=ends).view(x.shape)


def main() -> None:
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    options = _export.parse_options(None)
    for attend, cache, lookup in (paged, "int8", 2), (read, "f16", None), (experts, None, None):
        model, path = Toy(attend).eval(), FOLDER / f"{attend.__name__}_{_native.FORMAT_VERSION}.wick"
        model.generation_config.update(
            max_new_tokens=8, repetition_penalty=1.5, no_repeat_ngram_size=2, suppress_tokens=[0]
        )
        tokens = model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
        path.with_suffix(".json").write_text(json.dumps({"prompt": PROMPT, "tokens": tokens}) + "\n")
        model.generation_config.prompt_lookup_num_tokens = lookup
        with file.replacing(path) as output:
            file.write(output, [], saving.describe(model, None, cache, options, Quantizer(options.weights)))


if __name__ == "__main__":
    main()
