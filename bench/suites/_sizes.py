"""The worker of the `recompiles` suite: one model on one runner, at sizes that keep changing."""

import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench import language, memory
from bench.runners import RUNNERS, Engine


def _compile_seconds() -> float:
    seconds: float = importlib.import_module("wick.metrics").timers()["compile"]
    return seconds


def _tiny_encoder() -> Any:
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2}
    return transformers.BertModel(transformers.BertConfig(**sizes)).eval()


class Sizes:
    """Each public method is a request. Times start from a plain model, before Wick is imported."""

    def load(self, name: str | None, runner: str) -> None:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        self.model = language.pretrained(name, generates=name == language.GPT2) if name else _tiny_encoder()
        self.runner = runner
        self.call: Callable[..., Any] | None = None

    def _set_up(self) -> tuple[Engine, Callable[..., Any]]:
        if self.call is None:
            self.engine = RUNNERS[self.runner].set_up({})
            self.model.to(self.engine.device)
            self.call = (
                torch.compile(self.model, backend="wick", dynamic=True)
                if self.runner == "wick"
                else self.model
            )
        return self.engine, self.call

    def _measured(self, work: Callable[[Engine, Callable[..., Any]], Tensor]) -> tuple[float, float, Any]:
        """The seconds in all, those that Wick spent compiling, and the result."""
        before = _compile_seconds() if self.call is not None and self.runner != "eager" else 0.0
        start = time.perf_counter()
        engine, call = self._set_up()
        with engine.no_grad():
            result = work(engine, call)
        seconds = time.perf_counter() - start
        return seconds, _compile_seconds() - before if self.runner != "eager" else 0.0, result.numpy()

    def encode(self, shapes: Sequence[tuple[int, int]]) -> tuple[float, float, Any]:
        """One call for each (batch, length). The result has the first token's state from each."""
        generator = torch.Generator().manual_seed(0)
        batches = [torch.randint(1000, 20000, shape, generator=generator) for shape in shapes]
        return self._measured(
            lambda engine, call: torch.stack(
                [call(ids.to(engine.device))[0].cpu()[0, 0].clone() for ids in batches]
            )
        )

    def generate(self, count: int) -> tuple[float, float, Any]:
        prompt = language.tokens(16)
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return self._measured(
            lambda engine, _: self.model.generate(prompt.to(engine.device), **settings).cpu()
        )

    def resident_bytes(self) -> int:
        memory.release_free_memory()
        return memory.status_bytes("RssAnon")
