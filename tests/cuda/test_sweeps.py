"""PyTorch's operator samples and the random programs: a seeded slice, and marked slow, all of them."""

import random
import time

import pytest
import torch

import wick
from fuzz import judging, programs
from opinfo import checks
from opinfo.entries import OPERATORS, Limits
from wick._compile import fallback

pytestmark = pytest.mark.filterwarnings("ignore")

START = time.monotonic()
PROGRAMS = 1200  # Eager refuses some.
OTHER_DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
]
QUICK = {"addcdiv", "index_reduce.amax", "logsumexp", "remainder", "take_along_dim", 0, 1, 3, 4}


def cases():
    """Each entry in float32 and in one other dtype. They are shuffled, so that any first part is a sample."""
    chooser, found = random.Random(0), [(seed, check_program, (seed,)) for seed in range(PROGRAMS)]
    for entry in (entry for entry in OPERATORS if not entry.family):
        others = [dtype for dtype in OTHER_DTYPES if entry.supports(dtype)]
        for dtype in [torch.float32] * entry.supports(torch.float32) + chooser.sample(
            others, min(len(others), 1)
        ):
            found.append((entry.name, check_entry, (entry, dtype)))
    chooser.shuffle(found)
    for name, check, arguments in found:
        title = f"program-{name}" if check is check_program else f"entry-{name}-{arguments[1]}"
        yield pytest.param(check, arguments, id=title, marks=() if name in QUICK else pytest.mark.slow)


def check_entry(entry, dtype):
    record = checks.check(entry, dtype, "cuda", Limits(samples=3, variants=1), 0)
    assert record["failures"] == []
    assert entry.name not in QUICK or record["fallbacks"]["samples"] == []


def check_program(seed):
    program = programs.draw(seed, "cuda")
    try:
        assert judging.fault(program) is None, str(program)
    except judging.InvalidProgram:
        pytest.skip("eager refuses it")
    assert "graph on cuda" not in wick.metrics.fallbacks()


@pytest.mark.parametrize(("check", "arguments"), [*cases()])
def test_it_matches_eager(check, arguments, is_mock, monkeypatch, pytestconfig):
    if time.monotonic() - START > pytestconfig.getoption("--sweep-seconds"):
        pytest.skip("out of time")
    if (
        check is check_entry and not is_mock
    ):  # A bad sample could stop PyTorch's kernel, and with it the context.
        monkeypatch.setattr(
            fallback, "_counted", lambda name, *_, **__: pytest.skip(f"{name} is no native loop")
        )
    check(*arguments)
