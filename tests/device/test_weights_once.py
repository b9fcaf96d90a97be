"""A weight on the device is in memory once, and reads back as it was."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wick
from wick import _native

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


class Setting:
    """A model on the device, and its like on the CPU."""

    def __init__(self, dtype=torch.float32):
        layers = nn.Linear(600, 333, bias=False), nn.ReLU(), nn.Linear(333, 700, bias=False)
        self.plain, self.x = nn.Sequential(*layers).to(dtype), torch.randn(20, 600, dtype=dtype)
        # As Transformers' Conv1D has it.
        self.plain[2].weight = nn.Parameter(self.plain[2].weight.T.contiguous().T)
        gc.collect()
        wick.sync()
        self._before = _native.pool_bytes_in_use()
        self.model = copy.deepcopy(self.plain)
        for parameter, original in zip(self.model.to(wick.device()).parameters(), self.plain.parameters()):  # noqa: B905
            parameter.copy_(original.to(wick.device()).neg().neg())  # so that the pool counts its memory
        wick.sync()

    def run(self, rows=20, times=1):
        return [self.model(self.x[:rows].to(wick.device())).cpu() for _ in range(times)][-1]

    def share(self):
        """Of the floats' bytes."""
        return (_native.pool_bytes_in_use() - self._before) / sum(x.nbytes for x in self.plain.parameters())

    def weights(self):
        return [each.cpu() for each in self.model.parameters()]

    def is_exact(self):
        return all(map(torch.equal, self.weights(), self.plain.parameters()))


def packs():
    return wick.metrics.counters()["weight_packs"]


def test_a_pack_replaces_its_weight_and_gives_the_same_bits_back():
    setting = Setting()
    first, before = setting.run(), packs()
    assert torch.equal(setting.run(times=3), first)
    assert (packs() - before, setting.share() < 1.1) == (2, True)
    assert setting.is_exact()
    assert setting.share() < 1.1
    assert torch.equal(setting.run(times=3), first)


CONVOLUTIONS = {
    "pointwise": lambda: nn.Conv2d(64, 250, 1),
    "Winograd's": lambda: nn.Conv2d(64, 62, 3, padding=1),
    "strided": lambda: nn.Conv2d(64, 47, (2, 5), 2).to(memory_format=torch.channels_last),
    "few channels": lambda: nn.Conv2d(3, 128, 7, 2),
    "grouped": lambda: nn.Conv2d(512, 512, 3, groups=128),
    "depthwise": lambda: nn.Conv2d(301, 301, 7, groups=301),
    "transposed": lambda: nn.ConvTranspose2d(40, 48, 4, 2),
    "transposed Winograd's": lambda: nn.ConvTranspose2d(64, 64, 3),
}


@pytest.mark.parametrize("make", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_convolutions_pack_replaces_its_weight_too(make):
    plain = make()
    layer, x = copy.deepcopy(plain).to(wick.device()), torch.randn(1, plain.in_channels, 24, 24)
    layer.weight.data = layer.weight.neg()  # so that the pool counts its memory
    first = layer(x.to(wick.device())).cpu()
    gc.collect()
    wick.sync()
    before, made = _native.pool_bytes_in_use(), packs()
    assert all(torch.equal(layer(x.to(wick.device())).cpu(), first) for _ in range(3))
    assert packs() - made == 1
    assert _native.pool_bytes_in_use() - before < 0.1 * plain.weight.nbytes
    assert torch.equal(layer.weight.cpu(), -plain.weight)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("steps", [1, 9])
def test_a_recurrent_layers_packs_replace_its_weights(kind, steps):
    plain = kind(40, 126)
    layer, x = copy.deepcopy(plain).to(wick.device()), torch.randn(steps, 20, 40).to(wick.device())
    for weight in layer.parameters():
        weight.data = weight.neg()  # so that the pool counts its memory
    first = layer(x)[0].cpu()
    gc.collect()
    wick.sync()
    before, made = _native.pool_bytes_in_use(), packs()
    assert all(torch.equal(layer(x)[0].cpu(), first) for _ in range(3))
    assert packs() - made == 2
    assert _native.pool_bytes_in_use() - before < 0.1 * plain.weight_hh_l0.nbytes
    assert torch.equal(layer.weight_hh_l0.cpu(), -plain.weight_hh_l0)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("make", [lambda: nn.GRU(40, 126), lambda: nn.LSTM(40, 126, proj_size=50)])
def test_a_recurrent_gradients_pack_gives_its_weight_back(make):
    plain = make().requires_grad_(False)
    layer, x = copy.deepcopy(plain).to(wick.device()), torch.randn(9, 20, 40).to(wick.device())
    layer.weight_hh_l0.data = layer.weight_hh_l0.neg()
    with torch.enable_grad():
        loss = layer(x.requires_grad_())[0].square().sum()
        wick.sync()
        first, *later = (torch.autograd.grad(loss, x, retain_graph=True)[0].cpu() for _ in range(4))
    assert all(torch.equal(each, first) for each in later)
    assert torch.equal(layer.weight_hh_l0.cpu(), -plain.weight_hh_l0)


def through_a_file(model, _):
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location="cpu")["2.weight"]


def gradient(model, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x)[0]


def from_before(model, x):
    old = model[0].weight.clone()
    model[0].weight.neg_()
    return old


USES = {
    "a file": through_a_file,
    "a gradient": gradient,
    "a clone from before a write": from_before,
    "a write to the flat view": lambda model, x: model[0].weight.view(-1).mul_(2),
    "a write to the transpose": lambda model, x: model[2].weight.T.add_(0.01),
    "a write as integers": lambda model, x: model[0].weight.view(torch.int32).bitwise_and_(-256),
    "an element": lambda model, x: torch.tensor(model[2].weight[5, 7].item()),
    "a lookup": lambda model, x: nn.functional.embedding(x[0].gt(0).long(), model[0].weight),
    "a fill from the host": lambda model, x: model[0].weight[:2].copy_(torch.ones(2, 600)),
    "one row": lambda model, x: model(x[:1]),
    "a sum": lambda model, x: model[0].weight.abs().sum(1),
    "a slice": lambda model, x: x @ model[0].weight[5:200].T,
    "the transpose": lambda model, x: x[:, :333] @ model[0].weight,
    "a copy": lambda model, x: copy.deepcopy(model)(x),
    "a write": lambda model, x: (model[0].weight[3].zero_(), model[2].weight.mul_(2), model(x))[-1],
    "a write that changes nothing": lambda model, x: (model[0].weight.mul_(1), model(x))[-1],
    "another dtype": lambda model, x: model[0].weight.view(torch.int32),
    "a fallback": lambda model, x: torch.linalg.svdvals(model[0].weight[:40]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_replaced_weight_serves_every_use(use):
    setting = Setting()
    setting.run(times=2)
    result = use(setting.model, setting.x.to(wick.device())).cpu()
    torch.testing.assert_close(result, use(setting.plain, setting.x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(setting.run(times=3), setting.plain(setting.x), atol=1e-4, rtol=1e-4)
    assert setting.is_exact()


def test_a_chat_never_stops_to_pack():
    setting, before = Setting(), packs()
    for _ in range(4):
        setting.run()
        setting.run(rows=1, times=2)
    assert (packs() - before, setting.share() < 1.1) == (0, True)


def test_calls_that_alternate_soon_stop_packing_and_unpacking():
    setting, before = Setting(), packs()
    for _ in range(6):
        setting.run(times=3)
        setting.run(rows=1)
    assert packs() - before == 2


def test_accumulating_gradients_soon_stops_packing():
    setting = Setting()
    optimizer, x = torch.optim.SGD(setting.model.parameters(), 1e-4), setting.x.to(wick.device())
    for _ in range(4):
        before = packs()
        for _ in range(3):
            with torch.enable_grad():
                loss = setting.model(x).sum()
                loss.item()
                loss.backward()
            wick.sync()
        optimizer.step()
        optimizer.zero_grad()
    assert packs() == before


def test_threads_multiply_a_weight_while_others_read_it():
    setting = Setting()
    expected = setting.run()

    def work(number):
        with torch.no_grad():
            return torch.equal(setting.run(times=3), expected) if number % 3 else setting.is_exact()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(60)))


def test_running_out_of_memory_while_packing_loses_nothing():
    setting = Setting()
    expected = setting.run(times=2)
    for count in range(40):
        assert setting.is_exact()
        setting.run()
        _native.fail_allocation_after(count)
        try:
            setting.run()
        except (MemoryError, torch.OutOfMemoryError):
            pass
        finally:
            _native.fail_allocation_after(-1)
        assert torch.equal(setting.run(), expected)


def test_running_out_of_memory_while_unpacking_loses_nothing():
    setting = Setting()
    for count in range(8):
        setting.run(times=2)
        _native.fail_allocation_after(count)
        try:
            setting.weights()
        except (MemoryError, torch.OutOfMemoryError):
            pass
        finally:
            _native.fail_allocation_after(-1)
        assert setting.is_exact()


def test_originals_stay_beside_quantized_weights_and_make_the_model_exact_again():
    setting = Setting()
    exact = setting.run(times=2)
    wick.set_precision(setting.model, weights="int4")
    assert not torch.equal(setting.run(times=2), exact)
    assert 1.1 < setting.share() < 1.25
    wick.set_precision(setting.model)
    assert torch.equal(setting.run(times=2), exact)
    assert setting.share() < 1.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("weights", "bits", "error"), [("int8", 9, 0.01), ("int4", 5.3, 0.1)])
def test_originals_go_when_asked(weights, bits, error, dtype):
    setting = Setting(dtype)
    wick.set_precision(setting.model, weights=weights)
    first = setting.run()
    wick.set_precision(setting.model, weights=weights, keep_originals=False)
    for _ in range(2):
        assert torch.equal(setting.run(), first)
        assert setting.share() * 8 * dtype.itemsize < bits
        for rounded, original in zip(setting.weights(), setting.plain.parameters(), strict=True):
            assert 0 < (rounded - original).norm() < error * original.norm()


def test_a_copy_keeps_the_original_that_its_source_gives_up():
    setting = Setting()
    other = copy.deepcopy(setting.model)
    wick.set_precision(setting.model, weights="int4", keep_originals=False)
    setting.run(times=2)
    setting.model = other
    assert setting.is_exact()
