"""The smallest real configuration of each architecture, with real widths and inputs of a realistic size."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Each argument's shape without the batch. Names that end in "ids" are tokens.
Shapes = Mapping[str, tuple[int, ...]]
Call = Callable[..., Any]


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    shapes: Shapes
    call: Call = lambda model, **inputs: model(*inputs.values())
    trains: bool = True


def image(size: int, channels: int = 3) -> Shapes:
    return {"pixel_values": (channels, size, size)}


def _torchvision(name: str, **options: Any) -> nn.Module:
    from torchvision import models

    model: nn.Module = models.get_model(name, **options)
    return model


def _timm(name: str) -> nn.Module:
    import timm

    model: nn.Module = timm.create_model(name)
    return model


def _transformers(name: str, **settings: Any) -> nn.Module:
    import transformers

    kind = getattr(transformers, name)
    model: nn.Module = kind(kind.config_class(**settings))
    model.config.use_cache = False  # type: ignore[union-attr]
    return model


def _diffusers(name: str, **settings: Any) -> nn.Module:
    import diffusers

    model: nn.Module = getattr(diffusers, name)(**settings)
    return model


def _scores(model: nn.Module, pixel_values: Tensor) -> Tensor:
    """The best ones: which boxes come after those depends on rounding."""
    scores: Tensor = model(list(pixel_values.sigmoid()))[0]["scores"][:10]
    return scores


def _from_torchvision() -> dict[str, Architecture]:
    def of(name: str, shapes: Shapes, *rest: Any, **options: Any) -> dict[str, Architecture]:
        return {name: Architecture(partial(_torchvision, name, **options), shapes, *rest)}

    found: dict[str, Architecture] = {}
    for name in """
        alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s maxvit_t mnasnet1_0 mobilenet_v2
        mobilenet_v3_small regnet_x_400mf regnet_y_800mf resnet18 resnet50 resnext50_32x4d shufflenet_v2_x1_0
        squeezenet1_1 swin_t swin_v2_t vit_b_32
    """.split():  # noqa: SIM905
        found |= of(name, image(224))
    found |= of("googlenet", image(224), init_weights=False, aux_logits=False)
    found |= of("inception_v3", image(299), init_weights=False, aux_logits=False)
    for name in ("r3d_18", "mc3_18", "r2plus1d_18", "swin3d_t"):
        found |= of(name, {"clip": (3, 8, 112, 112)})
    found |= of("s3d", {"clip": (3, 16, 224, 224)}, Architecture.call, False)
    found |= of("mvit_v2_s", {"clip": (3, 16, 224, 224)}, Architecture.call, False)
    for name, size in (("lraspp_mobilenet_v3_large", 512), ("deeplabv3_mobilenet_v3_large", 384)):
        found |= of(name, image(size), weights_backbone=None)
    found |= of("fcn_resnet50", image(192), weights_backbone=None)
    small = {"min_size": 320, "max_size": 320}
    few = {**small, "rpn_post_nms_top_n_test": 100, "box_score_thresh": 0.0, "box_detections_per_img": 10}
    detectors: dict[str, dict[str, Any]] = {
        "ssdlite320_mobilenet_v3_large": {},
        "fasterrcnn_mobilenet_v3_large_320_fpn": {"box_score_thresh": 0.0},
        "maskrcnn_resnet50_fpn": few,
        "retinanet_resnet50_fpn": small,
        "fcos_resnet50_fpn": small,
    }
    for name, options in detectors.items():
        found |= of(name, image(320), _scores, False, weights_backbone=None, **options)
    frames = {"image1": (3, 256, 256), "image2": (3, 256, 256)}
    return found | of("raft_small", frames, lambda model, **pair: model(**pair, num_flow_updates=3)[-1])


# A number after a colon is the size of the image, if that is not 224.
TIMM = """
    beit_base_patch16_224 botnet26t_256:256 caformer_s18 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224
    convit_tiny convmixer_1024_20_ks9_p14 convnextv2_atto crossvit_tiny_240:240 cspresnet50:256 davit_tiny
    deit_tiny_patch16_224 dla34 dpn68 ecaresnet26t edgenext_xx_small:256 efficientformer_l1
    efficientformerv2_s0 efficientvit_b0 efficientvit_m0 eva02_tiny_patch14_224 fasternet_t0 fastvit_t8:256
    focalnet_tiny_srf gcvit_xxtiny ghostnet_100 ghostnetv2_100 gmlp_ti16_224 halonet26t:256 hgnetv2_b0
    hiera_tiny_224 hrnet_w18_small inception_next_atto lambda_resnet26t:256 lcnet_100 legacy_xception:299
    levit_128s mambaout_femto mixer_s16_224 mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevit_xxs:256
    mobilevitv2_050:256 nest_tiny nf_regnet_b0:192 pit_ti_224 poolformer_s12 pvt_v2_b0 repghostnet_100
    repvgg_a0 repvit_m0_9 res2net50_26w_4s resmlp_12_224 resnest14d resnetv2_50x1_bit rexnet_100
    selecsls42b sequencer2d_s skresnet18 starnet_s1 swiftformer_xs tf_efficientnet_lite0 tiny_vit_5m_224
    tresnet_m twins_svt_small visformer_tiny volo_d1_224 ese_vovnet19b_dw xcit_nano_12_p16_224
"""


def _from_timm(names: str) -> dict[str, Architecture]:
    entries = (entry.partition(":") for entry in names.split())
    return {name: Architecture(partial(_timm, name), image(int(size or 224))) for name, _, size in entries}


def _by_keyword(model: nn.Module, **inputs: Tensor) -> Any:
    return model(**inputs)


def _decoder(width: int, heads: int, inner: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}
    return {**sizes, "num_hidden_layers": 2, "vocab_size": 4096, "pad_token_id": 0, **more}


def _of_transformers(table: dict[str, tuple[Shapes, dict[str, Any]]]) -> dict[str, Architecture]:
    return {
        name.removesuffix("Model"): Architecture(
            partial(_transformers, name, **settings), shapes, _by_keyword
        )
        for name, (shapes, settings) in table.items()
    }


def _from_transformers() -> dict[str, Architecture]:
    text, sound = {"input_ids": (128,)}, {"input_values": (48000,)}
    pair = {**text, "decoder_input_ids": (64,)}
    two, words = {"num_hidden_layers": 2}, {"vocab_size": 4096}
    both = {"encoder_layers": 2, "decoder_layers": 2}
    small = _decoder(576, 9, 1536, num_key_value_heads=3)
    t5 = {"num_layers": 2, "num_decoder_layers": 2, **words}
    table: dict[str, tuple[Shapes, dict[str, Any]]] = {
        "AlbertModel": (text, _decoder(768, 12, 3072)),
        "BartModel": (
            pair,
            {**both, **words, "d_model": 768, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072},
        ),
        "BertModel": (text, two | words),
        "BloomModel": (text, {"hidden_size": 1024, "n_head": 16, "n_layer": 2, **words}),
        "ConvBertModel": (text, two | words),
        "DebertaV2Model": (
            text,
            _decoder(
                384, 6, 1536, relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"]
            ),
        ),
        "DistilBertModel": (text, {"n_layers": 2, **words}),
        "ElectraModel": (text, two | words),
        "FNetModel": (text, two | words),
        "Gemma3TextModel": (text, _decoder(640, 4, 2048, num_key_value_heads=1)),
        "GPT2Model": (text, {"n_layer": 2, **words}),
        "GPTNeoXModel": (text, _decoder(512, 8, 2048)),
        "LlamaModel": (text, small),
        "LongformerModel": ({"input_ids": (512,)}, _decoder(768, 12, 3072, max_position_embeddings=1026)),
        "MambaModel": ({"input_ids": (32,)}, two | words),
        "MixtralModel": (text, {**small, "num_local_experts": 4}),
        "MobileBertModel": (text, two | words),
        "ModernBertModel": (text, _decoder(768, 12, 1152)),
        "MPNetModel": (text, two | words),
        "OPTModel": (text, two | words),
        "Qwen3Model": (text, _decoder(1024, 16, 3072, num_key_value_heads=8)),
        "SqueezeBertModel": (text, two | words),
        "T5Model": (pair, t5),
        "XLNetModel": (text, {"n_layer": 2, "d_model": 768, "n_head": 12, "d_inner": 3072, **words}),
        "ASTModel": ({"input_values": (512, 128)}, {**two, "max_length": 512}),
        "Data2VecAudioModel": (sound, two),
        "EncodecModel": ({"input_values": (1, 24000)}, {}),
        "SEWModel": (sound, two),
        "SpeechT5HifiGan": ({"spectrogram": (32, 80)}, {}),
        "Wav2Vec2Model": (sound, two),
        "Wav2Vec2ConformerModel": (sound, two),
        "WavLMModel": (sound, two),
        "WhisperModel": ({"input_features": (80, 3000), "decoder_input_ids": (32,)}, both),
        "CLIPVisionModel": (image(224), two),
        "CvtModel": (image(224), {}),
        "DepthAnythingForDepthEstimation": (image(266), {}),
        "Dinov2Model": (image(224), _decoder(384, 6, 1536)),
        "GLPNForDepthEstimation": (image(256), {}),
        "MobileNetV1Model": (image(224), {}),
        "MobileViTForSemanticSegmentation": (image(256), {}),
        "SegformerForSemanticSegmentation": (image(384), {"num_labels": 150}),
        "Swin2SRForImageSuperResolution": (
            image(64),
            {"embed_dim": 60, "depths": [2, 2], "num_heads": [6, 6], "upsampler": "pixelshuffledirect"},
        ),
        "SwinModel": (image(224), {}),
        "TimesformerModel": ({"pixel_values": (4, 3, 224, 224)}, {"num_hidden_layers": 1, "num_frames": 4}),
        "VideoMAEModel": ({"pixel_values": (8, 3, 224, 224)}, _decoder(384, 6, 1536, num_frames=8)),
        "YolosModel": (image(384), _decoder(192, 3, 768)),
    }
    found = _of_transformers(table)
    # Its quantizer picks codes by distance, which rounding can change.
    codec = found["Encodec"]
    found["Encodec"] = Architecture(
        codec.build, codec.shapes, lambda model, input_values: model.decoder(model.encoder(input_values))
    )
    return found


def _from_diffusers() -> dict[str, Architecture]:
    def denoise(model: nn.Module, sample: Tensor, **more: Tensor) -> Any:
        return model(sample, timestep=torch.full((len(sample),), 500, device=sample.device), **more)

    def decode(model: Any, latents: Tensor) -> Any:
        return model.decode(latents)

    def levels(*widths: int) -> dict[str, Any]:
        return {"block_out_channels": widths, "layers_per_block": 1}

    prompt = {"encoder_hidden_states": (77, 768)}
    table: dict[str, tuple[Shapes, Call, dict[str, Any]]] = {
        "AutoencoderKL": (
            {"latents": (4, 24, 24)},
            decode,
            {
                **levels(128, 256),
                "down_block_types": ["DownEncoderBlock2D"] * 2,
                "up_block_types": ["UpDecoderBlock2D"] * 2,
            },
        ),
        "AutoencoderTiny": ({"latents": (4, 16, 16)}, decode, {}),
        "DiTTransformer2DModel": (
            {"sample": (4, 32, 32), "class_ids": ()},
            lambda model, sample, class_ids: denoise(model, sample, class_labels=class_ids),
            {"num_layers": 2, "num_attention_heads": 6, "attention_head_dim": 64},
        ),
        "SD3Transformer2DModel": (
            {"sample": (16, 32, 32), **prompt, "pooled_projections": (2048,)},
            denoise,
            {
                "num_layers": 2,
                "num_attention_heads": 8,
                "joint_attention_dim": 768,
                "caption_projection_dim": 512,
            },
        ),
        "UNet2DConditionModel": (
            {"sample": (4, 16, 16), **prompt},
            denoise,
            {
                **levels(320, 320),
                "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
                "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
                "cross_attention_dim": 768,
            },
        ),
        "UNet2DModel": ({"sample": (3, 32, 32)}, denoise, levels(128, 256, 256, 256)),
    }
    return {
        name.removesuffix("Model"): Architecture(partial(_diffusers, name, **settings), shapes, call)
        for name, (shapes, call, settings) in table.items()
    }


ARCHITECTURES = _from_torchvision() | _from_timm(TIMM) | _from_transformers() | _from_diffusers()

# These are only compared with the peers, and never profiled: they show how Wick does where it was not tuned.
HELD_OUT = _from_timm("darknet53:256 mvitv2_tiny nextvit_small seresnext26d_32x4d tinynet_c:184")
HELD_OUT |= _of_transformers(
    {
        "RoFormerModel": ({"input_ids": (128,)}, _decoder(384, 6, 1536)),
        "SiglipVisionModel": (image(224), {"num_hidden_layers": 2}),
    }
)
