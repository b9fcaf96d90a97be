"""Writes down the speech in a WAV file, with Whisper on Wick's device and `wick.generate`.

For a file to try: espeak-ng -v en-us -w speech.wav "Good morning. How are you today?"
"""

import argparse
import warnings
from pathlib import Path

import numpy
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import pipeline

import wick

RATE = 16_000


def read_speech(path: Path) -> numpy.ndarray:
    """One channel at Whisper's rate, between -1 and 1."""
    with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):  # about unknown chunks
        rate, samples = wavfile.read(path)
    if samples.size == 0:
        raise ValueError("it holds no sound")
    mono = samples.reshape(len(samples), -1).mean(1)
    speech: numpy.ndarray = resample_poly(mono - mono.mean(), RATE, rate).astype(numpy.float32)
    speech /= max(float(abs(speech).max()), 1e-9)
    return speech


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny", help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        speech = read_speech(arguments.file)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.file}: {error}")

    listen = pipeline("automatic-speech-recognition", arguments.model, device=wick.device())
    # Beyond 30 seconds, Whisper needs its timestamps to know where to go on.
    is_long = len(speech) > 30 * RATE
    heard = listen(speech, return_timestamps=is_long, generate_kwargs={"custom_generate": wick.generate})
    print(heard["text"].strip())


if __name__ == "__main__":
    main()
