"""Pretrained language models, with tensors in and a tensor out so that every runner can take them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

BERT = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained(name: str, *, generates: bool) -> Any:
    """The weights are copied out of the mapped file, so that they count as the plain model's memory."""
    import transformers  # Not at the top: it takes seconds, and most workloads do without.

    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def tokens(count: int, batch: int = 1) -> Tensor:
    return torch.randint(1000, 20000, (batch, count))


class WholeSequence(nn.Module):
    """An encoder's hidden states, or a decoder's logits, for all tokens."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        output: Tensor = self.model(ids, use_cache=False)[0]
        return output


def whole_sequence(
    name: str, generates: bool, batch: int = 1, length: int = 128
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return WholeSequence(pretrained(name, generates=generates)).eval(), (tokens(length, batch),)


class NextTokenLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        loss: Tensor = self.model(ids, labels=ids, use_cache=False).loss
        return loss


def lora_training(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    import peft

    # Adapters that start at zero would leave half of them without a gradient to check.
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return NextTokenLoss(peft.get_peft_model(pretrained(name, generates=True), adapters)).train(), (
        tokens(128, 2),
    )


def checkpointed_training() -> tuple[nn.Module, tuple[Tensor, ...]]:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 8, "num_attention_heads": 4}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("llama", vocab_size=1024, **sizes)
    )
    model.gradient_checkpointing_enable()
    return NextTokenLoss(model).train(), (torch.randint(1024, (4, 256)),)


class NextToken(nn.Module):
    """One decoding step in a static cache that is half full. It then steps back, so that it can repeat."""

    def __init__(self, model: Any, prompt: Tensor) -> None:
        from transformers import StaticCache

        super().__init__()
        self.model = model
        self.prompt = prompt
        self.cache: Any = StaticCache(model.config, max_cache_len=2 * prompt.shape[1])
        with torch.no_grad():
            model(prompt, cache=self.cache, logits_to_keep=1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Takes the cache along in `.to()`."""
        for layer in self.cache.layers:
            for name in ("keys", "values", "cumulative_length"):
                setattr(layer, name, fn(getattr(layer, name)))
            layer.device = layer.keys.device
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def forward(self, token: Tensor) -> Tensor:
        logits: Tensor = self.model(token, cache=self.cache).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
        return logits


def next_token(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return NextToken(pretrained(name, generates=True), tokens(128)).eval(), (tokens(1),)
