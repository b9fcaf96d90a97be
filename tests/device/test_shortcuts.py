"""The transfers that run no Python."""

import sys

import pytest
import torch

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "row": lambda x: x[1],
    "column": lambda x: x[:, 1:2],
    "expanded": lambda x: x[0].expand(2, 4),
    "element": lambda x: x[2, 3],
    "negated": lambda x: torch._neg_view(x) if x.is_floating_point() else x,
}


def test_plain_transfers_run_no_python(device):
    x, calls = torch.randn(3, 4), []

    def there_and_back():
        moved = x.to(device).T * 2
        return moved.cpu(), moved[1, 2].item(), x.to(device.type).cpu()

    there_and_back()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        results = there_and_back()
    finally:
        sys.setprofile(None)
    assert [name for name in calls if name != "__del__"] == ["there_and_back"]
    torch.testing.assert_close(results, (x.T * 2, x[2, 1].item() * 2, x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_transfers_give_eagers_values_strides_and_types(device, dtype):
    x = torch.arange(-6, 6).reshape(3, 4).to(dtype)
    for view in VIEWS.values():
        expected = view(x).to("cpu", copy=True)
        uploaded = view(x).to(device)
        assert uploaded.stride() == expected.stride()
        for actual in (uploaded.cpu(), view(x.to(device)).cpu()):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
            actual.resize_(100)
    number = x.to(device)[0, 1].item()
    assert (number, type(number)) == (x[0, 1].item(), type(x[0, 1].item()))


def test_a_transfer_with_options_heeds_them(device):
    x = torch.randn(2, 3, 4, 5)
    for options in ({"dtype": torch.float64}, {"memory_format": torch.channels_last}):
        for actual in (x.to(device, **options).cpu(), x.to(device).to("cpu", **options)):
            torch.testing.assert_close(actual, x.to("cpu", **options), rtol=0, atol=0, check_stride=True)
    with pytest.raises(RuntimeError, match="invalid device"):
        x.to("wick:1")
