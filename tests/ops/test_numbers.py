"""On the device, a fragment lowered for one Python number goes on to serve others."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wick

FLOATS = (0.3, 2.0, 1.0, 0.0, -1.5, 0.5, 7e4, 1e39, math.inf, math.nan, 2.5, 2.0, 1.0)
INTEGERS = (5, 1, 2, 0, -1, -3, 255, 256, 300, 2**40, 3, 1)

USES = {
    "add": lambda x, n: x + n,
    "alpha": lambda x, n: x.sub(x.flip(0), alpha=n),
    "divide": lambda x, n: x / n,
    "remainder": lambda x, n: x % n,
    "power": lambda x, n: x**n,
    "compare": lambda x, n: x < n,
    "clamp": lambda x, n: x.clamp(max=n),
    "fill": lambda x, n: x.clone().fill_(n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
    "threshold": lambda x, n: F.threshold(x, 1, n),
    "pad": lambda x, n: torch.constant_pad_nd(x, (1, 0), n),
    "foreach": lambda x, n: torch._foreach_add([x], [x], alpha=n)[0],
}


def outcome(use, x, number):
    try:
        return use(x, number).cpu()
    except (RuntimeError, TypeError) as error:
        return type(error)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize("name", USES)
def test_each_number_gives_eagers_result_or_error(name, dtype):
    x = torch.tensor([1, 2, 3, 7], dtype=dtype)
    moved = x.to(wick.device())
    for number in (*FLOATS, *INTEGERS):
        actual, expected = outcome(USES[name], moved, number), outcome(USES[name], x, number)
        if isinstance(expected, type) or isinstance(actual, type):
            assert actual is expected, number
        else:
            assert_close(actual, expected, equal_nan=True, msg=f"{number}: {actual} is not {expected}")


@pytest.mark.parametrize("use", [*USES.values(), lambda x, n: torch.arange(n, n + 3, device=x.device)])
def test_a_changing_number_compiles_nothing(use):
    x = torch.ones(5, device=wick.device())
    use(x, 3.25).cpu()
    use(x, 3.5).cpu()
    wick.metrics.reset()
    for step in range(4, 10):
        use(x, step + 0.5).cpu()
    assert (wick.metrics.counters().get("compiles", 0), wick.metrics.fallbacks()) == (0, {})
