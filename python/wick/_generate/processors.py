"""Says Transformers' logits processors in the terms of src/generate/scores.h."""

import enum
import math
from array import array
from typing import Any, NamedTuple

import torch
from transformers.generation import logits_process as theirs

ENDLESS = 2**62


class Kind(enum.IntEnum):
    """As wk_processor_kind."""

    SUPPRESS, FORCE, PENALIZE, NO_REPEAT, TEMPERATURE, TOP_K, TOP_P, MIN_P, NORMALIZE, HOSTED = range(10)


class Processor(NamedTuple):
    """As wk_processor."""

    kind: Kind
    first: int = 0
    end: int = ENDLESS
    number: int = 0
    value: float = 0.0
    tokens: bytes = b""


def words(tokens: Any) -> bytes:
    """Of a number, a list or a tensor."""
    return array("q", torch.as_tensor(tokens, device="cpu").long().flatten().tolist()).tobytes()


def _at(length: int, kind: Kind, tokens: Any) -> Processor:
    return Processor(kind, length, length + 1, tokens=words(tokens))


def _penalty(each: Any, rows: int) -> Processor | None:
    ignored = each.prompt_ignore_length
    starts = words(0 if ignored is None else ignored)
    if isinstance(ignored, torch.Tensor):
        return (
            Processor(Kind.PENALIZE, value=each.penalty, tokens=starts) if ignored.shape == (rows,) else None
        )
    return Processor(Kind.PENALIZE, value=each.penalty, tokens=starts * rows if ignored else b"")


def translate(each: Any, rows: int) -> Processor | None:
    """None for one that C lacks, which a subclass may be."""
    if getattr(each, "filter_value", -math.inf) != -math.inf:
        return None
    match type(each):
        case theirs.MinLengthLogitsProcessor:
            return Processor(Kind.SUPPRESS, end=each.min_length, tokens=words(each.eos_token_id))
        case theirs.MinNewTokensLengthLogitsProcessor:
            end = each.prompt_length_to_skip + each.min_new_tokens
            return Processor(Kind.SUPPRESS, end=end, tokens=words(each.eos_token_id))
        case theirs.SuppressTokensLogitsProcessor:
            return Processor(Kind.SUPPRESS, tokens=words(each.suppress_tokens))
        case theirs.SuppressTokensAtBeginLogitsProcessor:
            return _at(each.begin_index, Kind.SUPPRESS, each.begin_suppress_tokens)
        case theirs.ForcedBOSTokenLogitsProcessor:
            return _at(1, Kind.FORCE, each.bos_token_id)
        case theirs.ForcedEOSTokenLogitsProcessor:
            return _at(each.max_length - 1, Kind.FORCE, each.eos_token_id)
        case theirs.RepetitionPenaltyLogitsProcessor:
            return _penalty(each, rows)
        case theirs.NoRepeatNGramLogitsProcessor:
            return Processor(Kind.NO_REPEAT, number=each.ngram_size)
        case theirs.TemperatureLogitsWarper:
            return Processor(Kind.TEMPERATURE, value=each.temperature)
        case theirs.TopKLogitsWarper:
            return Processor(Kind.TOP_K, number=min(each.top_k, ENDLESS))
        case theirs.TopPLogitsWarper:
            return Processor(Kind.TOP_P, number=each.min_tokens_to_keep, value=each.top_p)
        case theirs.MinPLogitsWarper:
            return Processor(Kind.MIN_P, number=each.min_tokens_to_keep, value=each.min_p)
        case theirs.LogitNormalization:
            return Processor(Kind.NORMALIZE)
    return None
