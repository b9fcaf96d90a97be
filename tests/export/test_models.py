"""The benchmark's models and Hugging Face's families, in miniature, at other sizes than their examples'."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torchvision import models as vision
from torchvision.models import convnext, efficientnet, mobilenetv3, regnet, resnet

from bench import language, models
from export_checks import Of, agree, saved

ANY = Dim.DYNAMIC
SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 48}
WORDS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

IMAGE_MODELS = {
    "resnet18": lambda: vision.ResNet(resnet.BasicBlock, [1] * 4, 10),
    "resnet50": lambda: vision.ResNet(resnet.Bottleneck, [1] * 4, 10, width_per_group=8),
    "resnext": lambda: vision.ResNet(resnet.Bottleneck, [1] * 4, 10, groups=4, width_per_group=4),
    "regnet": lambda: vision.RegNet(regnet.BlockParams([1, 2], [16, 32], [8, 8], [1, 1], [2, 2], 0.25), 10),
    "densenet": lambda: vision.DenseNet(8, (2, 2), 16, num_classes=10),
    "mobilenet_v2": lambda: vision.MobileNetV2(10, 0.5, [[1, 16, 1, 1], [6, 24, 2, 2]]),
    "mobilenet_v3": lambda: vision.MobileNetV3(
        [mobilenetv3.InvertedResidualConfig(16, 5, 32, 16, True, "HS", step, 1, 1) for step in (2, 1)], 32, 10
    ),
    "efficientnet": lambda: vision.EfficientNet([efficientnet.MBConvConfig(6, 5, 2, 8, 16, 2)], 0.2),
    "convnext": lambda: vision.ConvNeXt(
        [convnext.CNBlockConfig(16, 24, 1), convnext.CNBlockConfig(24, None, 1)], 0.1, layer_scale=0.5
    ),
    "unet": lambda: models.UNet(widths=(4, 8, 16)),
}


def quick(names, *chosen):
    return [pytest.param(name, marks=() if name in chosen else pytest.mark.slow) for name in names]


def as_if_trained(model):
    """As they start, norms change nothing, and some heads give only zeros."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
        if isinstance(module, nn.Linear):
            module.reset_parameters()
    return model.eval()


@pytest.mark.parametrize("name", quick(IMAGE_MODELS, "mobilenet_v3"))
def test_an_image_model_at_other_batch_and_image_sizes(tmp_path, name):
    model = as_if_trained(IMAGE_MODELS[name]())
    height, width = (4 * Dim(side, min=16, max=256) for side in ("height", "width"))
    sizes = {0: ANY, 2: height, 3: width}
    loaded = saved(tmp_path, model, torch.randn(2, 3, 96, 80), dynamic_shapes=(sizes,))
    for batch, *image in ((1, 96, 80), (5, 68, 100)):
        agree(loaded, model, torch.randn(batch, 3, *image))


@pytest.mark.slow
def test_torchvisions_vit_at_other_batch_sizes(tmp_path):
    model = as_if_trained(vision.VisionTransformer(32, 8, 1, 4, 32, 48, num_classes=10))
    loaded = saved(tmp_path, model, torch.randn(2, 3, 32, 32), dynamic_shapes=({0: Dim("batch")},))
    for batch in (1, 5):
        agree(loaded, model, torch.randn(batch, 3, 32, 32))


def test_the_recommender_at_other_batch_and_bag_sizes(tmp_path):
    model = type("Small", (models.Recommender,), {"TABLES": 3, "ROWS": 50})()
    batch = Dim("batch")
    loaded = saved(tmp_path, model, *model.inputs(4), dynamic_shapes=({0: batch}, {1: batch, 2: Dim("bag")}))
    for size, model.BAG in ((1, 20), (7, 3), (2, 1)):
        agree(loaded, model, *model.inputs(size))


FAMILIES = {
    "bert": (hf.BertModel, SMALL | WORDS),
    "gpt2": (hf.GPT2LMHeadModel, {"n_embd": 32, "n_head": 4, "n_layer": 1, **WORDS}),
    "llama": (hf.LlamaForCausalLM, {**SMALL, **WORDS, "num_key_value_heads": 2}),
    "t5": (hf.T5ForConditionalGeneration, {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, **WORDS}),
    "vit": (hf.ViTForImageClassification, {**SMALL, "image_size": 32}),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        {"d_model": 36, "max_source_positions": 20, "encoder_layers": 1, "decoder_layers": 1, **WORDS},
    ),
}


def miniature(family):
    kind, config = FAMILIES[family]
    return as_if_trained(kind(kind.config_class(**config)))


def prompt(family, batch, length):
    """The last text is padded."""
    ids, mask = torch.randint(3, 99, (batch, length)), torch.ones(batch, length, dtype=torch.long)
    mask[-1, length // 2 + 1 :] = 0
    text, answer = {"input_ids": ids, "attention_mask": mask}, torch.randint(3, 99, (batch, length // 2 + 1))
    return {
        "t5": {**text, "decoder_input_ids": answer},
        "vit": {"pixel_values": torch.randn(batch, 3, 32, 32)},
        "whisper": {"input_features": torch.randn(batch, 80, 40), "decoder_input_ids": answer},
    }.get(family, text)


@pytest.mark.parametrize("family", quick(FAMILIES, "llama"))
@torch.no_grad()
def test_a_family_called_as_its_users_do(tmp_path, family):
    model, example = miniature(family), prompt(family, 2, 11)
    sizes = {name: {0: ANY} if x.dim() > 2 else {0: ANY, 1: ANY} for name, x in example.items()}
    if family not in ("bert", "vit"):
        with pytest.raises(TypeError, match=r'Cache.*"use_cache": False'):
            saved(tmp_path, model, kwargs=example)
        example["use_cache"], sizes["use_cache"] = False, None
    loaded = saved(tmp_path, model, kwargs=example, dynamic_shapes=sizes)
    for batch, length in ((1, 11), (3, 40), (2, 1), (1, 1)):
        inputs = prompt(family, batch, length)
        torch.testing.assert_close(loaded(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", quick(["gpt2", "llama"], "gpt2"))
def test_decoding_with_the_cache_as_state(tmp_path, family):
    step = language.NextToken(miniature(family), torch.randint(99, (1, 8)))
    loaded = saved(tmp_path, step, torch.randint(99, (1, 2)), dynamic_shapes=({1: Dim("length", max=8)},))
    for length in (3, 1, 2, 1):
        agree(loaded, step, torch.randint(99, (1, length)))


def _step_with_cache(module, ids, past):
    cache = hf.DynamicCache(past)
    return module.model(ids, cache=cache).logits, [(layer.keys, layer.values) for layer in cache.layers]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_decoding_with_the_cache_as_arguments_and_results(tmp_path, family):
    step = Of(_step_with_cache, model=miniature(family))

    def inputs(batch, length, past):
        shape = batch, 2 if family == "llama" else 4, past, 8
        return torch.randint(99, (batch, length)), [(torch.randn(shape), torch.randn(shape))]

    sizes = {0: ANY, 1: ANY}, [({0: ANY, 2: ANY},) * 2]
    loaded = saved(tmp_path, step, *inputs(2, 3, 5), dynamic_shapes=(sizes,))
    for each in ((1, 1, 9), (3, 4, 1), (2, 6, 6)):
        agree(loaded, step, *inputs(*each))
