"""Whisper, from samples to text, with a greedy search and no timestamps."""

import subprocess
import time
import wave
from abc import ABC, abstractmethod
from pathlib import Path

import numpy
import torch
from numpy.typing import NDArray
from scipy.signal import resample_poly

from bench.suites.generation import models
from bench.suites.generation.writers import choose_backend

_RATE = 16_000
_TEXT = (
    "Good morning. How are you today? We are going to walk to the store, and we will all come home before it "
    "gets dark. Tomorrow I have to go to work early, so I would like to read the book and go to bed. "
    "What do you want to do on Sunday? Thank you very much, and see you later."
)


def _speak(path: Path) -> None:
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, _TEXT], check=True)


def speech() -> NDArray[numpy.float32]:
    """Silence fills Whisper's window, which the two libraries would each pad in their own way."""
    with wave.open(str(models.kept("speech.wav", _speak))) as file:
        samples = numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16) / 2**15
        samples = resample_poly(samples, _RATE, file.getframerate())
    return numpy.pad(samples, (0, 30 * _RATE - len(samples))).astype(numpy.float32)


class Listener(ABC):
    def start(self, precision: str, variant: str) -> None:
        self._speech = speech()
        self._load(precision, variant)

    @abstractmethod
    def _load(self, precision: str, variant: str) -> None: ...

    @abstractmethod
    def _transcribe(self) -> str: ...

    def listen(self) -> tuple[float, str]:
        start = time.perf_counter()
        text = self._transcribe()
        return time.perf_counter() - start, text.strip()


class Wick(Listener):
    def _load(self, precision: str, variant: str) -> None:
        import transformers

        import wick

        self._generate, self._processor = (
            wick.generate,
            transformers.AutoProcessor.from_pretrained(models.WHISPER_NAME),
        )
        kind = transformers.AutoModelForSpeechSeq2Seq
        self._model = kind.from_pretrained(models.WHISPER_NAME, dtype=torch.float32).to(wick.device())
        wick.set_precision(self._model, "int8" if precision == "int8" else "f32")
        self._options = {"weights": "int8", "cache": "f16"} if precision == "int8" else {}

    def _transcribe(self) -> str:
        features = self._processor(self._speech, sampling_rate=_RATE, return_tensors="pt").input_features
        tokens = self._model.generate(
            features.to(self._model.device),
            language="en",
            custom_generate=self._generate,
            options=self._options,
        )
        return str(self._processor.decode(tokens[0].cpu(), skip_special_tokens=True))


class FasterWhisper(Listener):
    def _load(self, precision: str, variant: str) -> None:
        choose_backend(variant)
        from faster_whisper import WhisperModel

        folder = models.for_ctranslate2(models.WHISPER)
        self._model = WhisperModel(folder, "cpu", compute_type=precision, cpu_threads=torch.get_num_threads())

    def _transcribe(self) -> str:
        settings = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
        return "".join(segment.text for segment in self._model.transcribe(self._speech, **settings)[0])
