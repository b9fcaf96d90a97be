"""Each private PyTorch name in wick._torch_private still does what Wick needs of it."""

import torch

from wick import _torch_private as private


def test_op_overload_is_the_type_of_an_aten_op():
    assert isinstance(torch.ops.aten.add.Tensor, private.OpOverload)


def test_schema_of_lists_an_ops_arguments():
    arguments = private.schema_of(torch.ops.aten.add.out).arguments
    assert [(a.name, a.is_out) for a in arguments[-2:]] == [("alpha", False), ("out", True)]


def test_plain_dispatch_sets_modes_and_autocast_aside():
    with torch._subclasses.FakeTensorMode(), torch.autocast("cpu"), torch.inference_mode():
        with private.plain_dispatch():
            product = torch.ones(2, 2) @ torch.ones(2, 2)
        assert type(torch.ones(1)) is not torch.Tensor
    assert (type(product), product.dtype, product.is_inference()) == (torch.Tensor, torch.float32, False)


def test_a_decomposition_runs_on_placeholders_under_interception():
    seen = []

    def handler(op, args, kwargs):
        seen.append(op.name())
        return private.placeholder_tensor(torch.float32, (2, 3), (1, 2))

    x = private.placeholder_tensor(torch.float32, (2, 3), (1, 2))
    with private.intercepted(handler):
        private.decomposition_of(torch.ops.aten.sigmoid_backward.default)(x, x)
        y = private.decomposition_of(torch.ops.prims.sin.default)(x)
    assert (seen[0], seen[-1], y.stride()) == ("aten::rsub.Scalar", "aten::sin", (1, 2))
    assert torch.ones(2).sum().item() == 2
