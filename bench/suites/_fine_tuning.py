"""Fine-tunes DistilBERT with Transformers' Trainer, as its documentation does, a few steps at a time."""

import hashlib
import importlib
import tempfile
import time
from itertools import pairwise
from typing import Any

import torch

from bench import memory

NAME = "distilbert/distilbert-base-uncased"
BATCH, LENGTH = 8, 128
WARM_STEPS = 2


class FineTuning:
    def start(self, runner: str) -> None:
        if runner != "eager":
            importlib.import_module("wick.integrations")
        self.runner = runner
        self.folder = tempfile.TemporaryDirectory()
        self.step_ends: list[float] = []
        self.trainer = self._trainer()

    def _trainer(self, steps: int = 1, **options: Any) -> Any:
        import transformers

        class Clock(transformers.TrainerCallback):  # type: ignore[misc]
            def on_step_end(_, *args: Any, **kwargs: Any) -> None:
                self.step_ends.append(time.perf_counter())

        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
        if self.runner == "wick-device":
            model.to(importlib.import_module("wick").device())
        if self.runner == "wick":
            options["torch_compile_backend"] = "wick"
        lengths = torch.randint(LENGTH // 2, LENGTH + 1, (16 * BATCH, 1))
        masks = (torch.arange(LENGTH) < lengths).long()
        tokens = torch.randint(1000, 20000, masks.shape) * masks
        data = [
            {"input_ids": ids, "attention_mask": mask, "labels": int(ids[0]) % 2}
            for ids, mask in zip(tokens, masks, strict=True)
        ]
        quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(
            self.folder.name, per_device_train_batch_size=BATCH, max_steps=steps, **(quiet | options)
        )
        return transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])

    def step_seconds(self, steps: int) -> list[float]:
        """From the end of one step to the end of the next, so with all that Trainer does between them."""
        self.step_ends.clear()
        self.trainer.args.max_steps = WARM_STEPS + steps
        self.trainer.train()
        ends = self.step_ends[WARM_STEPS - 1 :]
        return [end - start for start, end in pairwise(ends)]

    def peak_bytes(self) -> int:
        return memory.peak_bytes()

    def resumes_exactly(self) -> bool:
        del self.trainer
        digests = set()
        for checkpoint in (None, f"{self.folder.name}/checkpoint-1"):
            trainer = self._trainer(2, save_strategy="steps", save_steps=1)
            trainer.train(resume_from_checkpoint=checkpoint)
            weights = torch.cat([weight.detach().cpu().flatten() for weight in trainer.model.parameters()])
            digests.add(hashlib.sha256(weights.numpy().data).digest())
        return len(digests) == 1
