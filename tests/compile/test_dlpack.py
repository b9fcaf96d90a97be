"""The extension's own declarations of DLPack's structures agree with PyTorch's."""

import pytest
import torch

from wick import _function, _native, _ops


def identity(x):
    graph = _native.Graph()
    graph.output(graph.add(_native.OPS.index("input"), [], [_ops.dtype_code(x.dtype), *x.shape, *x.stride()]))
    return _function.of_graph(graph, 1, [None])


@pytest.mark.parametrize("dtype", _ops.TORCH_DTYPES)
def test_a_strided_tensor_is_read_and_a_new_one_made_and_released(dtype):
    x = torch.arange(60).view(3, 4, 5).to(dtype)[1:, ::2].permute(2, 0, 1)
    before = _native.pool_bytes_in_use()
    (result,) = identity(x)(x)
    assert result.dtype == dtype and torch.equal(result, x)
    del result
    assert _native.pool_bytes_in_use() == before


@pytest.mark.parametrize(
    "other",
    [torch.zeros(2, 3), torch.zeros(3), torch.zeros(3, 3).int(), torch.zeros(3, 3).cfloat(), 1.0, None],
)
def test_any_other_shape_or_type_is_refused(other):
    x = torch.rand(3, 3)
    run = identity(x)
    assert torch.equal(run(x)[0], x) and torch.equal(run(x.t())[0], x.t())
    with pytest.raises((ValueError, TypeError)):
        run(other)


def test_overlap_is_between_a_written_tensor_and_any_other():
    x = torch.zeros(10)
    assert _native.overlap((x[:5], 3, x[4:]), (False, False, True))
    assert not _native.overlap((x[:5], x[5:], x[6:], x[2:2]), (True, False, False, False))
