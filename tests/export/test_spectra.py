"""Saved models with complex weights, state, arguments and results."""

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import wick

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.nn.Parameter(torch.randn(21, 1, dtype=torch.complex64))
        self.register_buffer("window", torch.hann_window(40))
        self.register_buffer("total", torch.zeros(21, dtype=torch.complex64))

    def forward(self, clips, turn):
        spectrum = (
            torch.stft(clips, 40, 16, window=self.window, return_complex=True) * self.gains * turn.conj()
        )
        self.total += spectrum[0, :, 0]
        return spectrum, self.total.abs(), torch.istft(spectrum, 40, 16, window=self.window)


def test_a_spectral_filter_for_any_length(tmp_path):
    model, turn = Filter(), torch.tensor([0.6 + 0.8j])
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None)
    wick.export(model, (torch.randn(3, 200), turn), tmp_path / "m.wick", dynamic_shapes=sizes)
    loaded = wick.load(tmp_path / "m.wick")
    with torch.no_grad():
        for shape in ((3, 200), (2, 333)):
            clips = torch.randn(shape)
            assert_close(loaded(clips, turn), model(clips, turn), **LOOSE)
        assert_close(torch.from_numpy(loaded(clips.numpy(), turn.numpy())[0]), model(clips, turn)[0], **LOOSE)
    with pytest.raises(TypeError, match="turn must be a complex array"):
        loaded(clips.numpy(), np.ones(1, np.float32))


class Distinct(torch.nn.Module):
    def forward(self, x):
        return *x.unique(return_inverse=True, return_counts=True), torch.fft.irfft(torch.fft.fft(x.float()))


@pytest.mark.slow
def test_unique_and_transforms_of_any_length(tmp_path):
    wick.export(
        Distinct(), (torch.randint(5, (12,)),), tmp_path / "m.wick", dynamic_shapes=({0: Dim.DYNAMIC},)
    )
    loaded = wick.load(tmp_path / "m.wick")
    for length in (12, 67, 400):
        x = torch.randint(50, (length,))
        assert_close(loaded(x), Distinct()(x), **LOOSE)
