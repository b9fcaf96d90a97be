import pytest
import torch

import wick

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def planted(x):
    scale = (x.tanh() * 3).sum().item()
    return torch.linalg.inv(x * scale + 5).cos()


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
    assert line.startswith("return") and cause == "aten::linalg_inv_ex ran in PyTorch: Wick lacks this op"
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
