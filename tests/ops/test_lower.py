"""The interface that the front ends use, apart from any of them."""

import math
import subprocess
import sys

import pytest
import torch

from wick import _native
from wick._ops import TORCH_DTYPES, Argument, Fresh, TensorMeta, describe_fault, has_rule, lower
from wick._ops.registry import aten, rule_names


def meta(*shape, dtype=torch.float32, order=None):
    tensor = torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=dtype, device="meta")
    return TensorMeta(dtype, shape, tensor.stride())


def lowered(name, *args, variable=True, **kwargs):
    return lower(aten(name), args, kwargs, variable_scalars=variable)


def serves(fragment, leaf, number):
    limits = [source.limits for source in fragment.inputs if source.leaf == leaf and source.limits]
    return leaf in fragment.variable_leaves and all(low <= number <= high for low, high in limits)


def test_every_rule_names_an_op():
    names = [name for name in rule_names() if name.startswith("aten::")]
    assert [aten(name.removeprefix("aten::")).name() for name in names] == names


def test_dtypes_are_numbered_as_in_the_ir():
    names = ["bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"]
    assert (list(_native.DTYPES), len(TORCH_DTYPES)) == (names, len(names))


def test_variants_have_their_functional_ops_rule():
    assert all(
        has_rule(aten(name)) for name in ("add_.Tensor", "sum.IntList_out", "gelu_backward.grad_input")
    )
    assert not any(has_rule(aten(name)) for name in ("squeeze_", "t_", "as_strided", "nonzero"))


def test_an_in_place_op_returns_and_writes_its_argument():
    fragment = lowered("add_.Tensor", meta(2, 3), meta(3))
    assert (fragment.result, fragment.writes) == (Argument(0), ((0, 0),))


def test_a_copy_does_not_read_its_target():
    assert [source.leaf for source in lowered("copy_", meta(2, 3), meta(3)).inputs] == [1]


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("add.Tensor", (meta(200, 30), meta(31)), {}),
        ("add_.Tensor", (meta(30), meta(200, 30)), {}),
        ("add_.Tensor", (meta(3, dtype=torch.int64), 0.5), {}),
        ("add_.Tensor", (TensorMeta(torch.float32, (3,), (0,)), 1), {}),
        ("add.out", (meta(3), meta(3)), {"out": meta(4)}),
        ("sub.Tensor", (meta(3, dtype=torch.bool), meta(3, dtype=torch.bool)), {}),
        ("mm", (meta(2, 3), meta(3, 2, dtype=torch.float64)), {}),
        ("mm", (meta(20, 300), meta(301, 20)), {}),
        ("fill_.Scalar", (meta(3, dtype=torch.int8), 300), {}),
        ("sum.dim_IntList", (meta(3), [1]), {}),
        ("view", (meta(2, 3, order=(1, 0)), [6]), {}),
        ("convolution", (meta(1, 3, 8, 8), meta(4, 2, 3, 3), None, [1], [0], [1], False, [0], 1), {}),
        ("convolution", (meta(1, 3, 2, 2), meta(4, 3, 3, 3), None, [1], [0], [1], False, [0], 1), {}),
        ("bernoulli_.float", (meta(3), 1.5), {}),
        ("index.Tensor", (meta(3), [meta(3, dtype=torch.bool)]), {}),
        ("neg", (meta(3, dtype=torch.float8_e5m2),), {}),
        ("full", ([2], 3), {"dtype": torch.float8_e5m2}),
        ("neg", (meta(*[1] * 9),), {}),
    ],
)
def test_what_eager_refuses_or_the_ir_lacks_has_no_lowering(name, args, kwargs):
    assert lowered(name, *args, **kwargs) is None


def test_a_dimension_of_size_one_keeps_its_place():
    x = TensorMeta(torch.float32, (2, 1, 4), (4, 2, 1))
    assert lowered("mul.Tensor", x, 2).result.meta.strides == (4, 4, 1)


def test_results_have_eagers_strides():
    image = meta(8, 64, 56, 56, order=(0, 2, 3, 1))
    assert lowered("mul.Tensor", image, meta(64, 1, 1)).result == Fresh(0, image)
    weight = meta(64, 64, 1, 1)
    assert lowered("convolution", image, weight, None, [1], [0], [1], False, [0], 1).result == Fresh(0, image)


def test_the_memo_tells_equal_numbers_apart():
    flags = meta(3, dtype=torch.bool)
    dtypes = [lowered("mul.Tensor", flags, one).result.meta.dtype for one in (True, 1, 1.0)]
    assert dtypes == [torch.bool, torch.int64, torch.float32]
    texts = {lowered("mul.Tensor", meta(3), zero, variable=False).fragment.text() for zero in (0.0, -0.0)}
    assert len(texts) == 2
    assert lowered("mul.Tensor", meta(3), math.nan) is lowered("mul.Tensor", meta(3), float("nan"))


def test_the_default_dtype_is_part_of_a_call():
    before = lowered("sqrt", meta(3, dtype=torch.int64))
    torch.set_default_dtype(torch.float64)
    try:
        after = lowered("sqrt", meta(3, dtype=torch.int64))
    finally:
        torch.set_default_dtype(torch.float32)
    assert (before.result.meta.dtype, after.result.meta.dtype) == (torch.float32, torch.float64)


def test_numbers_are_inputs_within_the_range_that_eager_accepts():
    update = lowered("add_.Tensor", meta(3), meta(3), alpha=-0.1)
    assert serves(update, 2, 5.0) and not serves(update, 2, 1e300)
    assert update.fragment.text() == lowered("add_.Tensor", meta(3), meta(3), alpha=-0.2).fragment.text()
    assert not serves(lowered("fill_.Scalar", meta(3, dtype=torch.int8), 1), 1, 300)
    assert not serves(lowered("clamp", meta(3), 0.5), 1, math.nan)
    assert not serves(lowered("native_dropout", meta(3), 0.5, True), 1, 1.5)


def test_a_general_power_never_serves_a_special_exponent():
    general = lowered("pow.Tensor_Scalar", meta(3), 2.2)
    assert serves(general, 1, 2.7) and not serves(general, 1, 2.0)
    assert "pow" not in lowered("pow.Tensor_Scalar", meta(3), 2.0).fragment.text()


def test_the_numbers_of_a_foreach_op_are_inputs():
    fragment = lowered("_foreach_addcdiv_.ScalarList", *[[meta(2), meta(3)]] * 3, [0.1, 0.2])
    assert fragment.variable_leaves == {6, 7}
    assert [leaf for leaf, _ in fragment.writes] == [0, 1]


def test_lowering_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    calls = [
        ("rand", [11]),
        ("randint", 5, [11]),
        ("normal_", meta(11)),
        ("native_dropout", meta(11), 0.5, True),
    ]
    assert all(lowered(*call).random_count in (12, 24) for call in calls)
    assert torch.equal(torch.get_rng_state(), state)


def test_lowering_works_under_other_modes():
    with (
        torch._subclasses.FakeTensorMode(),
        torch.autocast("cpu"),
        torch.inference_mode(),
        torch.device("meta"),
    ):
        product, traced = lowered("mm", meta(13, 3), meta(3, 2)), lowered("logit", meta(13, 3))
    assert (product.result.meta, traced.result.meta) == (meta(13, 2), meta(13, 3))


def test_an_unknown_fault_is_still_an_exception():
    assert "7" in str(describe_fault(10**6, 7))


def test_lowering_imports_nothing_heavy():
    program = """
import sys, torch
from wick._ops import TensorMeta, lower
x = TensorMeta(torch.float32, (4, 4), (4, 1))
assert lower(torch.ops.aten.addmm.default, (x, x, x), {}, variable_scalars=True)
assert not {"sympy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
