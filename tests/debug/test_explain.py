import time

import pytest
import torch

import wick

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def planted(x):
    scale = (x.tanh() * 3).sum().item()
    return torch.linalg.matrix_exp(x * scale / 99).cos()


def seen(explanation, kind):
    return [(event.source.code, event.cause) for event in explanation.events if event.kind == kind]


@pytest.mark.parametrize("front_end", ["compile", "device"])
def test_a_read_and_a_fallback_are_found_at_their_lines(front_end):
    x = torch.randn(3, 3)
    if front_end == "device":
        explanation = wick.explain(planted, x.to(wick.device()))
    else:
        explanation = wick.explain(torch.compile(planted, backend="wick"), x)
    torch.testing.assert_close(explanation.result.cpu(), planted(x))
    line, cause = seen(explanation, "barrier")[0]
    assert line.startswith("scale =") and "item" in cause
    line, cause = seen(explanation, "fallback")[0]
    assert line.startswith("return") and cause == "aten::linalg_matrix_exp ran in PyTorch: Wick lacks this op"
    assert f"test_explain.py:{planted.__code__.co_firstlineno + 1}  scale =" in str(explanation)


@pytest.mark.parametrize("front_end", ["compile", "device"])
def test_a_recompile_says_what_changed(front_end):
    def scaled(weight, bias, x):
        return (weight.exp() + bias) * x.erf()

    device = wick.device() if front_end == "device" else "cpu"
    function = scaled if front_end == "device" else torch.compile(scaled, backend="wick")

    def arguments(rows):
        return [torch.randn(shape).to(device) for shape in ((7,), (7,), (rows, 7))]

    function(*arguments(128)).cpu()
    assert seen(wick.explain(function, *arguments(128)), "compile") == []
    for before, rows in ((128, 131), (131, 5)):
        ((_, cause),) = seen(wick.explain(function, *arguments(rows)), "compile")
        assert cause.startswith("input ") and cause.endswith(f": {before} → {rows} rows")


def test_an_error_passes_through_and_ends_the_listening():
    with pytest.raises(ZeroDivisionError):
        wick.explain(lambda: 1 / 0)
    assert wick._reports.events.listeners == []
    with pytest.raises(TypeError, match="takes a function"):
        wick.explain(torch.ones(1))


@pytest.mark.parametrize(
    ("x", "reason"),
    [(torch.ones(2, dtype=torch.uint16), "lacks torch.uint16"), (torch.ones([2] * 9), "more than 8 dim")],
)
def test_a_fallback_names_what_is_wrong_with_its_tensor(x, reason):
    ((_, cause),) = seen(wick.explain(torch.exp, x.to(wick.device())), "fallback")
    assert reason in cause


def test_one_read_is_one_barrier_however_many_programs_it_runs():
    layers = [torch.nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0) for _ in range(6)]
    model = torch.nn.Sequential(*layers).requires_grad_(False).to(wick.device())
    for length in 2, 3, 4, 5:  # from the third size on, each layer is a program
        x = torch.randn(length, 2, 8).to(wick.device())
        wick.sync()
        wick.metrics.reset()
        explanation = wick.explain(lambda x: model(x).cpu(), x)
    assert wick.metrics.counters()["executions"] > 1
    assert len(seen(explanation, "barrier")) == 1
    assert len(seen(wick.explain(lambda: (x.sum().item(), x.amax().item())), "barrier")) == 2


@torch.library.custom_op("test_explain::slow", mutates_args=(), device_types="cpu")
def slow(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.2)
    return x.clone()


slow.register_fake(torch.empty_like)


@pytest.mark.parametrize("front_end", ["compile", "device"])
def test_a_slow_fallback_gets_its_time_and_the_first_advice(front_end):
    def step(x):
        return slow(x.exp()).sin().cpu()

    x = torch.randn(5).to(wick.device() if front_end == "device" else "cpu")
    function = step if front_end == "device" else torch.compile(step, backend="wick")
    function(x)
    explanation = wick.explain(function, x)
    assert 0.2 <= explanation.times.fallbacks["test_explain::slow"] <= explanation.times.total
    assert "test_explain::slow" in explanation.advice[0].text
    assert explanation.times.eager == {} and str(explanation).endswith(str(explanation.advice[-1]))


def test_time_in_python_leads_to_replay():
    def step(x):
        time.sleep(0.2)
        return (x + 1).cpu()

    explanation = wick.explain(step, torch.ones(3).to(wick.device()))
    assert explanation.times.python > 0.19 and "wick.replay" in explanation.advice[0].text


def test_a_layer_that_dynamo_leaves_to_eager_is_named():
    layer = torch.compiler.disable(torch.nn.Linear(8, 8))
    function = torch.compile(lambda x: layer(x.sin()).cos(), backend="wick")
    x = torch.randn(2, 8)
    assert "tracing" in wick.explain(function, x).advice[0].text
    explanation = wick.explain(function, x)
    assert [*explanation.times.eager] == ["aten::linear"] and "Ran in eager" in str(explanation)
