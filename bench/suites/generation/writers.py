"""Each engine's greedy loop. It hands every step's tokens to Python, which notes the time."""

import json
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy
import torch

from bench import llama
from bench.suites.generation import models

Prompts = list[list[int]]


def choose_backend(variant: str) -> None:
    """For CTranslate2, before it loads."""
    is_mkl = str(int(variant == "MKL"))
    os.environ.update(CT2_USE_MKL=is_mkl, CT2_PACKED_GEMM=is_mkl)


class Writer(ABC):
    """Answers a suite's requests. With `is_known`, all prompts are alike but for their last token, and an
    engine may keep that part from call to call."""

    @abstractmethod
    def start(self, title: str, precision: str, variant: str) -> None: ...

    @abstractmethod
    def _write(self, prompts: Prompts, count: int, is_known: bool) -> None: ...

    def write(self, prompts: Prompts, count: int, is_known: bool) -> tuple[list[float], list[int]]:
        """The seconds until each step ended, and the first row's tokens."""
        self._steps: list[tuple[float, int]] = []
        start = time.perf_counter()
        self._write(prompts, count, is_known)
        if len(self._steps) != count:
            raise RuntimeError(f"{len(self._steps)} tokens came, of {count}")
        return [end - start for end, _ in self._steps], [token for _, token in self._steps]

    def _note(self, token: int) -> None:
        self._steps.append((time.perf_counter(), token))


class Wick(Writer):
    _title = ""

    def start(self, title: str, precision: str, variant: str) -> None:
        if title != self._title:
            self._title, self._model = title, models.load(title)
            self._model.generation_config.eos_token_id = None
        self._options = {} if precision == "float32" else {"weights": precision, "cache": "f16"}

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1:  # The prompt comes first.
            self._note(int(tokens[0]))

    def end(self) -> None:
        """The rest of a streamer's interface."""

    def _write(self, prompts: Prompts, count: int, is_known: bool) -> None:
        import wick

        ids = torch.tensor(prompts)
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            streamer=self,
            custom_generate=wick.generate,
            options=self._options,
        )

    def counts(self) -> tuple[float, dict[str, int]]:
        """The seconds spent compiling so far, and the fallbacks."""
        import wick

        return wick.metrics.timers()["compile"], wick.metrics.fallbacks()


class Llama(Writer):
    _context: llama.Context | None = None

    def start(self, title: str, precision: str, variant: str) -> None:
        self._model = models.for_llama(title, precision), models.VOCABULARIES[title]
        self._settings = precision == "float32", variant == "flash attention"
        self._shape = 0, 0

    def _write(self, prompts: Prompts, count: int, is_known: bool) -> None:
        ids = numpy.array(prompts)
        rows, length = ids.shape
        if self._context is None or self._shape != ids.shape:
            if self._context:
                self._context.close()
            self._context = llama.Context(*self._model, length + 64, rows, *self._settings)
            self._shape, self._known = ids.shape, list[int]()
        context, past = self._context, length - 1 if is_known else 0
        if is_known and self._known != prompts[0][:-1]:
            context.keep(0)
            context.decode(ids[:1, :-1], 0)
            for row in range(1, rows):
                context.copy_first(row)
        context.keep(past)
        self._known, ids = prompts[0][:-1], ids[:, past:]
        for _ in range(count):
            logits = context.decode(ids, past)
            past, ids = past + ids.shape[1], numpy.array([[each.argmax()] for each in logits])
            self._note(int(ids[0, 0]))


class CTranslate2(Writer):
    def start(self, title: str, precision: str, variant: str) -> None:
        choose_backend(variant)
        import ctranslate2

        folder, self._generator = models.for_ctranslate2(title), None
        self._generator = ctranslate2.Generator(
            folder, compute_type=precision, intra_threads=torch.get_num_threads()
        )
        self._words = json.loads(Path(folder, "vocabulary.json").read_text())

    def _receive(self, step: Any) -> None:
        if step.batch_id == 0:
            self._note(step.token_id)

    def _write(self, prompts: Prompts, count: int, is_known: bool) -> None:
        words = [[self._words[token] for token in row] for row in prompts]
        assert self._generator is not None
        self._generator.generate_batch(
            [row[-1:] for row in words] if is_known else words,
            static_prompt=words[0][:-1] if is_known else None,
            max_length=count,
            end_token=[],
            include_prompt_in_result=False,
            callback=self._receive,
        )
