"""`wick export` of Hugging Face folders."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.modeling_outputs import BaseModelOutput

import wick
from wick._command import main

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT, VISION = {**SMALL, "vocab_size": 50}, {**SMALL, "image_size": 16, "patch_size": 8}
WAVES = {"conv_dim": (4, 4), "conv_stride": (5, 4), "conv_kernel": (10, 8), "num_conv_pos_embeddings": 4}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
TOKENS = {"input_ids": (1, 20), "attention_mask": (1, 20)}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def saved(folder, kind, settings):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings)).bfloat16()
    model.save_pretrained(folder)
    return kind.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("kind", "settings", "shapes"),
    [
        ("BertForSequenceClassification", TEXT, {**TOKENS, "token_type_ids": (1, 20)}),
        ("LlamaForCausalLM", TEXT, TOKENS),
        ("ViTForImageClassification", VISION, {"pixel_values": (4, 3, 16, 16)}),
        ("Wav2Vec2ForCTC", {**TEXT, **WAVES}, {"input_values": (1, 333)}),
        slow("T5ForConditionalGeneration", T5, {**TOKENS, "decoder_input_ids": (1, 1)}),
        slow(
            "CLIPModel",
            {"text_config": TEXT, "vision_config": VISION},
            {**TOKENS, "pixel_values": (2, 3, 16, 16)},
        ),
    ],
)
def test_the_file_agrees_with_the_model_at_other_sizes(tmp_path, kind, settings, shapes):
    model = saved(tmp_path, kind, settings)
    assert main(["export", str(tmp_path), "-o", str(tmp_path / "model.wick")]) == 0
    inputs = {
        name: torch.randn(shape)
        if name.endswith("values")
        else torch.randint(2, shape).sort(descending=True)[0]
        for name, shape in shapes.items()
    }
    with torch.no_grad():
        assert_close(
            wick.load(tmp_path / "model.wick")(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4
        )


def test_the_head_the_image_size_and_the_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "id2label": {0: "cat", 1: "dog"}}
    saved("net.v1", "ResNetForImageClassification", settings)
    (tmp_path / "net.v1/preprocessor_config.json").write_text('{"size": {"height": 24, "width": 40}}')
    assert main(["export", "net.v1/", "--labels", "labels.txt"]) == 0
    assert str(wick.load("net.v1.wick").forward.inputs[0]) == "pixel_values: float32[batch, 3, 24, 40]"
    assert (tmp_path / "labels.txt").read_text() == "cat\ndog\n"
    assert main(["export", "net.v1", "--no-head", "--image-size", "32"]) == 0
    assert "last_hidden_state: float32[batch, 8, 8, 8]" in capsys.readouterr().out


def test_a_head_without_weights_is_refused(tmp_path, capsys):
    config = saved(tmp_path, "BertModel", TEXT).config
    config.architectures = ["BertForSequenceClassification"]
    config.save_pretrained(tmp_path)
    assert main(["export", str(tmp_path), "-o", str(tmp_path / "model.wick")]) == 2
    assert "lacks 2 weights" in capsys.readouterr().err and not (tmp_path / "model.wick").exists()


@pytest.mark.slow
def test_a_program_that_gives_a_class_of_transformers_is_exported_by_a_new_process(tmp_path):
    class Doubles(torch.nn.Module):
        def forward(self, x):
            return BaseModelOutput(last_hidden_state=x * 2)

    torch.export.save(torch.export.export(Doubles(), (torch.ones(2),)), tmp_path / "saved.pt2")
    subprocess.run([sys.executable, "-m", "wick", "export", "saved.pt2"], cwd=tmp_path, check=True)
    assert wick.load(tmp_path / "saved.wick")(torch.ones(2)).last_hidden_state.tolist() == [2, 2]
