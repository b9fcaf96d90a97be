"""Compiled results have eager's strides, whatever the layout of the input."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from compile_checks import assert_same_layout, compiled, significant_strides
from wick._compile import backend


def channels(x):
    return x.new_ones(x.shape[1])


def written(write):
    def function(x):
        y = x * 2
        write(y)
        return y

    return function


OPS = {
    "batch norm": lambda x: F.batch_norm(x, channels(x), channels(x)),
    "training batch norm": lambda x: F.batch_norm(x, None, None, channels(x), training=True),
    "instance norm": F.instance_norm,
    "group norm": lambda x: F.group_norm(x, 2),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "roll": lambda x: x.roll(1, 2),
    "flip": lambda x: x.flip(1),
    "softmax": lambda x: x.softmax(1),
    "log softmax": lambda x: x.log_softmax(2),
    "cumsum": lambda x: x.cumsum(1),
    "sort": lambda x: x.sort(1)[0],
    "topk": lambda x: x.topk(2, 1)[0],
    "tril": torch.tril,
    "where": lambda x: torch.where(x > 0, x, 0),
    "masked fill": lambda x: x.masked_fill(x > 0, 1),
    "clamp": lambda x: x.clamp(0, 1),
    "gelu": F.gelu,
    "elu": F.elu,
    "glu": lambda x: F.glu(x, 1),
    "prelu": lambda x: F.prelu(x, channels(x)),
    "log sigmoid": F.logsigmoid,
    "power": lambda x: 2**x,
    "lerp": lambda x: x.lerp(x.new_ones(x.shape), 0.3),
    "loss": lambda x: F.mse_loss(x, x.new_ones(x.shape), reduction="none"),
    "logits loss": lambda x: F.binary_cross_entropy_with_logits(x, x.new_ones(x.shape), reduction="none"),
    "dropout": lambda x: F.dropout(x, 0.5),
    "cat": lambda x: torch.cat([x, x], 1),
    "stack": lambda x: torch.stack([x, x], 1),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "constant pad": lambda x: F.pad(x, (1, 1, 1, 1)),
    "reflect pad": lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
    "replicate pad": lambda x: F.pad(x, (1, 1, 1, 1), mode="replicate"),
    "max pool": lambda x: F.max_pool2d(x, 2),
    "average pool": lambda x: F.avg_pool2d(x, 2),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 2),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel shuffle": lambda x: F.channel_shuffle(x, 2),
    "convolution": lambda x: F.conv2d(x, x.new_ones(4, x.shape[1], 3, 3)),
    "transposed convolution": lambda x: F.conv_transpose2d(x, x.new_ones(x.shape[1], 4, 2, 2)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "matmul": lambda x: x @ x.mT,
    "index": lambda x: x[:, torch.arange(3)],
    "index select": lambda x: x.index_select(2, torch.arange(3)),
    "index add": lambda x: x.index_add(1, torch.arange(2), x[:, :2]),
    "index fill": lambda x: x.index_fill(1, torch.arange(2), 1),
    "gather": lambda x: x.gather(1, (x > 0).long()),
    "scatter": lambda x: x.scatter(1, (x > 0).long(), 1),
    "slice scatter": lambda x: x.slice_scatter(x[:, :2] * 2, 1, 0, 2),
    "sum": lambda x: x.sum(2),
    "max": lambda x: x.max(2)[0],
    "variance": lambda x: x.var(2),
    "cast": lambda x: x.double(),
    "zeros like": lambda x: torch.zeros_like(x) + x.sum(),
    "renorm": lambda x: x.renorm(2, 0, 1),
    "cummax": lambda x: x.cummax(1)[0],
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "fft": lambda x: torch.fft.fft(x, dim=1).abs(),
}
WRITES = {
    "masked fill in place": written(lambda y: y.masked_fill_(y > 0, 1)),
    "tril in place": written(lambda y: y.tril_()),
    "cumsum in place": written(lambda y: y.cumsum_(1)),
    "renorm in place": written(lambda y: y.renorm_(2, 0, 1)),
    "scatter in place": written(lambda y: y.scatter_(1, (y > 0).long(), 1)),
    "write to a slice": written(lambda y: y[:, 1].mul_(2)),
    "write through a transposition": written(lambda y: y.mT.tril_()),
    "copy": written(lambda y: y.copy_(y.new_ones(y.shape))),
    "out": lambda x: torch.add(x.detach(), 1, out=x.new_empty(x.shape)) + x.sum(),
}

LAYOUTS = {
    "contiguous": lambda batch=2: torch.randn(batch, 8, 4, 6),
    "transposed": lambda batch=2: torch.randn(batch, 4, 8, 6).transpose(1, 2),
    "reversed": lambda batch=2: torch.randn(6, 4, 8, batch).permute(3, 2, 1, 0),
    "channels last": lambda batch=2: torch.randn(batch, 4, 6, 8).permute(0, 3, 1, 2),
    "sliced": lambda batch=2: torch.randn(batch, 4, 12, 8).permute(0, 3, 1, 2)[..., ::2],
    "expanded": lambda batch=2: torch.randn(batch, 1, 6, 4).mT.expand(batch, 8, 4, 6),
}


def check_layouts(ops, layout, training=False, dynamic=False):
    def function(x):
        return {name: op(x) for name, op in ops.items()}

    run = compiled(function)
    for batch in (2, 3)[: 1 + dynamic]:
        x = LAYOUTS[layout](batch).requires_grad_(training)
        if dynamic:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        torch.manual_seed(1)
        actual = run(x)
        torch.manual_seed(1)
        expected = function(x)
        strides = [{name: significant_strides(y) for name, y in each.items()} for each in (actual, expected)]
        assert strides[0] == strides[1]
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        if training:
            losses = (sum(y.sin().sum() for y in each.values()) for each in (actual, expected))
            assert_close(*(torch.autograd.grad(loss, x) for loss in losses), rtol=1e-3, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_op_on_every_layout(layout, training, dynamic):
    check_layouts(OPS | WRITES, layout, training, dynamic)


def test_every_op_on_one_layout():
    check_layouts(OPS, "transposed")


@pytest.mark.parametrize(("layout", "training", "dynamic"), [("expanded", 1, 0), ("channels last", 0, 1)])
def test_writes_and_the_ops_that_pytorch_traces_wrongly(layout, training, dynamic):
    names = ("batch norm", "group norm", "roll", "log sigmoid", "power", "channel shuffle", "index fill")
    check_layouts({name: OPS[name] for name in names} | WRITES, layout, bool(training), bool(dynamic))


@pytest.mark.parametrize("training", [False, True], ids=["direct", "through AOTAutograd"])
def test_views_of_such_results(training):
    def function(x):
        flat, rolled = OPS["batch norm"](x.mT), OPS["roll"](x)
        views = flat.view(2, -1), flat[1], rolled.permute(0, 2, 3, 1).view(-1, 8)
        copies = (
            rolled.contiguous(),
            rolled.reshape(2, -1),
            rolled.as_strided(rolled.shape, rolled.stride()) + 1,
        )
        return flat, rolled, *views, *copies, flat + flat.is_contiguous()

    x = LAYOUTS["channels last"]().requires_grad_(training)
    actual, expected = compiled(function)(x), function(x)
    assert_close(actual, expected)
    assert_same_layout(actual, expected)
    with torch.no_grad():
        for results in (actual, expected):
            results[0].zero_(), results[1].zero_()
    assert_close(actual, expected)


def test_a_write_to_a_tensor_subclass():
    x = TwoTensor(*(LAYOUTS["transposed"]() for _ in range(2)))
    function = WRITES["tril in place"]
    actual, expected = compiled(function)(x), function(x)
    assert_close((actual.a, actual.b), (expected.a, expected.b))
    assert_same_layout((actual.a, actual.b), (expected.a, expected.b))


def test_a_backend_that_calls_wicks():
    x = LAYOUTS["channels last"]()
    run = torch.compile(OPS["roll"], backend=lambda module, examples: backend(module, examples))
    assert_same_layout(run(x), OPS["roll"](x))


def test_traces_for_other_backends_stay_as_they_are():
    def note(module, _):
        (result,) = module.graph.output_node().all_input_nodes
        seen.append(result.meta["example_value"].stride())
        return module

    x, seen = LAYOUTS["channels last"](), []
    torch.compile(OPS["roll"], backend=note)(x)
    assert seen == [x.contiguous().stride()]
