"""Complex tensors and Fourier transforms, with their gradients."""

import math

import pytest
import torch
from torch import fft
from torch.testing import assert_close

import wick
from agreement import agree

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def complex_randn(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


# Each radix, the general one, and convolutions; whole, halved and folded.
@pytest.mark.parametrize(
    "length",
    [1, 2, 7, 30, 61, 67, 128, 134, 400, 401, 1331, 4099, pytest.param(8200, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_transforms_are_accurate_to_rounding(on_device, length, dtype):
    def transforms(z, dim):
        half = z.narrow(dim, 0, length // 2 + 1)
        planar = torch.complex(z.real * 2, z.imag * 2)
        return [
            *(fft.fft(z, dim=dim), fft.ifft(planar, dim=dim).imag * 2, fft.rfft(z.real * 2, dim=dim)),
            *(fft.rfft(z.imag, dim=dim).real * 2, fft.irfft(half, length, dim)),
        ]

    for shape, dim in (((length,), 0), ((19, length), 1), ((2, length, 21), 1)):
        z = complex_randn(*shape, dtype=dtype)
        for actual, exact in zip(on_device(transforms, z, dim), transforms(z.cdouble(), dim), strict=True):
            assert (actual - exact).norm() <= 6 * torch.finfo(dtype).eps * exact.norm()
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("length", [6, 9, 134, 67])
def test_real_bins_have_an_imaginary_part_of_plus_zero(on_device, length):
    bins = [0, length // 2][: 2 - length % 2]
    x = torch.randn(40, length)
    angles = on_device(lambda x: fft.rfft(x).angle(), x)[:, bins]
    assert_close(angles, (fft.rfft(x).real[:, bins] < 0) * math.pi)


def test_a_nan_stays_in_its_line(on_device):
    x = torch.randn(20, 64)
    x[3, 5] = math.nan
    assert on_device(fft.rfft, x).isnan().any(1).nonzero().tolist() == [[3]]


def test_every_transform(run):
    cases = [
        lambda x, z: fft.fftn(z, norm="ortho"),
        lambda x, z: fft.ifft2(z.transpose(0, 2), s=(4, 7)),
        lambda x, z: fft.fft2(x),
        lambda x, z: fft.rfftn(x, dim=(2, 0), norm="forward"),
        lambda x, z: fft.irfft2(z),
        lambda x, z: fft.irfft(z, 5, 1),
        lambda x, z: fft.hfft(z) + fft.ihfft(x, 18).real,
        lambda x, z: fft.fftshift(fft.ifft(x)),
    ]
    agree(
        run, cases, torch.randn(3, 5, 6, requires_grad=True), complex_randn(3, 5, 6).requires_grad_(), **LOOSE
    )


def test_spectrograms(run):
    def spectrum(x, window, **options):
        return torch.stft(x, 40, 16, window=window, return_complex=True, **options)

    cases = [
        lambda x, w: spectrum(x, w).abs().square(),
        lambda x, w: torch.view_as_real(spectrum(x, w, center=False, normalized=True, onesided=False)),
        lambda x, w: torch.istft(spectrum(x, w) * 0.5, 40, 16, window=w, length=190),
    ]
    agree(
        run, cases, torch.randn(3, 200, requires_grad=True), torch.hann_window(40).requires_grad_(), **LOOSE
    )


@pytest.mark.slow
def test_rotary_embeddings_and_fourier_layers(run):
    def rotate(x, weights):
        turns = torch.polar(torch.ones_like(x[0, ..., :4]), x[0, ..., 4:])
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * turns).flatten(-2)

    def mix_modes(x, weights):
        spectrum = fft.rfft2(x)
        mixed = torch.zeros_like(spectrum)
        mixed[..., :3, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :3, :2], weights)
        return fft.irfft2(mixed, x.shape[-2:])

    x, weights = torch.randn(2, 4, 6, 8, requires_grad=True), complex_randn(4, 4, 3, 2).requires_grad_()
    agree(run, [rotate, mix_modes], x, weights, **LOOSE)


@pytest.mark.parametrize("dtype", [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.slow)])
def test_arithmetic(run, dtype):
    cases = [
        lambda a, b, x: (a * b - 2j * a + (1 - x)) / b + torch.add(a, b, alpha=0.5 - 1j),
        lambda a, b, x: a.abs() + b.angle() + a.norm() + (a.conj() * x).imag + b.conj().imag,
        lambda a, b, x: a.exp() + b.log() + a.sqrt() + b.sgn() + a.sin() * b.cos() + (1j * x).exp(),
        lambda a, b, x: a**2 + b**-1.5 + a.reciprocal(),
        lambda a, b, x: (
            a @ b.mH,
            a[0] @ b.T,
            torch.vdot(a[0], b[1]),
            torch.addmm(a[:, :3], a, b.T, beta=2j),
        ),
        lambda a, b, x: (a.sum(0), b.mean(), a.cumsum(1), torch.where(x > 0, a, 1j), a == b, a.isnan()),
        lambda a, b, x: (torch.cat([a, x]).roll(1, 0).flip(1), a[[2, 0, 2]], torch.complex(x, x[0]).conj()),
        lambda a, b, x: (
            torch.nn.functional.pad(a.T, (1, 2)).to(torch.complex128) + torch.full_like(a[0, 0], 1j)
        ),
    ]
    a, b = (complex_randn(3, 5, dtype=dtype).requires_grad_() for _ in range(2))
    agree(run, cases, a, b, torch.randn(3, 5, dtype=dtype.to_real(), requires_grad=True), **LOOSE)


def test_writes_show_through_every_view(run):
    def write(z, other):
        z.real.mul_(2)
        z[1:].conj().copy_(other[1:])
        torch.view_as_real(z)[0] += 1
        other.mul_(z.conj())
        return z, other, z.conj()

    z, other = complex_randn(3, 4), complex_randn(3, 4)
    actual, expected = run(write, z.clone(), other.clone()), write(z, other)
    assert_close(actual, expected)
    assert wick.metrics.fallbacks() == {}


def test_a_compiled_function_takes_conjugates_and_new_sizes(fresh_dynamo):
    def function(z):
        return fft.ifft(z * z.imag).tanh() * z  # PyTorch runs tanh, between two programs

    compiled = torch.compile(function, backend="wick", dynamic=True, fullgraph=True)
    for z in (complex_randn(3, 5), complex_randn(4, 8).conj(), complex_randn(6, 7)):
        assert_close(compiled(z), function(z), **LOOSE)
        assert_close(compiled(z.to(wick.device())).cpu(), function(z), **LOOSE)
    assert set(wick.metrics.fallbacks()) == {"aten::tanh"}


def test_a_new_complex_number_compiles_nothing():
    z = complex_randn(5)
    moved = z.to(wick.device())
    for step in range(1, 4):
        wick.metrics.reset()
        assert_close((moved * complex(step, -step)).cpu(), z * complex(step, -step))
    assert wick.metrics.counters()["compiles"] == 0
    assert_close((moved * torch.tensor(2j)).cpu(), z * 2j)
    assert wick.metrics.fallbacks() == {}


def test_a_real_tensor_is_not_filled_with_an_imaginary_part(on_device):
    mask, value = torch.tensor([True, False]), torch.tensor(2j)
    assert on_device(torch.masked_fill, torch.ones(2).cfloat(), mask, value).tolist() == [2j, 1]
    with pytest.raises(RuntimeError, match="without overflow"):
        on_device(torch.masked_fill, torch.ones(2), mask, value)


def test_random_complex_numbers_split_their_variance():
    drawn = torch.randn(20000, dtype=torch.complex64, device=wick.device()).cpu()
    assert_close(torch.view_as_real(drawn).T.cov(), torch.eye(2) / 2, rtol=0, atol=0.02)
    assert wick.metrics.fallbacks() == {}
