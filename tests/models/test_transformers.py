"""Hugging Face's models, unchanged: each family in miniature, and in slow tests with pretrained weights."""

import copy
from typing import NamedTuple

import pytest
import torch
import transformers as hf

import wick

SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 48}
WHISPER_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
WHISPER_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}


class Family(NamedTuple):
    kind: str
    pretrained: tuple[str, ...]
    config: dict


FAMILIES = {
    "bert": Family(
        "BertModel", ("google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"), SMALL
    ),
    "gpt2": Family("GPT2LMHeadModel", ("openai-community/gpt2",), {"n_embd": 32, "n_head": 4, "n_layer": 1}),
    "llama": Family(
        "LlamaForCausalLM", ("HuggingFaceTB/SmolLM2-135M-Instruct",), {**SMALL, "num_key_value_heads": 2}
    ),
    "t5": Family(
        "T5ForConditionalGeneration",
        ("google-t5/t5-small",),
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "vit": Family("ViTForImageClassification", ("google/vit-base-patch16-224",), {**SMALL, "image_size": 32}),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        ("openai/whisper-tiny",),
        {"d_model": 32, "max_source_positions": 20, "begin_suppress_tokens": None, **WHISPER_TOKENS}
        | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER_SIZES.items()},
    ),
}


def models(*families, miniatures=None):
    return pytest.mark.parametrize(
        ("family", "name"),
        [pytest.param(family, None, id=family) for family in miniatures or families]
        + [
            pytest.param(family, name, id=name, marks=pytest.mark.slow)
            for family in families
            for name in FAMILIES[family].pretrained
        ],
    )


def load(family, name=None):
    kind = getattr(hf, FAMILIES[family].kind)
    if name:
        return kind.from_pretrained(name, dtype=torch.float32).eval()
    return kind(kind.config_class(**FAMILIES[family].config, initializer_range=0.2)).eval()


def prompt(family, config):
    """Two samples; the second of two texts is padded, on the side that its family pads."""
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, config.image_size, config.image_size)}
    if family == "whisper":
        return {"input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    mask = torch.arange(11) < torch.tensor([[11], [7]])
    mask = mask.flip(1) if family in ("gpt2", "llama") else mask
    return {"input_ids": torch.randint(1000, 9000, (2, 11)), "attention_mask": mask.long()}


def on(front_end, model, inputs, **options):
    model = copy.deepcopy(model)
    if front_end == "device":
        return model.to(wick.device()), {name: value.to(wick.device()) for name, value in inputs.items()}
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="wick", **options)
    return model, inputs


def assert_ran_in_wick():
    assert wick.metrics.fallbacks() == {}
    assert wick.metrics.counters()["executions"] > 0


def assert_agrees(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=2e-5 * expected.abs().max().item())


@models(*FAMILIES)
@torch.no_grad()
def test_forward_agrees_with_eager(family, name, front_end):
    model = load(family, name)
    inputs = prompt(family, model.config)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(1000, 9000, (2, 5))
    ours, our_inputs = on(front_end, model, inputs, fullgraph=True)
    assert_agrees(ours(**our_inputs)[0], model(**inputs)[0])
    assert_ran_in_wick()


def generated(model, inputs, **settings):
    return model.generate(**inputs, max_new_tokens=8, do_sample=False, pad_token_id=0, **settings).cpu()


@models("gpt2", "llama", "t5", "whisper", miniatures=["llama"])
def test_greedy_generation_gives_eagers_tokens(family, name, front_end):
    model = load(family, name)
    inputs = prompt(family, model.config)
    assert torch.equal(generated(*on(front_end, model, inputs)), generated(model, inputs))
    assert wick.metrics.counters()["executions"] >= 2


@pytest.mark.parametrize("settings", [{"cache_implementation": "static"}, {"num_beams": 3}], ids=str)
def test_other_ways_of_generating_on_the_device(settings):
    model = load("llama")
    inputs = prompt("llama", model.config)
    assert torch.equal(
        generated(*on("device", model, inputs), **settings), generated(model, inputs, **settings)
    )
    assert_ran_in_wick()


def test_lora_fine_tuning_follows_eager(front_end):
    import peft

    model = peft.get_peft_model(load("llama"), peft.LoraConfig(r=4, target_modules="all-linear")).train()
    ids = torch.randint(1000, 9000, (2, 11))

    def losses(model, inputs):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
        for _ in range(4):
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    inputs = {"input_ids": ids, "labels": ids}
    ours = list(losses(*on(front_end, model, inputs)))
    assert ours == pytest.approx(list(losses(model, inputs)), rel=1e-4)
    assert ours[-1] < ours[0]
    assert_ran_in_wick()


@pytest.mark.parametrize("spelling", ["device", "name", "index", "split", "auto"])
@torch.no_grad()
def test_a_checkpoint_loads_through_a_device_map_and_saves_again(spelling, tmp_path):
    device, model = wick.device(), load("gpt2")
    model.save_pretrained(tmp_path / "first")
    split = dict.fromkeys(("transformer.wte", "transformer.wpe", "transformer.h.0", "lm_head"), device)
    split |= dict.fromkeys(("transformer.drop", "transformer.ln_f"), device)
    device_map = {"device": device, "name": "wick", "index": {"": "wick:0"}, "split": split, "auto": "auto"}
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "first", device_map=device_map[spelling])
    assert spelling == "auto" or {parameter.device.type for parameter in loaded.parameters()} == {"wick"}
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    ids = torch.randint(1000, 9000, (1, 5))
    assert_agrees(loaded(ids.to(loaded.device)).logits, model(ids).logits)
    loaded.save_pretrained(tmp_path / "second")
    first, second = ((tmp_path / folder / "model.safetensors").read_bytes() for folder in ("first", "second"))
    assert first == second


def test_safetensors_saves_pending_values_and_loads_them(tmp_path):
    from safetensors.torch import load_file, save_file

    x, path = torch.randn(3, 5), tmp_path / "x.safetensors"
    moved = x.to(wick.device())
    save_file({"twice": moved * 2, "row": moved[1], "half": moved.T.contiguous().bfloat16()}, path)
    expected = {"twice": x * 2, "row": x[1], "half": x.T.bfloat16()}
    torch.testing.assert_close(load_file(path), expected, rtol=0, atol=0)


def test_a_pipeline_takes_the_device():
    vocabulary = {
        word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "wick"])
    }
    model = hf.BertForSequenceClassification(hf.BertConfig(**SMALL, initializer_range=0.2))
    tokenizer, texts = hf.BertTokenizer(vocabulary), ["a wick", "wick a a wick"]
    expected = hf.pipeline("text-classification", model.eval(), tokenizer=tokenizer, device="cpu")(texts)
    actual = hf.pipeline("text-classification", model, tokenizer=tokenizer, device=wick.device())(texts)
    assert actual == [{**answer, "score": pytest.approx(answer["score"], rel=1e-4)} for answer in expected]
    assert_ran_in_wick()
