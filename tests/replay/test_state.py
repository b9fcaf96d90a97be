"""Python's state that a replayed body reads or changes."""

import collections
import copy
import functools
import gc
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import wick
from wick import _replay

SCALE = 1.0


class Slotted:
    __slots__ = ("scale",)


def global_case():
    global SCALE
    SCALE = 1.0
    return lambda x: x * SCALE, lambda: setattr(sys.modules[__name__], "SCALE", SCALE + 1)


def closure_case():
    op = torch.sin

    def change():
        nonlocal op
        op = torch.cos if op is torch.sin else torch.sin

    return lambda x: op(x), change


def class_case():
    class Base:
        scale = 2

    owner = type("Derived", (Base,), {})()
    return lambda x: x * owner.scale, lambda: setattr(Base, "scale", Base.scale + 1)


def method_case():
    class Layer(nn.Module):
        def forward(self, x):
            return x + 1

    layer = Layer()
    return layer, lambda: setattr(Layer, "forward", lambda self, x: x - 1)


def shadow_case():
    layer = nn.ReLU()
    return layer, lambda: setattr(layer, "forward", torch.neg)


def module_case():
    settings = types.ModuleType("settings")
    settings.mode = "sum"
    return lambda x: getattr(x, settings.mode)(), lambda: setattr(settings, "mode", "mean")


def reflection_case():
    owner = types.SimpleNamespace(**{f"scale{index}": 1 for index in range(2)})
    return lambda x: x * getattr(owner, f"scale{len(x) - 2}"), lambda: vars(owner).update({f"scale{1}": 5})


def slot_case():
    owner = Slotted()
    owner.scale = 0.0
    return lambda x: x * owner.scale, lambda: setattr(owner, "scale", -owner.scale)


def default_case():
    def helper(x, scales=[1]):  # noqa: B006
        return x * scales[0]

    return functools.partial(helper), lambda: helper.__defaults__[0].insert(0, 4)


def order_case():
    ops = collections.OrderedDict(first=torch.exp, second=torch.neg)
    return lambda x: functools.reduce(lambda x, op: op(x), ops.values(), x), lambda: ops.move_to_end(
        next(iter(ops))
    )


def set_case():
    flags, recent = set(), collections.deque([1], 1)
    return lambda x: x * recent[0] + ("on" in flags), lambda: recent.append(3) if flags else flags.add("on")


def layer_case():
    model = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU()).to(wick.device()).requires_grad_(False)
    changes = iter([lambda: model.append(nn.Tanh()), lambda: setattr(model[1], "negative_slope", 0.5)])
    return model, lambda: next(changes)()


def global_hook_case():
    layer, handles = nn.ReLU(), []

    def change():
        hook = nn.modules.module.register_module_forward_hook
        handles.pop().remove() if handles else handles.append(hook(lambda module, x, y: y + 1))

    return layer, change


def default_dtype_case():
    def change():
        torch.set_default_dtype(
            torch.float64 if torch.get_default_dtype() == torch.float32 else torch.float32
        )

    return lambda x: x + torch.ones(3, device=x.device) / 3, change


def threads_case():
    counts = iter([torch.get_num_threads(), torch.get_num_threads() + 1][::-1])
    return lambda x: x + 1, lambda: torch.set_num_threads(next(counts))


def precision_case():
    layer = nn.Linear(64, 64).to(wick.device()).requires_grad_(False)
    precisions = iter(["int8", "f32"])
    return lambda x: layer(x.repeat(22)[None, :64]), lambda: wick.set_precision(layer, next(precisions))


@pytest.mark.parametrize("case", [value for name, value in [*globals().items()] if name.endswith("_case")])
def test_a_change_to_what_the_body_reads_is_noticed(replays, case):
    def program(decorate):
        body, change = case()
        step = decorate(body)
        for call in range(21):
            if call in (7, 14):
                change()
            yield step(torch.randn(3).to(wick.device()).double().float())

    assert replays(program) >= 9


def test_what_the_body_does_to_objects_is_done_again(replays, ones):
    def program(decorate):
        class Meter:
            def __init__(self):
                self.count, self.decay, self.window, self.state = 0, 1.0, [ones(2), ones(2)], {"h": ones(2)}
                self.unread = []

            @decorate
            def update(self, x):
                self.count += 1
                self.decay *= 0.9
                self.window[:] = self.window[1], x * self.decay
                self.state = {"h": self.state["h"] / self.count + self.window[0]}
                self.is_dirty = True

        meter = Meter()
        for call in range(24):
            meter.unread.append(call)
            meter.is_dirty = False
            meter.update(ones(2) * call)
            yield vars(meter)

    assert replays(program) >= 15


def test_lists_that_the_body_only_appends_to_may_grow(replays):
    def program(decorate):
        losses, history, meter = [], collections.defaultdict(list), types.SimpleNamespace(rows=[], correct=0)

        @decorate
        def step(x, epoch):
            losses.append(x.sum().item())
            history["means"].append(x.mean())
            meter.rows.append({"epoch": epoch, "pair": (x.max().item(), "text")})
            meter.correct += (x > 0).sum().item()

        for call in range(24):
            step(torch.randn(30).to(wick.device()), call)
            if call == 15:
                losses.clear()
            yield losses, dict(history), vars(meter)

    assert replays(program) >= 16


def test_a_list_that_is_also_read_under_another_name_is_no_log(replays, ones):
    def program(decorate):
        same = log = []
        for body in (
            lambda x: log.append(1) or x * len(same),
            lambda x: [same.append(1), x * (len(log) // 10)],
        ):
            step = decorate(body)
            yield from (step(ones(2)) for _ in range(14))

    assert replays(program) == 0


def test_code_that_runs_for_the_first_time_keeps_plain_numbers(replays, ones):
    class Rare:
        def note(self, number):
            self.last, self.nested = number, [((number, 1), 2)]

    def program(decorate):
        rare = Rare()
        step = decorate(lambda x, rate: rare.note(rate * x.sum().item()) if rate > 7 else x * rate)
        yield from ((step(ones(2), float(call)), vars(rare)) for call in range(14))

    assert replays(program) >= 4


def test_gradients_accumulate_and_tensors_may_be_swapped_or_marked(replays, ones):
    def program(decorate):
        weight = nn.Parameter(ones(3))

        @decorate
        def step(x):
            (x.requires_grad_() * weight).square().sum().backward()
            weight.data = weight.data - 0.01 * weight.grad

        for call in range(16):
            weight.grad = None if call % 2 else weight.grad
            step(x := ones(3) * call)
            yield weight, weight.grad, x.grad, x.requires_grad

    assert replays(program) >= 8


@pytest.mark.parametrize("hold", [lambda g: g, torch.detach, lambda g: g[1:], lambda g: g.untyped_storage()])
def test_a_gradient_that_the_program_holds_keeps_its_values(replays, ones, hold):
    def program(decorate):
        weight, held = nn.Parameter(ones(3)), []

        @decorate
        def step(x):
            weight.grad = None
            (weight * x).sum().backward()

        for call in range(10):
            step(ones(3) * call)
            held.append(hold(weight.grad))
        yield [each.cpu().tolist() for each in held]

    assert replays(program) >= 5


def test_a_copy_of_a_model_has_its_own_recording_and_none_keeps_it_alive(ones):
    class Model(nn.Linear):
        @wick.replay
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    first = Model(2, 1).to(wick.device())
    second = copy.deepcopy(first)
    nn.init.zeros_(second.weight)
    for _ in range(6):
        results = first(ones(2)), second(ones(2))
    assert wick.metrics.counters()["replays"] >= 4
    torch.testing.assert_close(results, (first.weight.sum(1) + first.bias, second.bias))
    references = weakref.ref(first), weakref.ref(first.weight)
    del first
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_replayed_functions_may_call_each_other(replays, ones):
    def program(decorate):
        inner = decorate(lambda x: x * 2)
        outer = decorate(lambda x: inner(x) + 1)
        yield from ((inner(ones(2) * call), outer(ones(2) * call)) for call in range(8))

    assert replays(program) >= 8


def test_the_number_of_recordings_is_bounded(monkeypatch, ones):
    monkeypatch.setattr(_replay, "MOST_RECORDINGS", 2)
    step = wick.replay(lambda x: x + 1)
    for size in (1, 2, 3):
        for _ in range(6):
            step(ones(size))
    for size, is_kept in ((3, True), (2, True), (1, False)):
        wick.metrics.reset()
        step(ones(size))
        assert wick.metrics.counters()["replays"] == is_kept


def test_threads_share_a_function(ones):
    step, results = wick.replay(lambda total, x, scale: total.add_(x * scale).sum()), {}

    def work(number):
        total = ones(2) * 0
        for call in range(100):
            last = step(total, ones(2) * number, float(call))
        results[number] = last.item()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: 9900 * number for number in range(3)}
    assert wick.metrics.counters()["replays"] > 100
