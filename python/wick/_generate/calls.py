"""One call of `generate`: whether a decoder can serve its arguments, and its result."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, StaticCache
from transformers.generation import utils

from wick import _native
from wick._compile.options import Options
from wick._compile.recording import require
from wick._generate import caches, decoders, recording
from wick._generate.recording import Form
from wick._generate.searches import Proposals, Search

_OWN_STEPS = ("_sample", "_beam_search", "_prefill", "_update_model_kwargs_for_generation", "_reorder_cache")
_UNSERVED_SETTINGS = (
    "use_mtp",
    "assistant_early_exit",
    "speculation_type",
    "assistant_ensemble_weight",
    "low_memory",
)
_OUTPUTS = {
    (False, False): utils.GenerateDecoderOnlyOutput,
    (False, True): utils.GenerateEncoderDecoderOutput,
    (True, False): utils.GenerateBeamDecoderOnlyOutput,
    (True, True): utils.GenerateBeamEncoderDecoderOutput,
}


def check_model(model: Any) -> None:
    require(not any(module.training for module in model.modules()), "a model in evaluation mode")
    require(not any(map(torch.is_autocast_enabled, {"cpu", model.device.type})), "a call without autocast")
    for name in _OWN_STEPS:
        is_usual = getattr(type(model), name, None) is getattr(GenerationMixin, name, None)
        require(is_usual, f"the usual steps, but the model has its own {name}")


class Call:
    """Making one raises DeclinedError if Transformers' own loop must run."""

    def __init__(
        self,
        model: Any,
        ids: Tensor,
        config: Any,
        arguments: Mapping[str, Any],
        assistant: Any,
        options: Options,
        cache_dtype: torch.dtype | None,
    ) -> None:
        self._model, self._config, self._assistant = model, config, assistant
        check_model(model)
        for name in _UNSERVED_SETTINGS:
            require(not getattr(config, name, None), f"a call without {name}")
        for name in ("output_attentions", "output_hidden_states"):
            require(not getattr(config, name), f"a call without {name}")
        require(ids.dim() == 2 and ids.numel(), "a prompt of token ids")
        unread = {name: value for name, value in arguments.items() if value is not None}
        for name in ("use_cache", "logits_to_keep", "output_attentions", "output_hidden_states"):
            unread.pop(name, None)
        self._has_mask = "attention_mask" in unread
        self._form, self._context = Form(cache_dtype), tuple[Tensor, ...]()
        if model.config.is_encoder_decoder:
            self._read_context(unread)
            self.prompt = _tokens(ids, unread.pop("decoder_attention_mask", None), None)
        else:
            self.prompt = _tokens(ids, unread.pop("attention_mask", None), unread.pop("position_ids", None))
        self._cache = unread.pop("cache", None)
        self._past = self._read_cache()
        require(not unread, f"token ids and masks alone, but the model also gets {', '.join(unread)}")
        self._decoders = [decoders.get(model, self._form, options)]
        if assistant is not None:
            require(not model.config.is_encoder_decoder, "an assistant only for a model without an encoder")
            sizes = {each.config.get_text_config().vocab_size for each in (model, assistant)}
            require(len(sizes) == 1, "an assistant with the model's tokenizer")
            check_model(assistant)
            self._decoders.append(decoders.get(assistant, self._form, options))
        most = min(each.most_keys for each in self._decoders)
        require(
            most == recording.NO_LIMIT or config.max_length <= most + 1, f"a length of at most {most + 1}"
        )

    def _read_context(self, unread: dict[str, Any]) -> None:
        outputs, mask = unread.pop("encoder_outputs", None), unread.pop("attention_mask", None)
        unread.pop(self._model.main_input_name, None)
        parts = [*outputs.values()] if isinstance(outputs, dict) else [*(outputs or ())]
        require(len(parts) == 1 and parts[0].dim() == 3, "an encoder that gives only its hidden states")
        require(mask is None or mask.dim() == 2, "an encoder's mask with two dimensions")
        encoded = parts[0].detach().cpu().contiguous()
        self._form = self._form._replace(
            encoded=(encoded.dtype, encoded.shape[2]),
            encoder_mask=None if mask is None else "encoded" if mask.shape == encoded.shape[:2] else "masked",
            has_decoder_mask="decoder_attention_mask" in unread,
        )
        mask = torch.ones(encoded.shape[:2], dtype=torch.int64) if mask is None else _whole(mask)
        self._context = encoded, mask.contiguous()

    def _read_cache(self) -> int:
        """Gives the number of tokens that it holds."""
        if self._cache is None:
            return 0
        is_pair = type(self._cache) is EncoderDecoderCache
        own = self._cache.self_attention_cache if is_pair else self._cache
        require(type(own) in (DynamicCache, StaticCache), f"a plain cache, not a {type(own).__name__}")
        past = int(own.get_seq_length())
        if past:
            require(type(self._cache) is DynamicCache, f"an empty {type(self._cache).__name__}")
            recording.windows_of(own)
            length, rows, _ = self.prompt.shape
            is_whole = past < length and all(x.is_initialized and len(x.keys) == rows for x in own.layers)
            has_mask = self._has_mask or getattr(self._config, "_mask_length", None) == length
            require(is_whole and has_mask, "a prompt that starts with the tokens in its cache")
        return past

    def _proposals(self, sessions: list[_native.Session]) -> Proposals:
        config = self._config
        if config.prompt_lookup_num_tokens is not None:
            if min(config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 2) <= 0:
                raise ValueError(
                    "wick: prompt_lookup_num_tokens and max_matching_ngram_size must be positive"
                )
            return Proposals(config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 2)
        if self._assistant is None:
            return Proposals()

        def setting(name: str) -> Any:
            own = getattr(self._assistant.generation_config, name, None)
            return getattr(config, name, None) or 0 if own is None else own

        return Proposals(
            int(setting("num_assistant_tokens")), 0, sessions[1], setting("assistant_confidence_threshold")
        )

    def run(self, search: Search, device: torch.device) -> Any:
        config, has_beams = self._config, self._config.num_beams > 1
        with ExitStack() as stack:
            # The keys of an encoder's result, or of the caller's cache, are of no use to the next call.
            if self._context or self._past:
                sessions = [_native.Session(each.native, self._context) for each in self._decoders]
            else:
                sessions = [stack.enter_context(each.session()) for each in self._decoders]
            if self._past:
                caches.load(sessions[0], self._cache, self.prompt[: self._past], self._form.cache_dtype)
            if has_beams:
                results, length = search.search_beams(sessions[0])
            else:
                copies = 1 if self._past else config.num_return_sequences
                results = search.extend(sessions[0], copies, self._proposals(sessions))
                length = results["sequences"].shape[1]
            if config.return_dict_in_generate or getattr(self._cache, "_is_user_defined", False):
                self._fill_cache(sessions[0], length - 1)
        results = {name: tensor.to(device) for name, tensor in results.items()}
        if not config.return_dict_in_generate:
            return results["sequences"]
        return _OUTPUTS[has_beams, bool(self._context)](**results, **search.kept, cache=self._cache)

    def _fill_cache(self, session: _native.Session, length: int) -> None:
        cache, place = self._cache, (self._model.dtype, self._model.device)
        if isinstance(cache, EncoderDecoderCache):
            count = self._decoders[0].layer_count
            caches.store(session, cache.self_attention_cache, range(count), length, *place)
            caches.store(
                session,
                cache.cross_attention_cache,
                range(count, 2 * count),
                self._context[0].shape[1],
                *place,
            )
            cache.is_updated = dict.fromkeys(range(count), True)
        elif cache is not None:
            caches.store(session, cache, range(self._decoders[0].layer_count), length, *place)


def _whole(mask: Tensor) -> Tensor:
    given = mask.cpu()
    require(bool(((given == 0) | (given == 1)).all()), "masks of zeros and ones")
    return given.long()


def _tokens(ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
    """As [length, rows, 3], which are wk_token."""
    seen = torch.ones(ids.shape, dtype=torch.int64) if mask is None else _whole(mask)
    places = torch.arange(ids.shape[1]) if positions is None else positions.cpu().long()
    fits = seen.shape == ids.shape and places.dim() <= 2 and places.shape[-1] == ids.shape[1]
    require(fits, "a mask and positions of the prompt's shape")
    return torch.stack([each.expand(ids.shape).T for each in (ids.cpu().long(), places, seen)], -1)
