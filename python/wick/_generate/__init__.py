"""`wick.generate`: the loop of Transformers' `generate`, in C.

`recording` traces one step of the model's own code with `tracing`, `pieces` makes functions of that, and
`decoders` keeps them for each model. `calls` reads a call's arguments, and `searches` runs src/generate on
them, with `processors` translated. `planes` and `caches` convert keys and values. `saving` is for files.

The filters in C are temperature, top-k, top-p, min-p, the repetition penalty, `no_repeat_ngram_size`, and
suppressed and forced tokens. The cache grows by pages of 64 tokens, which beams share, and a sliding window
frees the pages behind it.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.generation import utils

from wick import _stats
from wick._compile.recording import DeclinedError, require
from wick._generate import calls, settings
from wick._generate.searches import Search
from wick._patches import Patch
from wick._reports import events, startup

__all__ = ["generate"]


def generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    inputs_tensor: torch.Tensor | None = None,
    assistant_model: Any = None,
    assistant_tokenizer: Any = None,
    tokenizer: Any = None,
    options: Mapping[str, object] | None = None,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=wick.generate)`, which calls it.

    `options` may be given there too: the `torch.compile` backend's "weights" and "precision", and "cache" as
    "f16", "bf16" or "int8". What cannot be recorded runs in Transformers' own loop; `wick.explain` says why.
    """
    startup.start()
    parsed, cache_dtype = settings.parse(options)
    method = utils.GENERATION_MODES_MAPPING[generation_config.get_generation_mode(assistant_model)]
    if "/" in method:
        raise ValueError(f"wick: these settings ask for a search that only custom_generate={method!r} has")
    search = None
    try:
        require(not synced_gpus, "a call without synced_gpus")
        parsed = settings.with_marks(parsed, model)
        call = calls.Call(
            model, input_ids, generation_config, model_kwargs, assistant_model, parsed, cache_dtype
        )
        search = Search(
            call.prompt, input_ids.device, logits_processor, stopping_criteria, generation_config, streamer
        )
        result = call.run(search, input_ids.device)
    except DeclinedError as reason:
        if search is not None and search.has_called_back:  # A second run would repeat what those have seen.
            raise RuntimeError(f"wick: generation cannot go on, as it needs {reason}") from None
        _tell_fallback(f"generate() ran in Transformers, as Wick needs {reason}", options)
    else:
        if streamer is not None:
            streamer.end()
        return result
    own = getattr(type(model), method)
    extras = {
        "synced_gpus": synced_gpus,
        "streamer": streamer,
        "inputs_tensor": inputs_tensor,
        "assistant_model": assistant_model,
        "assistant_tokenizer": assistant_tokenizer,
        "tokenizer": tokenizer,
    }
    taken = {name: value for name, value in extras.items() if name in inspect.signature(own).parameters}
    return own(
        model, input_ids, logits_processor, stopping_criteria, generation_config, **taken, **model_kwargs
    )


def _tell_fallback(cause: str, options: Mapping[str, object] | None) -> None:
    _stats.count_fallback("generate")
    if events.listeners:
        events.tell("fallback", cause)
    if options:
        warnings.warn(f"wick: the options have no effect: {cause}", stacklevel=2)


def _passing_everything(extract: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Transformers keeps the streamer, the assistant and the tokenizers from a custom function."""

    @functools.wraps(extract)
    def with_the_usual(model: Any, custom: Any, *arguments: Any) -> dict[str, Any]:
        usual = extract(model, None, *arguments) if getattr(custom, "func", custom) is generate else {}
        return usual | extract(model, custom, *arguments)

    return with_the_usual


Patch.GENERATION_ARGUMENTS.wrap(utils.GenerationMixin, "_extract_generation_mode_kwargs", _passing_everything)
