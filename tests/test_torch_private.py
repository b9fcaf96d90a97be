"""Each private PyTorch name in wick._torch_private still does what Wick needs of it."""

import torch

from wick import _torch_private as private


def test_op_overload_is_the_type_of_an_aten_op():
    assert isinstance(torch.ops.aten.add.Tensor, private.OpOverload)
