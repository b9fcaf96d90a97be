"""Runs one call of `generate` on a session, with Python called for what C lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EosTokenCriteria, LogitsProcessorList, MaxLengthCriteria

from wick import _native
from wick._generate.processors import ENDLESS, Kind, Processor, translate, words

_EARLY_STOPPING = {False: 0, True: 1, "never": 2}  # as wk_early_stopping


class Proposals(NamedTuple):
    """As those fields of wk_search."""

    most: int = 0
    match_length: int = 0
    assistant: _native.Session | None = None
    confidence: float = 0.0


def _ids(tokens: bytearray, rows: int) -> Tensor:
    return torch.frombuffer(tokens, dtype=torch.int64).view(-1, rows, 3)[..., 0].T.contiguous()


class Search:
    """`prompt` is [length, rows, 3], as wk_token. The hooks get their tensors on `device`."""

    def __init__(
        self, prompt: Tensor, device: torch.device, processors: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self._prompt, self._device, self._config, self._streamer = prompt, device, config, streamer
        self.has_called_back = False
        self._keeps = {
            name: config.return_dict_in_generate and getattr(config, f"output_{name}")
            for name in ("scores", "logits")
        }
        self.kept: dict[str, Any] = {name: () if keeps else None for name, keeps in self._keeps.items()}
        self._hosted: list[Callable[[Tensor, Tensor], Tensor]] = []
        self._processors = [
            *self._keeping("logits"),
            *[Processor(Kind.NORMALIZE)] * (config.num_beams > 1),
            *(
                translate(each, prompt.shape[1]) or self._host(LogitsProcessorList([each]))
                for each in processors
            ),
            *self._keeping("scores"),
        ]
        self.most_length = min(
            (x.max_length for x in criteria if type(x) is MaxLengthCriteria), default=ENDLESS
        )
        self._stops = b"".join(
            words(each.eos_token_id) for each in criteria if type(each) is EosTokenCriteria
        )
        self._criteria = [
            each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)
        ]
        self._pads = any(hasattr(each, "eos_token_id") for each in criteria)

    def _host(self, process: Callable[[Tensor, Tensor], Tensor]) -> Processor:
        self._hosted.append(process)
        return Processor(Kind.HOSTED, number=len(self._hosted) - 1)

    def _keeping(self, name: str) -> list[Processor]:
        def keep(ids: Tensor, scores: Tensor) -> Tensor:
            self.kept[name] += (scores,)
            return scores

        return [self._host(keep)] if self._keeps[name] else []

    def _process(self, tokens: bytearray, rows: int, memory: bytearray, number: int) -> None:
        self.has_called_back = True
        scores = torch.frombuffer(memory, dtype=torch.float32).view(rows, -1)
        scores.copy_(
            self._hosted[number](_ids(tokens, rows).to(self._device), scores.to(self._device, copy=True))
        )

    def _check(self, tokens: bytearray, rows: int, memory: bytearray, _: int) -> None:
        self.has_called_back = True
        ids, has_stopped = _ids(tokens, rows), torch.frombuffer(memory, dtype=torch.bool)
        for criterion in self._criteria:
            has_stopped |= torch.as_tensor(criterion(ids.to(self._device), self.kept["scores"])).cpu().bool()
        if self._streamer is not None:
            self._streamer.put(ids[:, -1].clone())

    def _run(self, session: _native.Session, copies: int, proposals: Proposals, beams: Any) -> Any:
        config, padding = self._config, self._config._pad_token_tensor
        return session.search(
            self._prompt.numpy().tobytes(),
            self._prompt.shape[1],
            torch.get_num_threads(),
            self._processors,
            self._stops,
            min(self.most_length, ENDLESS),
            copies,
            self._pads and padding is not None,
            0 if padding is None else int(padding),
            config.do_sample,
            int(torch.randint(ENDLESS, (), device="cpu")) if config.do_sample else 0,
            *proposals,
            self._process,
            self._check if self._criteria or self._streamer is not None else None,
            beams,
        )

    def extend(self, session: _native.Session, copies: int, proposals: Proposals) -> dict[str, Tensor]:
        tokens = self._run(session, copies, proposals, None)
        return {"sequences": _ids(tokens, self._prompt.shape[1])}

    def search_beams(self, session: _native.Session) -> tuple[dict[str, Tensor], int]:
        """Also gives the length that the beams have reached."""
        config, width = self._config, self._config.num_beams
        stops, padding = config._eos_token_tensor, config._pad_token_tensor
        candidates = width * max(2, 1 + (0 if stops is None else len(stops)))
        settings = config.length_penalty, _EARLY_STOPPING[config.early_stopping], candidates
        found, reached = self._run(session, width, Proposals(), settings)
        rows = [row for row in range(len(found)) if row % width < config.num_return_sequences]
        steps = torch.empty(len(rows), max(len(found[row][1]) for row in rows) // 2, 2, dtype=torch.int64)
        steps[..., 0], steps[..., 1] = -1 if stops is None else int(padding or stops[0]), -1
        for place, row in zip(steps, rows, strict=True):
            place.view(-1)[: len(found[row][1])] = torch.tensor(found[row][1], dtype=torch.int64)
        results = {
            "sequences": torch.cat([self._prompt[:, rows, 0].T, steps[..., 0]], 1),
            "beam_indices": steps[..., 1].int(),
        }
        if config.output_scores:
            results["sequences_scores"] = torch.tensor([found[row][0] for row in rows], dtype=torch.float32)
        return results, reached
