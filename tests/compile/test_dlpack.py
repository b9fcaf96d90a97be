"""The extension's own declarations of DLPack's structures agree with PyTorch's."""

import pytest
import torch

from wick import _native, _ops


def identity(x):
    graph = _native.Graph()
    graph.output(graph.add(_native.OPS.index("input"), [], [_ops.dtype_code(x.dtype), *x.shape, *x.stride()]))
    return _native.Executable(_native.Signature((x,), (None,), (False,)), graph, (), _ops.describe_fault)


@pytest.mark.parametrize("dtype", _ops.TORCH_DTYPES)
def test_a_strided_tensor_is_read_and_a_new_one_made_and_released(dtype):
    x = torch.arange(60).view(3, 4, 5).to(dtype)[1:, ::2].permute(2, 0, 1)
    before = _native.pool_bytes_in_use()
    (result,) = identity(x)((x,))
    assert result.dtype == dtype and torch.equal(result, x)
    del result
    assert _native.pool_bytes_in_use() == before


def test_any_difference_in_metadata_is_a_mismatch():
    x = torch.zeros(3, 3)
    run = identity(x)
    assert [run((other,)) for other in (x.t(), x[:2], x[0], x.int(), x.cfloat(), 1.0, None)] == [None] * 7


def test_overlap_is_between_a_written_tensor_and_any_other():
    x = torch.zeros(10)
    assert _native.overlap((x[:5], 3, x[4:]), (False, False, True))
    assert not _native.overlap((x[:5], x[5:], x[6:], x[2:2]), (True, False, False, False))
