"""A saved model gives eager's results, at any size."""

import collections
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.testing import assert_close

import wick
from export_checks import Of, agree, saved

ANY = Dim.DYNAMIC


def test_a_convolutional_net_at_other_batch_and_image_sizes(tmp_path):
    layers = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, 2),
    ]
    model = nn.Sequential(
        *layers, nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    )
    model(torch.randn(4, 3, 16, 16) * 3 + 1)
    loaded = saved(
        tmp_path, model, torch.randn(2, 3, 20, 24), dynamic_shapes=({0: Dim("batch"), 2: ANY, 3: ANY},)
    )
    for shape in [(1, 3, 20, 24), (7, 3, 33, 13), (20, 3, 16, 16)]:
        agree(loaded, model, torch.randn(shape))
    assert str(loaded.forward.outputs[0]) == "output: float32[batch, 5]"


def test_a_transformer_at_other_lengths(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = Of(
        lambda self, ids, mask: self.layer(self.table(ids), src_key_padding_mask=mask),
        table=nn.Embedding(30, 16),
        layer=layer,
    )
    sizes = {0: Dim("batch"), 1: Dim("length", max=64)}
    loaded = saved(
        tmp_path,
        model,
        torch.randint(30, (2, 5)),
        torch.zeros(2, 5, dtype=torch.bool),
        dynamic_shapes=((sizes, sizes),),
    )
    for shape in [(1, 1), (1, 16), (3, 2), (5, 64), (2, 2)]:
        mask = torch.rand(shape) < 0.3
        mask[:, 0] = False
        agree(loaded, model, torch.randint(30, shape), mask)
    ids, mask = torch.zeros(2, 7, dtype=torch.long), torch.zeros(2, 7, dtype=torch.bool)
    with pytest.raises(IndexError, match="index 30 is out of bounds for dimension 0 with size 30"):
        loaded(ids + 30, mask)
    with pytest.raises(
        ValueError, match="dimension 1 of the input 'args_1' must be .*, to fit dimension 1 of 'args_0'"
    ):
        loaded(ids, mask[:, :6])
    with pytest.raises(ValueError, match="dimension 1 of the input 'args_0' must be at most 64, not 70"):
        loaded(ids.repeat(1, 10), mask.repeat(1, 10))
    with pytest.raises(TypeError, match="'args_0' must be int64, not int32"):
        loaded(ids.int(), mask)
    agree(loaded, model, ids, mask)


Pair = collections.namedtuple("Pair", ["low", "high"])


class Structured(nn.Module):
    def forward(self, x, more, scale=1.0, *, flip=False):
        y = (x + more["a"][0] * more["b"]) * scale
        return {
            "pair": Pair(y.amin(0), y.t()),
            "same": x,
            "rows": x.shape[0],
            "list": [None, y.flip(0) if flip else y],
        }


def test_arguments_and_results_keep_their_structure(tmp_path):
    rows, model = {0: Dim("rows")}, Structured()
    example = torch.randn(3, 4), {"a": [torch.randn(3, 4)], "b": torch.randn(4)}, 2.5
    shapes = {"x": rows, "more": {"a": [rows], "b": None}, "scale": None, "flip": None}
    loaded = saved(tmp_path, model, *example, kwargs={"flip": True}, dynamic_shapes=shapes)
    x, more = torch.randn(4, 6).t(), {"b": torch.randn(4), "a": [torch.randn(6, 4)]}
    agree(loaded, model, x, more, 2.5, flip=True)
    arrays = loaded(more={"a": [more["a"][0].numpy()], "b": more["b"].tolist()}, x=x.numpy())
    assert isinstance(arrays["pair"].high, np.ndarray) and arrays["rows"] == 6
    assert_close(torch.from_numpy(arrays["pair"].high), model(x, more, 2.5)["pair"].high)
    assert [port.name for port in loaded.forward.inputs] == ["x", "more_a_0", "more_b"]
    with pytest.raises(ValueError, match="scale was fixed at 2.5"):
        loaded(x, more, 3.0)
    with pytest.raises(TypeError, match="needs the argument 'more'"):
        loaded(x)
    with pytest.raises(TypeError, match="takes the arguments x, more, scale, flip"):
        loaded(x, more, other=1)


def test_sizes_that_are_formulas_or_guarded(tmp_path):
    half = Dim("half")
    model = Of(lambda _, x, y: x.view(-1, 2).sum(1) + y[1:])
    loaded = saved(
        tmp_path, model, torch.randn(8), torch.randn(5), dynamic_shapes=(({0: 2 * half}, {0: half + 1}),)
    )
    agree(loaded, model, torch.randn(14), torch.randn(8))
    for sizes in [(15, 8), (14, 9)]:
        with pytest.raises(ValueError, match="dimension 0 of the input"):
            loaded(*map(torch.randn, sizes))
    model = Of(lambda _, x: x * 2 if x.shape[0] % 3 == 0 else x)
    loaded = saved(tmp_path, model, torch.randn(6), dynamic_shapes=(({0: Dim.AUTO},),))
    agree(loaded, model, torch.randn(33))
    with pytest.raises(ValueError, match="must satisfy .* % 3"):
        loaded(torch.randn(7))


def halve_until_small(self, x):
    return while_loop(
        lambda n, x: x.abs().max() > 1,
        lambda n, x: (n + 1, self.linear(x).tanh() * 0.1 + x / 2),
        (torch.tensor(0), x),
    )


def pick(_, x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return x.new_ones(count).cumsum(0) * x.sum()


DEPENDENT = {
    "cond": lambda self, x: torch.cond(
        x.sum() > 0, lambda x: self.linear(x.t().t()), lambda x: x.cos() * 2, (x,)
    ),
    "cond on a size": lambda _, x: torch.cond(
        x.shape[0] > 4, lambda x: x + 1, lambda x: x - 1, (x[:, 1:] * 2,)
    ),
    "while": halve_until_small,
    "scan": lambda self, x: scan(
        lambda h, row: ((y := self.linear(h + row).tanh()), y * 2), torch.zeros(4), x
    ),
    "map": lambda self, x: map_rows(lambda row: self.linear(row).softmax(0), x),
    "mask": lambda self, x: self.linear(x[x[:, 0] > 0]).relu(),
    "nonzero": lambda _, x: (x > 0).nonzero() + 1,
    "item": pick,
    "number": lambda _, x: x * x.amax().item(),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_control_flow_and_sizes_that_depend_on_data(tmp_path, name):
    model = Of(DEPENDENT[name], linear=nn.Linear(4, 4))
    loaded = saved(tmp_path, model, torch.randn(3, 4), dynamic_shapes=(({0: Dim("rows")},),))
    for rows, shift in [(5, 9), (1, 0), (9, -9), (300, 0), (2, 0.5)]:
        agree(loaded, model, torch.randn(rows, 4) + shift)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        self.register_buffer("rows", torch.zeros(4, 64))
        self.register_buffer("count", torch.tensor(0))

    def remember(self, x):
        self.rows.index_copy_(0, self.count[None], self.linear(x))
        self.count += 1
        return self.count.clone()

    def recall(self, x):
        return self.rows @ self.linear(x).t()


def test_functions_share_weights_and_state(tmp_path):
    model, x, path = Memory(), torch.randn(5, 1, 64), tmp_path / "model.wick"
    programs = {
        name: torch.export.export(
            Of(lambda self, x, name=name: getattr(self.memory, name)(x), memory=model), (x[0],)
        )
        for name in ("remember", "recall")
    }
    wick.export(programs, path)
    assert path.stat().st_size < 2 * model.linear.weight.nbytes
    loaded = wick.load(path)
    other = loaded.with_new_state()
    with torch.no_grad():
        for row in x[:4]:
            assert loaded.remember(row) == model.remember(row)
            assert_close(loaded.recall(x[4]), model.recall(x[4]))
    assert not other.recall(x[4]).any()
    with pytest.raises(IndexError, match="index 4"):
        loaded.remember(x[4])
    assert_close(loaded.state(), {"memory.rows": model.rows.numpy(), "memory.count": np.array(4)})
    other.set_state(loaded.state())
    assert torch.equal(other.recall(x[4]), loaded.recall(x[4]))


def test_state_that_shares_memory_with_another_tensor_is_refused(tmp_path):
    whole = torch.zeros(4)
    writer = Of(lambda self, x: self.part.add_(x).sum(), part=whole[:2])
    reader = Of(lambda self, x: self.whole * x.sum(), whole=whole)
    programs = [torch.export.export(model, (torch.ones(2),)) for model in (writer, reader)]
    with pytest.raises(ValueError, match="'part', which shares memory"):
        wick.export({"write": programs[0], "read": programs[1]}, tmp_path / "model.wick")


def test_a_run_that_fails_late_leaves_the_state(tmp_path):
    def function(self, x):
        self.total.add_(x.sum())
        return torch.arange(3.0)[x[x > 0].long()]

    loaded = saved(tmp_path, Of(function, total=torch.zeros(())), torch.ones(4))
    loaded(torch.ones(4))
    with pytest.raises(IndexError):
        loaded(torch.full((4,), 5.0))
    assert loaded.state()["total"] == 4


def test_every_op_that_would_fall_back_is_listed_with_its_line(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            y = torch.linalg.svdvals(x)
            return torch.special.airy_ai(y), torch.linalg.matrix_exp(x)

    path = tmp_path / "model.wick"
    path.write_text("the earlier file")
    with pytest.raises(RuntimeError, match="cannot fall back") as raised:
        wick.export(Model(), (torch.randn(3, 3),), path)
    line = Model.forward.__code__.co_firstlineno
    assert f"test_export.py:{line + 1}" in str(raised.value) and "svd" in str(raised.value)
    assert f"matrix_exp, which Wick lacks, at tests/export/test_export.py:{line + 2}" in str(raised.value)
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "the earlier file"


def test_an_op_that_needs_a_fixed_size_is_refused(tmp_path):
    model = Of(lambda _, x: x * (x.shape[-1] & 5))
    with pytest.raises(RuntimeError, match="only for fixed sizes"):
        saved(tmp_path, model, torch.randn(1, 2, 8, 10), dynamic_shapes=(({3: ANY},),))


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"precision": "bf16"}])
def test_the_backends_options_hold(tmp_path, options):
    model, x = nn.Linear(256, 256), torch.randn(4, 256)
    loaded = saved(tmp_path, model, x, options=options)
    with torch.no_grad():
        assert torch.equal(
            loaded(x), torch.compile(model, backend="wick", options={**options, "freeze": True})(x)
        )
        assert "weights" not in options or 1e-4 < (loaded(x) - model(x)).abs().max() < 0.1


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.bfloat16, torch.float64])
def test_each_dtype_goes_in_and_out(tmp_path, dtype):
    model, x = (
        Of(lambda self, x: torch.cat([x, self.more]), more=torch.arange(5).to(dtype)),
        torch.arange(3).to(dtype),
    )
    agree(saved(tmp_path, model, x), model, x)


def test_random_values_are_fresh(tmp_path):
    loaded, x = (
        saved(tmp_path, Of(lambda _, x: x + torch.randn_like(x)), torch.zeros(4000)),
        torch.zeros(4000),
    )
    first, second = loaded(x), loaded(x)
    assert not torch.equal(first, second) and abs(first.std() - 1) < 0.1


def test_threads_share_a_model(tmp_path):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))
    loaded = saved(tmp_path, model, torch.randn(2, 64), dynamic_shapes=({0: ANY},))
    inputs = [torch.randn(1 + rows % 40, 64) for rows in range(200)]
    with ThreadPoolExecutor(4) as pool, torch.no_grad():
        assert_close([*pool.map(loaded, inputs)], [*map(model, inputs)])


def test_loading_imports_no_pytorch(tmp_path):
    model = nn.Linear(3, 2)
    saved(tmp_path, model, torch.ones(1, 3))
    script = """if True:
        import sys, numpy, wick
        print(*wick.load(sys.argv[1])(numpy.ones((1, 3), "float32"))[0], "torch" in sys.modules)"""
    *numbers, has_torch = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "model.wick"]
    ).split()
    assert has_torch == b"False"
    assert_close(torch.tensor([*map(float, numbers)]), model(torch.ones(3)))


def test_packing_a_large_last_weight_does_not_raise_the_peak(tmp_path):
    model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(12)], nn.Linear(1024, 8192))
    wick.export(model, (torch.ones(16, 1024),), tmp_path / "model.wick")
    script = """if True:
        import re, sys, numpy, wick
        def kib(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        load, before = wick.load, kib("VmRSS")
        model = load(sys.argv[1])
        first, *later = (model(numpy.ones((16, 1024), "float32")) for _ in range(3))
        assert all((first == each).all() for each in later)
        assert wick.metrics.counters()["weight_packs"] == 13
        print(kib("VmHWM") - before)
    """
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.wick"])
    assert int(printed) >> 10 < 80 + 16  # MiB; the last weight has 32
