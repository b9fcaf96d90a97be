"""Between text and tokens, with the tokenizer and the chat template of a model's file."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from tokenizers import AddedToken, Tokenizer, decoders, normalizers

# Enough of a prompt's end to tell whether the next token starts a word.
_CONTEXT_TOKENS = 8


class Message(NamedTuple):
    role: str
    content: str


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the chat template says: {message}")


def _compile(template: str) -> Any:
    """With what Transformers gives its templates. One comes from a file, so it runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False, **style}
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    # These blocks only mark the assistant's words for training.
    return environment.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template))


def _found_early(token: AddedToken) -> AddedToken:
    style = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(token.content, **style, normalized=False, special=True)


class Prompter:
    """A message that spells a special token stays text: a mark splits the spelling while the tokenizer
    looks for those, and its normalizer then removes the mark."""

    def __init__(self, tokenizer: str, template: str | None, special_tokens: str | None) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._template = None if template is None else _compile(template)
        self._variables = json.loads(special_tokens or "{}")
        self._mark = os.urandom(16).hex()
        specials = [each for each in self._tokenizer.get_added_tokens_decoder().values() if each.special]
        self._spellings = [each.content for each in specials]
        # These would be looked for after the mark is gone.
        self._tokenizer.add_special_tokens([_found_early(each) for each in specials if each.normalized])
        steps = normalizers.Replace(self._mark, ""), self._tokenizer.normalizer
        self._tokenizer.normalizer = normalizers.Sequence([each for each in steps if each is not None])

    def _as_text(self, text: str) -> str:
        if re.search("[\ud800-\udfff]", text):
            raise ValueError("the prompt is not valid text in this locale's encoding")
        for spelling in self._spellings:
            text = text.replace(spelling, spelling[0] + self._mark + spelling[1:])
        return text

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Without a template, only the last message counts."""
        if self._template is None:
            return self._tokenizer.encode(self._as_text(messages[-1].content)).ids
        chat = [{"role": role, "content": self._as_text(content)} for role, content in messages]
        text = self._template.render(self._variables, messages=chat, add_generation_prompt=True)
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decoder(self, prompt: list[int]) -> Callable[[int], str]:
        """Gives each token's text, which is empty while a character is incomplete."""
        stream = decoders.DecodeStream(skip_special_tokens=True)
        for token in prompt[-_CONTEXT_TOKENS:] if self._template is None else ():
            stream.step(self._tokenizer, token)
        return lambda token: stream.step(self._tokenizer, token) or ""
