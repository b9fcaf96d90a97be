"""Attention, fused and spelled out, and the products around it."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wick
from agreement import agree, randn
from wick._ops import dropped_attention

CLOSE = {"rtol": 2e-5, "atol": 2e-5}
attend = F.scaled_dot_product_attention


def variables(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.fixture
def steps(monkeypatch, capfd):
    """`steps()` gives the labels of the steps that have run, and the most bytes of temporaries. A test's
    shapes must be its own, since a program that is already cached has no labels."""
    monkeypatch.setenv("WICK_DEBUG", "times")

    def read():
        text = capfd.readouterr().err
        return re.findall(r" us  (.*)", text), max(map(int, re.findall(r"(\d+) bytes of temporaries", text)))

    return read


def test_attention_without_a_batch_has_eagers_strides(run):
    cases = [
        lambda q, k, mask: attend(q.transpose(0, 1), k, k),
        lambda q, k, mask: attend(q.transpose(0, 1), k, k, mask),
        lambda q, k, mask: attend(q.transpose(0, 1), k, k, mask[0]),
        lambda q, k, mask: attend(q.transpose(0, 1), k[:1], k[:1], enable_gqa=True),
    ]
    agree(run, cases, *variables((5, 3, 8), (3, 6, 8)), torch.randn(3, 5, 6), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_fused_attention_and_its_gradients(run, dtype):
    cases = [
        lambda q, k, v, mask: attend(q, k, v, is_causal=True, scale=0.2),
        lambda q, k, v, mask: attend(q, k, v, mask),
        lambda q, k, v, mask: attend(q, k[:, :2], v[:, 2:], mask[:1].to(q.dtype).log(), enable_gqa=True),
        lambda q, k, v, mask: attend(
            k.transpose(0, 1), q.transpose(0, 1), -q.transpose(0, 1), is_causal=True
        ),
    ]
    mask = torch.ones(35, 270).tril(200).triu(20) > 0
    mask[1] = False
    tolerance = {"rtol": 0.05, "atol": 0.05} if dtype == torch.bfloat16 else CLOSE
    agree(
        run, cases, *variables((2, 4, 35, 8), (2, 4, 270, 8), (2, 4, 270, 8), dtype=dtype), mask, **tolerance
    )


def test_what_a_mask_hides_still_shows_as_nan(run):
    q, k, v = (torch.randn(6, 1, length, 4) for length in (40, 600, 600))
    k[0, 0, 500, 1] = v[1, 0, 500, 1] = v[2, 0, 550, 1] = q[3, 0, 7, 1] = math.nan
    v[4, 0, 500, 2], k[5, 0, 500, 2] = math.inf, 1e35
    shown = (torch.arange(600) < 100).expand(40, 600)
    lowest = torch.finfo().min
    cases = [
        lambda q, k, v, shown: attend(q, k, v, shown),
        lambda q, k, v, shown: attend(q, k, v, is_causal=True),
        lambda q, k, v, shown: attend(q, k, v, torch.where(shown, 0, -1e4)),
        lambda q, k, v, shown: attend(q, k, v, torch.where(shown & shown[:, 80:120].T[:, :1], 0, lowest)),
    ]
    agree(run, cases, q, k, v, shown, **CLOSE)


def _repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def _in_shifted_windows(q, k, v, m):
    """Two images of three windows with two heads. Hidden keys get subnormal weights."""
    q, k, v = (each.reshape(6, 2, -1, 9) for each in (q, k, v))
    masks = -100.0 * torch.stack([~m, m, m.flip(-1)])
    scores = q @ k.mT + k[:1, :, None, :, 0]
    scores = (scores.view(2, 3, *scores.shape[1:]) + masks[None, :, None]).view(scores.shape)
    return scores.softmax(-1) @ v


def _with_batch_and_heads_joined(q, k, v, m):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, (2, 6))
    return torch.bmm((scores + k[:, :1, None, :, 0]).flatten(0, 1).softmax(-1), v.flatten(0, 1))


SPELLINGS = [
    lambda q, k, v, m: (q @ k.mT).softmax(-1) @ v,
    lambda q, k, v, m: (q @ k.mT / 3 + m.float().log()).softmax(-1) @ v,
    lambda q, k, v, m: (0.3 * (q @ k.mT)).masked_fill(~m, -math.inf).softmax(-1) @ v,
    lambda q, k, v, m: torch.where(m, q @ k.mT, torch.finfo().min).softmax(-1) @ v[..., :5],
    lambda q, k, v, m: (q[0] @ k[0].mT).softmax(-1) @ v[0],
    lambda q, k, v, m: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
    lambda q, k, v, m: (q @ _repeated(k[:, :2]).mT * 0.5).softmax(-1) @ _repeated(v[:, :2]),
    lambda q, k, v, m: attend(q[0], k[0], v[0, ..., :3], m),
    lambda q, k, v, m: (q @ k.mT + 1001 * ~m + -1000 * ~m).softmax(-1) @ v,
    lambda q, k, v, m: (q @ k.mT / 3 + q[..., :1]).masked_fill(~m, -1e4).softmax(-1) @ v,
    lambda q, k, v, m: (q @ k.mT * k[0, :, :1, :1]).softmax(-1) @ v,
    lambda q, k, v, m: (q @ _repeated(k[:, :2]).mT * k[:, :, :1, :1]).softmax(-1) @ _repeated(v[:, :2]),
    lambda q, k, v, m: (q @ k.mT + (q[0, :, :, :1] * k[0, :, None, :, 0]).mT.contiguous().mT).softmax(-1) @ v,
    _in_shifted_windows,
    _with_batch_and_heads_joined,
]


@pytest.mark.parametrize("queries", [1, 26])
def test_spelled_out_attention_is_tiled_with_the_same_bits(run, steps, queries):
    mask = torch.ones(queries, 531).tril(490).triu(40) > 0
    mask[3:4] = False
    inputs = [torch.randn(2, 6, length, 9) for length in (queries, 531, 531)] + [mask]

    def spell(*inputs):
        return [case(inputs[0] * (1 + i / 8), *inputs[1:]) for i, case in enumerate(SPELLINGS)]

    tiled = run(spell, *inputs)
    labels, _ = steps()
    assert sum("= attention" in label for label in labels) == len(SPELLINGS)
    assert not any("matmul" in label for label in labels)
    assert_close(tiled, spell(*inputs), equal_nan=True, **CLOSE)
    wick._native.override_settings(None, "attention")
    try:
        assert_close(tiled, run(spell, *inputs), rtol=0, atol=0, equal_nan=True)
    finally:
        wick._native.override_settings(None, None)


def test_only_batched_products_take_subnormal_numbers_for_zero(run):
    tiny, huge = torch.full((3, 40, 70), 2.0**-140), torch.full((3, 70, 50), 2.0**100)

    def multiply(a, b):
        return a[0] @ b[0], a[:1] @ b[:1], a @ b, a @ b + a[..., :1], a * 2

    single, batch_of_one, batched, shifted, doubled = run(multiply, tiny, huge)
    assert single.eq(70 * 2.0**-40).all() and batch_of_one.eq(70 * 2.0**-40).all()
    assert not batched.any() and shifted.eq(2.0**-140).all() and doubled.eq(2.0**-139).all()


@pytest.mark.parametrize("heads", [1, 2])
def test_subnormal_weights_meet_one_fate_tiled_or_not(run, heads):
    q, k, v = torch.zeros(heads, 4001, 4), torch.zeros(heads, 3, 4), torch.eye(3).repeat(heads, 1, 1)
    mask = torch.tensor([0.0, -100.0, 0.0]).repeat(4001, 1)
    mask[:, 2] = torch.cat([torch.linspace(-110, 0, 3001), -torch.logspace(-40, 0, 1000)])
    tiled = run(lambda q, k, v, m: (q @ k.mT + m).softmax(-1) @ v, q, k, v, mask)
    separate, _ = run(lambda q, k, v, m: ((w := (q @ k.mT + m).softmax(-1)) @ v, w), q, k, v, mask)
    assert tiled.equal(separate) and tiled[..., 1].gt(0).all() == (heads == 1)


def test_lookalikes_of_attention_keep_their_meaning(run):
    cases = [
        lambda q, k: (q @ k.mT).softmax(-2) @ k,
        lambda q, k: (q @ k.mT).softmax(-1).mT @ k,
        lambda q, k: (q @ k.mT).mT.softmax(-1) @ k,
        lambda q, k: (q @ k.mT * k[..., :1]).softmax(-1) @ k,
        lambda q, k: (2 / (q @ k.mT)).softmax(-1) @ k,
        lambda q, k: (q[:1] @ k[:1].mT + k @ q.mT).softmax(-1) @ k,
        lambda q, k: (q @ k.mT).masked_fill(k[..., :1] > 0, 2).softmax(-1) @ k,
        lambda q, k: (q @ k.mT).view(2, 3, 2, 8).softmax(-1).view(2, 3, 4, 4) @ k,
        lambda q, k: ((weights := (q @ k.mT).softmax(-1)) @ k, weights),
    ]
    agree(run, cases, randn(2, 3, 4, 5), randn(2, 3, 5, 4).mT, **CLOSE)


def test_memory_is_linear_in_the_length(run, steps):
    q, k, v = variables(*[(1, 1, 1501, 4)] * 3)
    run(lambda q, k, v: attend(q, k, v, is_causal=True), q, k, v).sum().backward()
    labels, temporaries = steps()
    assert temporaries < 1501 * 200
    assert [label.count("_grad") for label in labels if "_grad" in label] == [1]


def test_a_decoding_step_copies_no_cache(run, steps):
    def step(x, weights, keys, values, position):
        q, k, v = (F.linear(x, weight).view(1, 1, -1, 16).transpose(1, 2) for weight in weights)
        keys.index_copy_(2, position, k)
        values[:, :, position] = v
        shown = (torch.arange(1003, device=x.device) <= position)[None]
        return attend(q, _repeated(keys), _repeated(values), shown), keys, values

    def arguments():
        weights = [randn(size, 40) * factor for size, factor in ((96, 0.1), (32, 0.2), (32, 0.3))]
        return randn(1, 40), weights, randn(1, 2, 1003, 16), -randn(1, 2, 1003, 16), torch.tensor([700])

    def synced(*inputs):
        results = step(*inputs)
        if not torch.compiler.is_compiling():
            wick.sync()
        return results

    assert_close(run(synced, *arguments()), step(*arguments()), **CLOSE)
    labels, temporaries = steps()
    assert temporaries < 2 * 1003 * 16 * 4 / 10
    assert not any("copy" in label or "1003,16]: load" in label for label in labels)
    assert [label.count("matmul") for label in labels if "matmul" in label] == [3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_are_read_as_they_are(run, steps, dtype):
    cases = [
        lambda x, w: F.linear(x[:1], w, w[:, 0]),
        lambda x, w: x[:3, :67] @ w,
        lambda x, w: F.linear(x, w),
        lambda x, w: F.linear(x.float(), w.float()),
    ]
    agree(run, cases, randn(21, 130, dtype=dtype), randn(67, 130, dtype=dtype) / 8, rtol=1e-2, atol=1e-2)
    assert not any(re.match(r"loop \[(67,130|130,67)", label) for label in steps()[0])


def _fused_random(run, function):
    """On a CPU the fused generator is an option."""
    if run.__name__ != "run_compiled":
        return lambda *arguments: run(function, *arguments)
    torch.compiler.reset()
    return torch.compile(function, backend="wick", fullgraph=True, options={"fused_random": True})


def test_dropout_keeps_its_share_of_the_weights_and_finds_them_again(run, steps):
    """With one-hot values, the output is the weights that survive."""
    q, k = variables((2, 4, 33, 8), (2, 2, 150, 8))
    v = torch.eye(150).repeat(2, 2, 1, 1).requires_grad_()
    mask = torch.where(randn(33, 150) > -1, 0, torch.finfo().min)
    mask[5] = torch.finfo().min
    call = _fused_random(run, lambda q, k, v, mask: attend(q, k, v, mask, 0.25, enable_gqa=True))
    output, grad = call(q, k, v, mask), randn(2, 4, 33, 150)
    gradients = torch.autograd.grad(output, (q, k, v), grad)
    assert not any("matmul" in label for label in steps()[0]) and not wick.metrics.fallbacks()

    weights = attend(q, k, v.detach(), mask, enable_gqa=True)
    kept = output != 0
    assert abs(kept[weights != 0].float().mean() - 0.75) < 0.01
    assert not torch.equal(kept[0, 0], kept[0, 1]) and not torch.equal(kept, call(q, k, v, mask) != 0)
    expected = (weights * kept / 0.75) @ v.repeat_interleave(2, 1)
    assert_close(output, expected, **CLOSE)
    assert_close(gradients, torch.autograd.grad(expected, (q, k, v), grad), **CLOSE)


def test_an_encoder_layer_trains_without_its_scores(run, steps):
    layer = torch.nn.TransformerEncoderLayer(12, 3, 10, dropout=0.2)
    if run.__name__ != "run_compiled":
        layer.to(wick.device())
    _fused_random(run, layer)(randn(19, 2, 12).requires_grad_()).square().sum().backward()
    assert layer.self_attn.in_proj_weight.grad.cpu().isfinite().all() and not wick.metrics.fallbacks()
    labels, _ = steps()
    assert any("attention_grad" in label for label in labels)
    assert not any("19,19]" in label for label in labels)


def test_the_definition_of_dropped_attention_is_the_kernel():
    """It runs where Wick does not, and gives second derivatives."""
    inputs = [
        *variables((2, 2, 7, 4), (2, 1, 9, 4), (2, 1, 9, 3)),
        None,
        torch.randint(2**63 - 1, (2, 2, 1, 1)),
    ]

    def derivatives(device, create_graph):
        moved = [x if x is None else x.to(device) for x in inputs]
        output = dropped_attention._Attention.apply(*moved, 10**7, True, 0.7)
        first = torch.autograd.grad(output.square().sum(), inputs[:3], create_graph=create_graph)
        second = torch.autograd.grad(first[0].sin().sum(), inputs[:3]) if create_graph else ()
        return output.cpu(), *first, *second

    for create_graph in (False, True):
        assert_close(derivatives(wick.device(), create_graph), derivatives("cpu", create_graph), **CLOSE)
