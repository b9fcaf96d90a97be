import re
import runpy
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import wick
from wick import _native
from wick._debug import check, device
from wick._ops import ir, registry


@pytest.fixture(params=["compile", "device"])
def checked(request, monkeypatch, tmp_path, fresh_dynamo):
    """Makes a function into one that runs as under WICK_CHECK=1."""
    wick.device()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if request.param == "compile":
        monkeypatch.setenv("WICK_CHECK", "1")
        yield lambda function, x: torch.compile(function, backend="wick")(x)
        return

    def on_device(function, x):
        return (function.to(wick.device()) if isinstance(function, nn.Module) else function)(
            x.to(wick.device())
        )

    with device.watching_ops(check.device_call):
        yield on_device


@pytest.fixture
def faulty_erf(monkeypatch):
    rule = registry.rule_for(torch.ops.aten.erf.default)
    monkeypatch.setitem(registry._rules, "aten::erf", registry.Rule(lambda x: ir.tanh(x), rule.probe))
    _native.forget_lowered_calls()
    yield
    _native.forget_lowered_calls()


def test_a_sound_training_step_passes(checked):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten()
    )
    checked(model, torch.randn(3, 2, 6, 6)).square().mean().backward()
    assert model[1].num_batches_tracked.item() == 1
    assert model[0].weight.grad.abs().sum().item() > 0


@pytest.mark.usefixtures("faulty_erf")
def test_the_first_wrong_op_is_named_with_a_script_that_shows_it(checked):
    def function(x):
        hidden = x.exp().log()
        return hidden.erf().sin()

    line = function.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=f"test_check.py:{line}, aten::erf differs from eager") as raised:
        checked(function, torch.randn(5, 3))
    script = re.search(r"\S+reproduce.py", str(raised.value))[0]
    assert len(Path(script).read_text().splitlines()) < 25
    with pytest.raises((AssertionError, RuntimeError), match="not close|differs from eager"):
        runpy.run_path(script)
