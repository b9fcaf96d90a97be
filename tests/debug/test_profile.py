from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import wick
from wick._debug import profiler
from wick._debug.times import Times

HOSTILE = "<img src=x onerror=alert(1)>"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(48, 96), nn.LayerNorm(96)
        self.add_module(HOSTILE, nn.Linear(96, 8))

    def forward(self, x):
        hidden = self.norm(self.first(x).relu())  # </td><script>alert(2)</script>
        return getattr(self, HOSTILE)(hidden)


@pytest.fixture(autouse=True)
def known_limits(monkeypatch):
    monkeypatch.setattr(profiler, "_limits", lambda threads: profiler.Limits(100e9, 10e9))


@pytest.fixture(params=["compile", "device"])
def call(request, fresh_dynamo):
    model, x = Model().requires_grad_(False), torch.randn(32, 48)
    if request.param == "device":
        model, x = model.to(wick.device()), x.to(wick.device())
    else:
        model = torch.compile(model, backend="wick")
    return lambda: model(x).cpu()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_kernels_are_timed_and_traced_to_their_lines(call, tmp_path, capsys):
    expected = call()
    with wick.profile(tmp_path / "page.html") as profile:
        assert all(torch.equal(call(), expected) for _ in range(3))
    (first,) = (kernel for kernel in profile.kernels if kernel.source.module == "first")
    assert first.name.startswith("matmul+bias+clamp")
    assert (first.calls, first.flops) == (3, 2 * 32 * 48 * 96)
    assert first.bytes == 4 * (32 * 48 + 48 * 96 + 96 + 32 * 96)
    assert first.seconds > 0 and first.source.code.startswith("hidden =")
    assert any(kernel.source.module == "norm" for kernel in profile.kernels)
    assert "GFLOP/s" in capsys.readouterr().out

    page = Page((tmp_path / "page.html").read_text())
    assert "svg" in page.tags and not page.tags & {"script", "img", "link"}
    assert all(words in page.text for words in ("<script>alert(2)", "Timeline", "Fused graph", "Memory plan"))


def test_kernels_show_in_torch_profiler(call):
    call()
    wick.metrics.reset()
    with torch.profiler.profile() as profile:
        call()
    assert [event.name for event in profile.events()].count("wick::matmul") == 2
    assert wick.metrics.counters()["compiles"] == 0


def test_misuse_is_named_and_leaves_profiling_usable(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"), wick.profile(tmp_path / "absent" / "page.html"):
        pass
    with pytest.raises(RuntimeError, match="open already"), wick.profile(None), wick.profile(None):
        pass
    with wick.profile(tmp_path / "empty.html") as profile:
        pass
    assert "No kernel ran" in str(profile)


@pytest.mark.parametrize(
    ("rows", "options", "present", "absent"),
    [
        (512, {}, "freeze", "weights="),
        (512, {"freeze": True}, "precision=", "freeze"),
        (1, {}, "weights=", "precision="),
    ],
)
def test_the_advice_follows_what_limits_the_products(fresh_dynamo, rows, options, present, absent):
    model = torch.compile(nn.Linear(2048, 2048).requires_grad_(False), backend="wick", options=options)
    x = torch.randn(rows, 2048)
    model(x)
    with wick.profile(None) as profile:
        model(x), model(x)
    assert 0 < profile.times.kernels <= profile.times.total
    profile.times = Times(total=sum(kernel.seconds for kernel in profile.kernels))  # as on an idle machine
    advice = " ".join(piece.text for piece in profile.advice)
    assert present in advice and absent not in advice
