"""Exports a Hugging Face model's `forward`, with the inputs that its configuration implies; and a language
model's decoder."""

import inspect
import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.export import Dim
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes

from wick import _export
from wick._command.terminal import as_text, first_paragraph, note, progress
from wick._compile.recording import DeclinedError
from wick._export import file
from wick._export.functions import Entry
from wick._export.weights import Quantizer
from wick._gguf import load_gguf
from wick._model import load

_USUAL_SIDE = 224
_SAMPLES_A_SECOND = 16_000
# Each variable size in the trace, and then in the check of the file.
_EXAMPLE_SIZES = {
    "batch": (2, 3),
    "images": (3, 1),
    "length": (11, 14),
    "decoder_length": (5, 7),
    "frames": (98, 151),
    "samples": (_SAMPLES_A_SECOND, 11_025),
}


class _Input(NamedTuple):
    shape: tuple[int | str, ...]
    make: Callable[[list[int]], torch.Tensor] = torch.randn


def _is_gguf(source: str) -> bool:
    return source.endswith(".gguf") and not os.path.isdir(source)


def _load(source: str, has_head: bool) -> Any:
    if _is_gguf(source):
        return load_gguf(source) if has_head else load_gguf(source).base_model
    is_folder = os.path.isdir(source)
    if not is_folder and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise ValueError(f"there is no file or folder {source}")
    if is_folder and not os.path.isfile(os.path.join(source, "config.json")):
        raise ValueError(f"{source} has no config.json; a model's save_pretrained writes such a folder")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    kind = transformers.AutoModel
    if has_head and config.architectures:
        kind = getattr(transformers, config.architectures[0], None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise ValueError(f"Transformers has no {config.architectures[0]}; --no-head may serve")
    elif has_head and config.model_type == "timm_wrapper":
        kind = transformers.AutoModelForImageClassification
    model, report = kind.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):  # Only some heads train it.
        model.pooler = None
    elif missing:
        raise ValueError(
            f"{source} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}"
        )
    return model.eval()


def _image_shape(source: str, config: Any, side: int | None) -> tuple[int, ...]:
    if config.model_type == "timm_wrapper":
        channels, *size = config.pretrained_cfg["input_size"]
    else:
        channels, size = getattr(config, "num_channels", 3), getattr(config, "image_size", _USUAL_SIDE)
        with suppress(OSError):  # It has no preprocessor.
            given, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
            made = (given.get("do_center_crop", True) and given.get("crop_size")) or given.get("size") or size
            if isinstance(made, dict):
                made = (
                    [made["height"], made["width"]] if "height" in made else made.get("shortest_edge", size)
                )
            size = made
    size = side or size
    return (channels, size, size) if isinstance(size, int) else (channels, *size)


def _text_config(model: Any) -> Any:
    return getattr(model.config, "text_config", None) or model.config


def _padding_mask(shape: list[int]) -> torch.Tensor:
    mask = torch.ones(shape, dtype=torch.int64)
    mask[1:, -2:] = 0
    return mask


def _inputs(model: Any, source: str, side: int | None) -> dict[str, _Input]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    text, inputs = _text_config(model), {}

    def tokens(length: str) -> _Input:
        return _Input(("batch", length), lambda shape: torch.randint(min(text.vocab_size, 100), shape))

    def add_masked(name: str, values: _Input) -> None:
        inputs.update({name: values, "attention_mask": _Input(values.shape[:2], _padding_mask)})

    main = model.main_input_name
    if main == "input_ids" or ("input_ids" in parameters and text is not config):
        add_masked("input_ids", tokens("length"))
        if getattr(text, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = _Input(("batch", "length"), lambda shape: torch.randint(2, shape))
    elif (
        main == "input_features"
        and hasattr(config, "max_source_positions")
        and hasattr(config, "num_mel_bins")
    ):
        inputs[main] = _Input(("batch", config.num_mel_bins, 2 * config.max_source_positions))
    elif main == "input_features" and hasattr(config, "feature_projection_input_dim"):
        add_masked(main, _Input(("batch", "frames", config.feature_projection_input_dim)))
    elif main == "input_values" and hasattr(config, "num_mel_bins"):
        inputs[main] = _Input(("batch", config.max_length, config.num_mel_bins))
    elif main == "input_values" and getattr(config, "feat_extract_norm", None) == "layer":
        add_masked(main, _Input(("batch", "samples")))
    elif main == "input_values":  # The others are trained without a mask.
        inputs[main] = _Input(("batch", "samples"))
    elif main != "pixel_values":
        raise ValueError(
            f"cannot tell the shape of {type(model).__name__}'s {main}; use wick.export in Python"
        )
    # A model that also generates text serves as a language model. One like CLIP compares texts with images.
    if "pixel_values" in parameters and not (inputs and model.can_generate()):
        shape = _image_shape(source, getattr(config, "vision_config", None) or config, side)
        inputs["pixel_values"] = _Input(("images" if inputs else "batch", *shape))
    elif side:
        raise ValueError(f"--image-size is for models of images, and {type(model).__name__} is none")
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens("decoder_length")
    return {name: each for name, each in inputs.items() if name in parameters}


def _example(inputs: Mapping[str, _Input], number: int) -> dict[str, torch.Tensor]:
    return {
        name: make([_EXAMPLE_SIZES[size][number] if isinstance(size, str) else size for size in shape])
        for name, (shape, make) in inputs.items()
    }


def _forward(
    model: Any, inputs: Mapping[str, _Input], fixed: Mapping[str, Any], options: Any, quantizer: Quantizer
) -> list[Entry]:
    dimensions: dict[int | str, Dim] = {name: Dim(name) for name in _EXAMPLE_SIZES}
    if (positions := getattr(_text_config(model), "max_position_embeddings", None) or 0) >= max(
        _EXAMPLE_SIZES["length"]
    ):
        dimensions["length"] = Dim("length", max=positions)
    shapes: Any = {name: tuple(map(dimensions.get, each.shape)) for name, each in inputs.items()}
    shapes.update(dict.fromkeys(fixed))
    example = (), {**_example(inputs, 0), **fixed}
    try:
        return _export.entries_of(model, example, shapes, options, quantizer)
    except RuntimeError as error:
        if not (fixes := re.search(r"Suggested fixes:(\n +\S.*)+", str(error))):
            raise
        # The trace has found narrower ranges, such as the fewest samples that the convolutions need.
        shapes = refine_dynamic_shapes_from_suggested_fixes(fixes[0], shapes)
        return _export.entries_of(model, example, shapes, options, quantizer)


def _tokenizer(source: str) -> Any:
    """None if the source has none that the `tokenizers` library runs."""
    place, named = source, {}
    if _is_gguf(source):
        place, named["gguf_file"] = os.path.split(os.path.abspath(source))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False, **named)
    except Exception as error:
        note(f"The file gets no tokenizer: {first_paragraph(error)}")
        return None
    # For a folder without its files, Transformers makes one that has only the special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        note("The file gets no tokenizer: the model has none for the tokenizers library")
        return None
    return tokenizer


def _generation(
    model: Any, arguments: Namespace, options: Any, quantizer: Quantizer
) -> file.Generation | None:
    if not model.can_generate() or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        if arguments.cache:
            raise ValueError(f"--cache is for causal language models, and {type(model).__name__} is none")
        return None
    from wick._generate import saving

    if lost := saving.lost_settings(model.generation_config):
        note(f"The file leaves out these generation settings: {', '.join(lost)}")
    try:
        with progress("Recording the decoder"):
            return saving.describe(model, _tokenizer(arguments.source), arguments.cache, options, quantizer)
    except DeclinedError as reason:
        note(f"The file cannot generate, as Wick needs {reason}")
        return None


def export(arguments: Namespace, output: Path, options: Mapping[str, str]) -> None:
    transformers.logging.disable_progress_bar()
    with progress(f"Loading {arguments.source}"):
        model = _load(arguments.source, not arguments.no_head)
    inputs = _inputs(model, arguments.source, arguments.image_size)
    fixed = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    parsed = _export.parse_options(options)
    quantizer, entries = Quantizer(parsed.weights), []
    generation = _generation(model, arguments, parsed, quantizer)
    try:
        with progress(f"Exporting {type(model).__name__}"):
            entries = _forward(model, inputs, fixed, parsed, quantizer)
    except RuntimeError as error:
        if not generation:
            raise
        note(f"The file has a decoder but no forward: {first_paragraph(error)}")
    with progress("Writing"), file.replacing(output) as written:
        file.write(written, entries, generation)
    if arguments.labels:
        labels = (as_text(label) for _, label in sorted(model.config.id2label.items()))
        arguments.labels.write_text("".join(f"{label}\n" for label in labels), "utf-8")
    if not entries:
        return
    with progress("Comparing with PyTorch"), torch.no_grad():
        example = _example(inputs, 1)
        result, expected = load(output)(**example), model(**example, **fixed)
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            difference = (result[name] - value).float().norm() / value.float().norm().clamp(min=1e-30)
            note(f"On random inputs of other sizes, {name} is {difference:.0e} from PyTorch's")
