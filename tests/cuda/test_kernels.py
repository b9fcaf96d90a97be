"""Graphs of the IR on the GPU, against the same graphs on the CPU."""

import itertools
import math
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

import wick
from wick import _function, _native, _ops
from wick._compile.cuda import programs

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("MOCK_CUDA_BUILD", ROOT / "build/release"))
FLOATS, INTEGERS = [torch.float32, torch.float64], [torch.int32, torch.int64]
DTYPES = {
    "FLOAT": FLOATS,
    "INTEGER": INTEGERS,
    "BITS": [torch.bool, *INTEGERS],
    "NUMBER": FLOATS + INTEGERS,
    "COMPUTE": [torch.bool, *FLOATS, *INTEGERS],
}
POINTWISE = [
    (name, int(count), dtype)
    for name, count, kind in re.findall(
        r"OP\((\w+), +(\d), POINTWISE, (\w+)", (ROOT / "src/ir/ops.def").read_text()
    )
    if name not in ("require", "philox", "lgamma", "zeta", "igamma", "igammac", "orthogonal")
    for dtype in DTYPES.get(kind, ())
]
# In ulps, for the ops whose code is not the CPU's. Most of that is the CPU's own error.
ULPS = {"exp2": 2, "log2": 2, "log10": 3, "sin": 3, "cos": 3, "erfc": 6, "pow": 1, "atan2": 3}


def graph_of(build, tensors):
    graph = _native.Graph()

    def add(name, *operands, attributes=()):
        return graph.add(_native.OPS.index(name), operands, attributes)

    inputs = [add("input", attributes=[code(x.dtype), *x.shape, *x.stride()]) for x in tensors]
    results = build(add, *inputs)
    for result in results:
        graph.output(result)
    return graph, len(results)


def code(dtype):
    return _ops.TORCH_DTYPES.index(dtype)


def on_gpu(build, *tensors):
    _function.start_host()
    program = programs.delegate(torch.device("cuda", 0), graph_of(build, tensors)[0], (), (), 0)
    moved = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda").copy_(x) for x in tensors]
    return [result.cpu() for result in program(*moved)]


def on_cpu(build, *tensors):
    graph, count = graph_of(build, tensors)
    return _function.of_graph(graph, len(tensors), [None] * count)(*tensors)


def edges(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return torch.tensor(
            [0, 1, 2, 3, 7, 31, 32, 63, 64, 100, -1, -2, -7, 2**32 + 1, info.max, info.min]
        ).to(dtype)
    info = torch.finfo(dtype)
    magnitudes = [
        0,
        info.tiny * info.eps,
        info.tiny,
        info.eps,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        200,
        2**31,
        2**63,
        info.max,
        math.inf,
    ]
    return torch.tensor([*magnitudes, *(-float(x) for x in magnitudes), math.nan], dtype=torch.float64).to(
        dtype
    )


def operands(dtype, count):
    """Each combination of edges, and then values of all sizes."""
    combined = torch.cartesian_prod(*[edges(dtype)] * count).reshape(-1, count).T
    if dtype.is_floating_point:
        spread = math.log2(torch.finfo(dtype).max) * torch.tensor([0.002, 0.01, 0.03, 0.4]).repeat(1000)
        drawn = torch.randn(count, 4000).double() * 2 ** (torch.randn(count, 4000).double() * spread)
    else:
        drawn = torch.randint(-(2**62), 2**62, (count, 1000)) >> torch.randint(63, (count, 1000))
    return [row.clone() for row in torch.cat([combined, drawn.to(dtype)], 1)]


def assert_same(actual, expected, inputs, ulps=0):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = actual == expected
    if expected.is_floating_point():
        info = torch.finfo(expected.dtype)
        same |= (actual - expected).abs() <= ulps * info.eps * expected.abs().clamp(info.tiny, info.max)
        same = (same & (actual.signbit() == expected.signbit())) | (actual.isnan() & expected.isnan())
    assert same.all(), [x[~same][:4].tolist() for x in (*inputs, actual, expected)]


@pytest.mark.parametrize(("name", "count", "dtype"), POINTWISE, ids=str)
def test_an_op_gives_the_cpus_bits(name, count, dtype):
    def build(add, *inputs):
        return [add(name, *inputs)]

    inputs = operands(dtype, count)
    if name in ("maximum", "minimum", "copysign"):  # Either zero may win, and a NaN has no certain sign.
        inputs = [x.masked_fill(x.isnan() if name == "copysign" else x == 0, 0) for x in inputs]
    ulps = ULPS.get(name, 0) if dtype == torch.float32 or name in ("sin", "cos", "pow") else 0
    assert_same(*on_gpu(build, *inputs), *on_cpu(build, *inputs), inputs, ulps)


@pytest.mark.parametrize("dtype", _ops.TORCH_DTYPES, ids=str)
def test_casts_and_selects_give_the_cpus_bits(dtype):
    def build(add, x, mask, y):
        return [
            add("select", mask, x, y),
            *(add("cast", x, attributes=[code(to)]) for to in _ops.TORCH_DTYPES),
        ]

    x = operands(dtype, 1)[0][:1000].clone()
    inputs = [x, torch.rand(1000) < 0.5, x.flip(0)]
    for actual, expected in zip(on_gpu(build, *inputs), on_cpu(build, *inputs), strict=True):
        assert_same(actual, expected, inputs)


def test_philox_gives_the_cpus_words():
    def build(add, seed, counter):
        return [add("philox", seed, counter)]

    inputs = operands(torch.int64, 2)
    assert_same(*on_gpu(build, *inputs), *on_cpu(build, *inputs), inputs)


def test_an_angle_next_to_a_multiple_of_half_pi_keeps_its_digits():
    x = torch.tensor([6381956970095103 * 2.0**797], dtype=torch.float64)
    (result,) = on_gpu(lambda add, x: [add("cos", x)], x)
    assert result.item() == pytest.approx(-4.687165924254628e-19, rel=1e-15, abs=0)


def reductions(mask, dtype, add, x):
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    results = [add(name, x, attributes=[mask, code(dtype)]) for name in ("amax", "amin")]
    if dtype != torch.bool:
        results += [add("sum", x, attributes=[mask, code(to)]) for to in (dtype, wide)]
        results.append(add("prod", add("clamp", x, results[1], results[0]), attributes=[mask, code(wide)]))
    return (
        [*results, add("dot", x, x, attributes=[mask, code(dtype)])] if dtype.is_floating_point else results
    )


# Rows for part of a warp, several warps, several rounds and several blocks, in each direction.
@pytest.mark.parametrize(
    "shape", [(1,), (70, 5), (9, 96), (3, 1000), (2, 9001), (40000,), (6, 24, 50)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES["COMPUTE"], ids=str)
def test_reductions(shape, dtype):
    x = (torch.randint(2, shape) * 2 - 1).to(dtype) if dtype != torch.bool else torch.rand(shape) < 0.01
    x.view(-1)[torch.randint(x.numel(), (5,))] = torch.tensor([2, -2, 4, 3, -8]).to(dtype)
    turned = x.permute(*reversed(range(x.dim()))).contiguous().permute(*reversed(range(x.dim())))
    for mask, each in itertools.product(range(1, 2 ** x.dim()), (x, turned)):
        build = partial(reductions, mask, dtype)
        for actual, expected in zip(on_gpu(build, each), on_cpu(build, each), strict=True):
            assert torch.equal(actual, expected), (mask, each.stride())


def test_extremes_keep_nan():
    x = torch.randn(4, 3000)
    x[1, 1234] = math.nan
    for result in on_gpu(partial(reductions, 2, torch.float32), x)[:2]:
        assert result.isnan().flatten().tolist() == [False, True, False, False]


@pytest.mark.parametrize("dtype", _ops.TORCH_DTYPES, ids=str)
def test_scatters_and_gathers_with_repeated_indices(dtype):
    def build(add, table, rows, index):
        return [
            add("gather", table, index, attributes=[0, 50, 12, 0, 1]),
            *(add("scatter", table, rows, index, attributes=[how, 0, 0, 1]) for how in range(combinations)),
        ]

    combinations = 5 if dtype in DTYPES["NUMBER"] else 2 if dtype == torch.bool else 1
    table, rows = (torch.randint(-2, 3, (count, 12)).to(dtype) for count in (9, 50))
    index = torch.randint(8, (50, 1)) * 12
    for actual, expected in zip(
        on_gpu(build, table, rows, index), on_cpu(build, table, rows, index), strict=True
    ):
        assert torch.equal(actual, expected)


def test_positions_beyond_32_bits():
    """An iota's strides count as an array's do, so no large array is needed."""

    def build(add, x):
        positions = add("view", add("iota", attributes=[2**40]), attributes=[5, 7, 3, 1100, 2**35, 2**33, 3])
        values = add("add", positions, x)
        return [values, *(add("sum", values, attributes=[mask, code(torch.int64)]) for mask in (1, 4, 5))]

    x = torch.randint(9, (7, 1, 1100))
    for actual, expected in zip(on_gpu(build, x), on_cpu(build, x), strict=True):
        assert torch.equal(actual, expected)


def test_new_sizes_and_constants_compile_no_kernel():
    def run(rows, length, factor):
        def build(add, x):
            scaled = add("mul", x, add("constant", attributes=[code(torch.int64), factor]))
            return [add("sub", scaled, add("sum", scaled, attributes=[2, code(torch.int64)]))]

        x = torch.randint(9, (rows, length))
        assert torch.equal(on_gpu(build, x)[0], x * factor - (x * factor).sum(1, keepdim=True))

    run(300, 200, 3)
    wick.metrics.reset()
    run(77, 220, 5)
    counters = wick.metrics.counters()
    assert (counters["compiles"], counters["jit_routines"], counters["cuda_launches"]) == (1, 0, 1)


def test_an_op_without_a_kernel_is_named():
    with pytest.raises(ValueError, match="no CUDA kernel for matmul"):
        on_gpu(lambda add, x: [add("matmul", x, x)], torch.ones(8, 8))


def test_random_graphs(is_mock):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(BUILD / "mock_cuda")} if is_mock else None
    done = subprocess.run(
        [BUILD / "cuda_random_graphs", "200"], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
