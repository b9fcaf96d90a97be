import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import pipeline

import wick

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow  # They download pretrained weights.


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert wick.metrics.counters()["executions"] > 0 and "generate" not in wick.metrics.fallbacks()
        return capsys.readouterr().out

    return run


def test_the_chat_model_answers(run_example):
    assert "Paris" in run_example("generate_text.py", "--tokens", 12)


def test_the_nearest_sentence_comes_first(run_example):
    assert "melted wax" in run_example("embed_sentences.py").splitlines()[0]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_speech_is_transcribed(run_example, tmp_path):
    path = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", path, "Good morning. How are you today?"], check=True)
    heard = run_example("transcribe.py", path)
    assert "are you today" in heard
    speech = runpy.run_path(str(EXAMPLES / "transcribe.py"))["read_speech"](path)
    in_eager = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")(speech)
    assert heard.strip() == in_eager["text"].strip()
