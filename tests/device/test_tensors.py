"""Device tensors behave as plain tensors do."""

import copy

import pytest
import torch
from torch import nn

import wick
import wick._ops
from device_helpers import assert_equal, assert_same, count, pending

DTYPES = [*wick._ops.TORCH_DTYPES, torch.complex64, torch.uint16, torch.float8_e4m3fn]


def test_tensors_are_plain(device):
    x = torch.ones(2, device="wick")
    assert type(x) is torch.Tensor
    assert x.device == device == wick.device() == torch.device("wick:0")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 0, 2), (2, 3), (1, 2) * 5], ids=str)
def test_round_trip(device, dtype, shape):
    x = (torch.rand(shape) * 9).to(dtype)
    assert_equal(x.to(device), x)
    assert wick.metrics.fallbacks() == {}
    assert count("executions") == 0


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.permute(2, 0, 3, 1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, 1, ::2],
        lambda x: x[0, 0, :, :1].expand(4, 7),
        torch._neg_view,
        lambda x: torch.complex(x, x + 1).conj(),
        lambda x: torch.complex(x, x + 1).conj().imag,
    ],
)
def test_transfers_keep_values_and_strides(device, arrange):
    x = torch.randn(2, 3, 4, 5)
    expected = arrange(x).clone()
    for actual in (arrange(x).to(device), arrange(x.to(device)).clone()):
        assert_equal(actual, expected)
        assert actual.stride() == expected.stride()
    downloaded = arrange(x.to(device)).cpu()
    assert torch.equal(downloaded, expected)
    assert downloaded.stride() == expected.stride()


def test_transfers_convert(device):
    x = torch.randn(2, 3, 4, 5)
    up = x.to(device, torch.float64, memory_format=torch.channels_last)
    assert_equal(up, x.double())
    assert up.is_contiguous(memory_format=torch.channels_last)
    down = up.to("cpu", torch.float32, non_blocking=True, memory_format=torch.contiguous_format)
    assert torch.equal(down, x)
    assert down.is_contiguous()
    assert up.to("meta").is_meta


def test_transfers_are_snapshots(device):
    source = torch.zeros(3)
    scalar = torch.tensor(1.0)
    x = source.to(device) + scalar
    source += 5
    scalar += 5
    downloaded = x.cpu()
    downloaded += 7
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda d: torch.zeros(2, 3, device=d),
        lambda d: torch.full((2,), 7, device=d),
        lambda d: torch.arange(2, 11, 3, device=d),
        lambda d: torch.linspace(0, 1, 5, device=d),
        lambda d: torch.eye(3, device=d),
        lambda d: torch.tensor([[1.5, 2]], device=d),
        lambda d: torch.tensor(3, device=d),
        lambda d: torch.as_tensor([True], device=d),
        lambda d: torch.ones(2, dtype=torch.complex64, device=d),
        lambda d: torch.ones_like(torch.empty(2, 3).T, device=d),
        lambda d: torch.empty(2, device=d).new_full((3,), 2.5),
        lambda d: torch.empty(2, device=d).new([1, 2]),
        lambda d: torch.empty_strided((2, 3), (8, 2), device=d).fill_(3),
        lambda d: torch.hann_window(8, device=d),
        lambda d: torch.tril_indices(3, 3, device=d),
    ],
)
def test_factories(device, make):
    actual, expected = make(device), make("cpu")
    assert_same(actual, expected)
    assert actual.stride() == expected.stride()


def test_factories_on_other_devices_read_nothing(device):
    x = torch.ones(2, 3, device=device) * 2
    assert torch.zeros_like(x, device="cpu").is_cpu
    assert x.new_ones(2, device="meta").is_meta
    assert count("executions") == 0


def test_as_default_device(device):
    with device:
        layer = nn.Linear(3, 2)
        y = layer(torch.ones(3)).unique(dim=0)
    assert_same(y, (layer.weight.cpu().sum(1) + layer.bias.cpu()).unique())


def test_follows_the_default_dtype(device):
    x = torch.arange(3, device=device)
    assert (x * 0.5).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (x * 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_numbers_keep_their_type_and_value(device):
    x = torch.arange(3)
    for number in (2, 2.0, True, 3, -0.0, float("nan"), 2**40 + 1, 1j):
        assert_equal(x.to(device) * number, x * number)


def test_reads(device):
    x = torch.arange(6.0).view(2, 3)
    y = x.to(device) + 1
    assert y.tolist() == (x + 1).tolist()
    assert (y[1, 2].item(), int(y[0, 1]), bool(y[0, 0]), f"{y.sum():.1f}") == (6.0, 2, True, "21.0")
    assert repr(y) == "tensor([[1., 2., 3.],\n        [4., 5., 6.]], device='wick:0')"
    assert wick.metrics.fallbacks() == {}
    with pytest.raises(TypeError, match="cpu"):
        y.numpy()


@pytest.mark.parametrize(
    "index",
    [
        1,
        (slice(None), -1),
        (..., None, slice(1, None, 2)),
        [2, 0],
        (torch.tensor([0, 2]), torch.tensor([[1], [3]])),
        torch.tensor([True, False, True]),
        torch.tensor(1),
    ],
    ids=str,
)
def test_indexing(device, index):
    x = torch.randn(3, 4)
    y = x.to(device)
    assert_equal(y[index], x[index])
    for value in (5, torch.tensor(6.0)):
        x[index] = y[index] = value
        assert_equal(y, x)


def test_deepcopy_keeps_aliases_and_runs_nothing(device):
    x = torch.arange(6.0, device=device)
    base, view = copy.deepcopy([x, x[2:]])
    assert count("executions") == 0
    view.zero_()
    assert base.tolist() == [0, 1, 0, 0, 0, 0]
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


def test_tied_weights_stay_tied(device):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    tied = model[1].weight = model[0].weight
    for place in (device, torch.device("cpu")):
        model.to(place)
        assert model[0].weight is model[1].weight is tied
        assert tied.device == place


def test_inference_mode(device):
    x = torch.randn(4, 4)
    with torch.inference_mode():
        y = x.to(device).T.relu()
        y[0] += 1
        z = y.unique(), y.unique(dim=0)
    expected = x.T.relu()
    expected[0] += 1
    assert y.is_inference()
    assert_equal(z[0], expected.unique())
    assert_equal(z[1], expected.unique(dim=0))


def test_pinned_memory(device):
    x = torch.arange(3.0)
    pinned = x.pin_memory()
    assert (x.is_pinned(), pinned.is_pinned(), pinned[1:].is_pinned()) == (False, True, True)
    assert_equal(pinned.to(device, non_blocking=True), x)


def test_a_whole_copy_of_a_computed_tensor_runs_nothing(device):
    source, destination = torch.ones(3, device=device) * 2, torch.zeros(3, device=device)
    wick.sync()
    destination.copy_(source)
    assert pending() == 0
    source.add_(1)
    assert (source.tolist(), destination.tolist()) == ([3] * 3, [2] * 3)


def test_function_transforms(device):
    x = torch.randn(3, 4)
    assert_same(torch.vmap(torch.func.grad(lambda t: t.sin().sum()))(x.to(device)), x.cos())
    assert_same(torch.func.jacfwd(torch.sin)(x[0].to(device)), x[0].cos().diag())


def test_transformer_encoder_with_padding(device):
    eager = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = eager(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_same(eager.to(device)(x.to(device), src_key_padding_mask=padding.to(device)), expected)
    assert set(wick.metrics.fallbacks()) <= {"aten::_nested_tensor_from_mask_left_aligned"}
