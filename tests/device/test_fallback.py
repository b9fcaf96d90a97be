"""Ops that Wick lacks run through PyTorch, on the device's memory."""

import pytest
import torch
from torch.autograd import forward_ad

import wick
from device_helpers import assert_equal, assert_same, pending

library = torch.library.Library("device_tests", "DEF")
seen_addresses = []
kept = torch.zeros(3)


def define(schema):
    def register(function):
        library.impl(library.define(schema), function, "CPU")
        return getattr(torch.ops.device_tests, function.__name__)

    return register


@define("twice(Tensor x) -> Tensor")
def twice(x):
    result = x * 2
    seen_addresses[:] = [x.data_ptr(), result.data_ptr()]
    return result


@define("bump(Tensor(a!) x, float by) -> ()")
def bump(x, by):
    x += by


@define("itself(Tensor x) -> Tensor")
def itself(x):
    return x[1:]


@define("global_state(Tensor x) -> Tensor")
def global_state(x):
    return kept


@define("halves(Tensor x) -> Tensor[]")
def halves(x):
    return list((x + 1).chunk(2))


def test_a_custom_op_is_counted_and_copies_nothing(device):
    x = torch.ones(100, device=device) + 1
    unrelated = torch.ones(3, device=device)
    y = twice(x)
    assert seen_addresses == [wick._native.device_peek(t).data_ptr() for t in (x, y)]
    assert_equal(y, torch.full((100,), 4.0))
    assert wick.metrics.fallbacks() == {"device_tests::twice": 1}
    assert pending() == 1
    del unrelated


def test_a_write_reaches_views_but_not_earlier_readers(device):
    x = torch.zeros(2, 2).to(device)
    earlier, snapshot = x + 1, x.clone()
    bump(x[:, 1], 5.0)
    assert (x.tolist(), earlier.tolist(), snapshot.tolist()) == ([[0, 5]] * 2, [[1, 1]] * 2, [[0, 0]] * 2)


def test_a_result_that_aliases_its_input(device):
    x = torch.zeros(3, device=device)
    itself(x).add_(1)
    assert x.tolist() == [0, 1, 1]


def test_memory_that_the_op_keeps_is_not_taken_over(device):
    result = global_state(torch.zeros(1, device=device))
    assert result.add_(1).tolist() == [1, 1, 1]
    assert kept.tolist() == [0, 0, 0]


def test_results_that_share_a_storage(device):
    first, second = halves(torch.arange(4.0, device=device))
    assert (first.tolist(), (second * 2).tolist()) == ([1, 2], [6, 8])


def test_a_custom_op_with_autograd(device):
    @torch.library.custom_op("device_tests::cube", mutates_args=(), device_types="cpu")
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(
        lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    cube(x).sum().backward()
    assert x.grad.tolist() == [3, 12]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.nonzero(),
        lambda x: x.half().copysign(-3.5),
        lambda x: torch.special.zeta(x.int() + 2, 1.1),
        lambda x: torch.complex(x[:0], x[:0]),
        lambda x: torch.polar(x, x) ** 2,
        lambda x: x.new_full((2,), 3, dtype=torch.complex64),
        lambda x: torch._reshape_from_tensor(x, x.new_tensor([2, 8]).long()),
        lambda x: torch.choose_qparams_optimized(x.flatten(), 16, 4, 0.5, 8)[0],
        lambda x: (x > 100).nonzero(),
        lambda x: x[x > 1],
        lambda x: x.masked_select(x > 1),
        lambda x: x.unique(return_counts=True)[1],
        lambda x: x.flatten().long().bincount(),
        lambda x: x.repeat_interleave(x[:, 0].long(), dim=0),
        lambda x: torch.linalg.inv(x + 9 * torch.eye(4, device=x.device)),
        lambda x: torch.linalg.lstsq(x + 9 * torch.eye(4, device=x.device), x).solution,
        lambda x: torch.fft.rfft(x).conj() @ torch.fft.rfft(x).mH,
        lambda x: torch.nn.functional.conv2d(x.cfloat()[None], x.cfloat()[None, None, :2]),
    ],
)
def test_ops_with_data_dependent_shapes_and_others(device, call):
    x = torch.randint(4, (4, 4)).float()
    actual, expected = call(x.to(device).T + 0), call(x.T + 0)
    assert_same(actual, expected)
    assert actual.stride() == expected.stride()


def test_an_undeclared_write_leaves_copies_alone(device):
    mean, variance = torch.zeros(2).to(device), torch.ones(2).to(device)
    snapshot = mean.clone()
    torch.batch_norm_update_stats(torch.ones(3, 2, device=device), mean, variance, 0.5)
    assert (mean.tolist(), snapshot.tolist()) == ([0.5, 0.5], [0, 0])


def test_quantized_results_are_refused(device):
    with pytest.raises(NotImplementedError, match="quantized"):
        torch.quantize_per_tensor(torch.ones(2, device=device), 0.1, 0, torch.qint8)


def test_histc_takes_integers_as_on_cuda(device):
    experts = torch.tensor([0, 3, 3, 1], dtype=torch.int32)
    assert_equal(experts.to(device).histc(4, 0, 3), experts.bincount().int())


@pytest.mark.filterwarnings("ignore:.*(autograd kernel was not registered|torch.jit)")
def test_a_custom_op_without_a_formula_has_its_kernels_derivative(device):
    weight = torch.tensor(3.0, requires_grad=True)
    library = torch.library.Library("formulaless", "FRAGMENT")
    for schema, kernel in {
        "pair(Tensor[] xs) -> (Tensor, Tensor)": lambda xs: (xs[0] * xs[1], xs[0].argmax()),
        "weigh(Tensor x) -> Tensor": lambda x: x * weight,
        "triple_(Tensor(a!) x) -> Tensor(a!)": lambda x: x.mul_(3),
        "tail(Tensor(a) x) -> Tensor(a)": lambda x: x[1:],
    }.items():
        library.impl(library.define(schema), kernel, "CPU")
    ops = torch.ops.formulaless

    def derivatives(place):
        x = torch.tensor([1.0, 2.0, 3.0], device=place, requires_grad=True)
        y, _ = ops.pair([x, x + 1])
        tail = ops.tail(y)
        assert tail.data_ptr() == y[1:].data_ptr()
        total = (
            ops.triple_(y * 1).sum() + tail.square().sum() + ops.weigh(x).sum() + ops.weigh(x.detach()).sum()
        )
        first, for_weight = torch.autograd.grad(total, (x, weight), create_graph=True)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x.detach(), x.detach() * 2)
            tangent = forward_ad.unpack_dual(ops.pair([dual, dual])[0]).tangent
        return [
            each.cpu() for each in (total, first, for_weight, *torch.autograd.grad(first.sum(), x), tangent)
        ]

    torch.testing.assert_close(derivatives(device), derivatives("cpu"))
