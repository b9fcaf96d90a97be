"""`wick generate`. It imports neither PyTorch nor NumPy, so that the first token comes soon."""

import importlib
import os
import sys
import threading
from argparse import Namespace
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from wick import _native
from wick._command.prompts import Message, Prompter
from wick._command.terminal import note, stream

_SAMPLING = ("top_k", "top_p", "min_p", "seed")


class Settings(NamedTuple):
    """As wk_generation, under the names of the command's options."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    seed: int
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    no_repeat_length: int
    prompt_lookup: int
    stop_tokens: bytes | None
    suppressed_tokens: bytes | None


def _settings(own: Settings, arguments: Namespace) -> Settings:
    given = {name: value for name in own._fields if (value := getattr(arguments, name, None)) is not None}
    settings = own._replace(
        seed=int.from_bytes(os.urandom(8)),
        stop_tokens=own.stop_tokens or b"",
        suppressed_tokens=own.suppressed_tokens or b"",
    )._replace(**given)
    if settings.temperature == 0 and (idle := given.keys() & _SAMPLING):
        raise ValueError(
            f"--{min(idle).replace('_', '-')} is for sampling, which needs a --temperature above 0"
        )
    return settings


def _prompts(arguments: Namespace) -> Iterator[str]:
    if arguments.inputs:
        yield " ".join(arguments.inputs)
    elif not sys.stdin.isatty():
        yield sys.stdin.read().removesuffix("\n")
    else:
        while print("> ", end="", file=sys.stderr, flush=True) or (line := sys.stdin.readline()):
            if line.strip():
                yield line.removesuffix("\n")
        note("")


def _answer(session: _native.Session, settings: Settings, prompter: Prompter, prompt: list[int]) -> str:
    """Prints it as it comes."""
    decode, stops = prompter.decoder(prompt), array("q", settings.stop_tokens or b"")
    pieces: list[str | None] = []

    def receive(token: int) -> None:
        pieces.append(None if token in stops else decode(token))
        stream(pieces[-1] or "")

    try:
        session.generate(array("q", prompt).tobytes(), settings, receive)
    finally:
        if pieces:
            stream("\n")
    if pieces[-1] is not None:
        cause = "the context is full" if len(pieces) < settings.max_new_tokens else "see --max-new-tokens"
        note(f"Stopped after {len(pieces)} tokens: {cause}")
    return "".join(filter(None, pieces))


def _import_jinja() -> None:
    with suppress(ImportError):  # It is reported where a template needs it.
        importlib.import_module("jinja2.sandbox")


def generate(arguments: Namespace) -> None:
    threading.Thread(target=_import_jinja).start()  # while C checks the file
    try:
        model = _native.Model(os.fsencode(arguments.model), arguments.threads or 0)
    except ValueError as error:
        raise ValueError(f"cannot load {arguments.model}: {str(error).removeprefix('wick: ')}") from None
    if (generation := _native.generation_of(model)) is None:
        raise ValueError(
            f"{arguments.model} cannot generate; `wick export` makes such a file of a language model"
        )
    own, (tokenizer, template, special_tokens) = generation
    if tokenizer is None:
        raise ValueError(f"{arguments.model} has no tokenizer, so it generates only through the C API")
    settings, template = _settings(Settings(*own), arguments), None if arguments.raw else template
    if arguments.system is not None and template is None:
        raise ValueError("--system needs a model with a chat template, and cannot go with --raw")
    session, prompter = _native.Session(model), Prompter(tokenizer, template, special_tokens)
    messages = [] if arguments.system is None else [Message("system", arguments.system)]
    for text in _prompts(arguments):
        messages.append(Message("user", text))
        messages.append(Message("assistant", _answer(session, settings, prompter, prompter.encode(messages))))
