"""Backward passes. Gradients are compared with eager's in float64."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import wick
from compile_checks import assert_same_layout, compiled, counter, double, relative_error, strides_seen
from wick._compile import schedule
from wick._debug import profiler


def check_gradients(model, *inputs, bound=1e-5, through=None, fallbacks=None):
    exact = copy.deepcopy(model).double()
    exact_inputs = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    results = []
    for function, arguments in ((exact, exact_inputs), (through or compiled(model), inputs)):
        wick.metrics.reset()
        torch.manual_seed(1)
        output = function(*arguments)
        output.backward(torch.linspace(-1, 2, output.numel()).sin().view(output.shape).to(output.dtype))
        results.append(output)
    assert wick.metrics.fallbacks() == (fallbacks or {})
    assert relative_error(results[1], results[0]) < bound
    for actual, wanted in zip(
        [*model.parameters(), *inputs], [*exact.parameters(), *exact_inputs], strict=True
    ):
        assert (actual.grad is None) == (wanted.grad is None)
        if wanted.grad is not None:
            assert relative_error(actual.grad, wanted.grad) < bound
            assert_same_layout(actual.grad, wanted.grad)
        actual.grad = None
    assert_close(
        dict(model.named_buffers()), dict(exact.named_buffers()), check_dtype=False, rtol=1e-5, atol=1e-6
    )


def saved_bytes(function, *inputs):
    """What the forward pass keeps, besides its inputs and parameters."""
    kept = {}

    def pack(tensor):
        if tensor.grad_fn is not None or not tensor.requires_grad:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*inputs)
    return sum(kept.values())


def block(activation=nn.ReLU, channels=8):
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), activation()
    )


def images(batch=4, size=8):
    return torch.randn(batch, 8, size, size, requires_grad=True)


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


MODELS = {
    "convolutions": lambda: nn.Sequential(block(), nn.MaxPool2d(3, 2, 1), block(nn.ReLU6), block(nn.SiLU)),
    "residual": lambda: Apply(lambda x, a, b: (b(a(x)) + x).relu(), block(), block(nn.Identity)),
    "grouped and transposed": lambda: nn.Sequential(
        nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 6, 1, groups=2), nn.ConvTranspose2d(6, 4, 3, stride=2)
    ),
    "pooled classifier": lambda: nn.Sequential(
        block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 5)
    ),
    "channels last": lambda: nn.Sequential(block(), nn.AdaptiveAvgPool2d(1)).to(
        memory_format=torch.channels_last
    ),
    "other norms": lambda: nn.Sequential(
        nn.BatchNorm2d(8, affine=False, track_running_stats=False),
        nn.LayerNorm(8),
        nn.Tanh(),
        nn.GroupNorm(2, 8),
    ),
    "frozen layers": lambda: nn.Sequential(block().requires_grad_(False).eval(), block()),
    "checkpoints": lambda: Apply(
        lambda x, a, b: checkpoint(b, checkpoint(a, x, use_reentrant=False), use_reentrant=False),
        nn.Sequential(nn.Conv2d(8, 8, 1), nn.Dropout(0.5), nn.GELU(), nn.LayerNorm(8)),
        nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_come_from_one_program_each_way(name):
    check_gradients(MODELS[name](), images())
    assert counter("executions") == 2


def test_batch_sizes_that_change():
    model = MODELS["pooled classifier"]()
    steady = compiled(model, dynamic=True)
    for batch, size in ((4, 6), (3, 9)):
        check_gradients(model, images(batch, size), through=steady)


def test_a_parameter_that_is_not_contiguous():
    linear = nn.Linear(8, 5)
    linear.weight = nn.Parameter(torch.randn(8, 5).t())
    check_gradients(linear, images())


def test_ties_in_relu_and_max_pool():
    def function(x):
        return F.max_pool2d(x.relu(), 3, 2, 1).sum()

    x = torch.randint(-1, 2, (2, 8, 7, 7)).float().requires_grad_()
    assert torch.equal(*(torch.autograd.grad(run(x), x)[0] for run in (function, compiled(function))))


def test_a_fallback_in_the_backward_pass_gets_eagers_strides():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return double(*context.saved_tensors) * gradient

    strides_seen.clear()
    model = Apply(lambda x, conv: Square.apply(conv(x)), nn.Conv2d(8, 16, 3))
    check_gradients(model, images(), fallbacks={"wick_test::double": 1})
    assert strides_seen[0] == strides_seen[1]


def test_only_the_convolutions_results_are_saved():
    model, x = nn.Sequential(block(), block(nn.ReLU6), block(), nn.AvgPool2d(8)), images(16)
    assert 3 * x.nbytes < saved_bytes(compiled(model), x) < 3.1 * x.nbytes


def test_a_checkpoint_saves_nothing_of_its_inside():
    inside = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    assert saved_bytes(compiled(lambda x: checkpoint(inside, x, use_reentrant=False)), images()) == 0


def test_a_checkpoint_computes_attention_again():
    def inside(x):
        y = x.sin().contiguous()
        return F.scaled_dot_product_attention(y, y, y, is_causal=True).cos()

    function, x = compiled(lambda x: checkpoint(inside, x, use_reentrant=False)), images()
    assert saved_bytes(function, x) == 0
    assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (function, inside)))


def test_saved_tensors_are_released_by_the_backward_pass():
    function, x = compiled(block()), images()
    before = wick._native.pool_bytes_in_use()
    loss = function(x).sum()
    assert wick._native.pool_bytes_in_use() > before
    loss.backward()
    assert wick._native.pool_bytes_in_use() == before


def test_nothing_is_recomputed_from_an_input_that_may_change():
    def function(x, state, other):
        y = x.exp() + state
        state.add_(1)
        return y.square().sum() + (x + other).square().sum()

    x, state, other = torch.randn(64, 64, requires_grad=True), nn.Buffer(torch.randn(64)), torch.randn(64, 64)
    expected = torch.autograd.grad(function(x, state.clone(), other), x)
    loss = compiled(function)(x, state, other)
    other.zero_()
    assert_close(torch.autograd.grad(loss, x), expected)


class Exposed(nn.Module):
    """Each product's gradient needs a cheap function of a tensor that eager's backward pass never reads."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))
        self.table = nn.Parameter(torch.randn(64, 8))
        self.centre, self.attribute = nn.Buffer(torch.randn(8)), torch.randn(2, 8)

    def forward(self, x):
        hidden = (x @ self.weight).tanh()
        self.kept, mean = hidden.exp().sum(0), hidden.mean(0)
        result = checkpoint(torch.sigmoid, hidden, use_reentrant=False)
        shifts = (self.bias, self.table, self.centre, self.attribute[1], self.kept, mean, result)
        return sum(((hidden - shift) @ self.weight).sin().sum() for shift in shifts), mean, result


@pytest.mark.parametrize("counted", [False, True], ids=["through .data", "in place"])
def test_writes_before_the_backward_pass_act_as_in_eager(counted):
    original, x, gradients = Exposed(), torch.randn(64, 8), []
    for wrap in (lambda model: model, compiled):
        model = copy.deepcopy(original)
        loss, *results = wrap(model)(x)
        for tensor in (model.bias, model.table, model.centre, model.attribute, model.kept, *results):
            (tensor.detach() if counted else tensor.data).mul_(0.5)
        gradients.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert_close(*gradients, rtol=1e-3, atol=1e-2)


def test_nothing_is_recomputed_from_a_weight_that_a_fused_step_changes():
    def function(x, scale, weight):
        return ((x.exp() * scale).relu() @ weight).square().sum()

    gradients = []
    for run in (function, compiled(function)):
        torch.manual_seed(1)
        x, scale, weight = (nn.Parameter(torch.randn(shape)) for shape in ((64, 8), (8,), (8, 8)))
        loss = run(x, scale, weight)
        scale.grad = torch.ones(8)
        torch.optim.SGD([scale], lr=1, fused=True).step()
        gradients.append(torch.autograd.grad(loss, (x, scale, weight)))
    assert_close(*gradients, rtol=1e-3, atol=1e-2)


def test_retain_graph_and_accumulation():
    model, x = block(), images()
    function = compiled(lambda x: model(x).square().sum())
    function(x).backward()
    once = x.grad.clone()
    loss = function(x)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 3 * once)


def test_hooks_on_parameters_inputs_and_intermediates():
    def function(x, weight):
        y = x * weight
        y.register_hook(lambda gradient: gradient * 3)
        return y.sin().sum()

    gradients = []
    for run in (function, compiled(function, fullgraph=False)):
        torch.manual_seed(1)
        x, weight = torch.randn(2, 5, requires_grad=True).unbind()
        weight = nn.Parameter(weight.detach())
        weight.register_hook(torch.neg)
        gradients.append(torch.autograd.grad(run(x, weight), (x, weight)))
    assert_close(*gradients)


def test_a_checkpoint_around_a_compiled_function_replays_its_dropout():
    function, x = compiled(lambda x: F.dropout(x.exp(), 0.5).square()), images()
    y = checkpoint(function, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.parametrize(
    "loss",
    [lambda y: y.sgn().sum(), lambda y: torch.complex(y.detach(), y).conj().imag.sum(), lambda y: y[0, 0]],
)
def test_gradients_that_arrive_in_unusual_forms(loss):
    x = torch.randn(3, 4, requires_grad=True)
    assert_close(*(torch.autograd.grad(loss(run(x)), x) for run in (torch.sin, compiled(lambda x: x.sin()))))


def test_autocast_to_bfloat16():
    model, x = nn.Sequential(block(), block().eval(), nn.Flatten(), nn.Linear(512, 10)), images()
    gradients = []
    for run in (model, compiled(model)):
        with torch.autocast("cpu", torch.bfloat16):
            output = run(x)
        assert output.dtype == torch.bfloat16
        gradients.append(torch.autograd.grad(output.float().square().sum(), [*model.parameters()]))
    assert max(relative_error(a, b.double()) for b, a in zip(*gradients, strict=True)) < 2e-2
    assert wick.metrics.fallbacks() == {}


def test_double_backward_is_refused_by_pytorch():
    x = torch.randn(3, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)
    assert_close(gradient, x.cos())
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def test_a_gradient_penalty_through_torch_func():
    def penalty(x, weight):
        return torch.func.grad(lambda x: (x @ weight).tanh().sum())(x).square().sum()

    x, weight = torch.randn(4, 3), torch.randn(3, 5, requires_grad=True)
    assert_close(*(torch.autograd.grad(run(x, weight), weight) for run in (penalty, compiled(penalty))))
    assert wick.metrics.fallbacks() == {}


def test_a_backward_call_inside_a_compiled_function():
    def step(x):
        x.sin().sum().backward()
        return x.grad * 2

    x = torch.randn(3, requires_grad=True)
    assert_close(compiled(step, fullgraph=False)(x), 2 * x.cos())


def test_compiled_autograd():
    model, x = block(), images()
    expected = torch.autograd.grad(model(x).square().sum(), x)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda x: model(x).square().sum().backward(), fullgraph=False)(x)
    assert_close(x.grad, expected[0], rtol=1e-4, atol=1e-4)


def test_gradients_take_the_memory_of_saved_tensors_that_have_been_used(monkeypatch):
    monkeypatch.setattr(schedule, "_FEWEST_GAINED_BYTES", 1 << 20)
    layers = [layer for _ in range(12) for layer in (nn.Linear(512, 512, bias=False), nn.Tanh())]
    model, x = nn.Sequential(*layers), torch.randn(512, 512)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    loss, freed_after = compiled(model)(x).sum(), []
    for saved in loss.grad_fn.next_functions[0][0].saved_tensors:
        weakref.finalize(saved, lambda: freed_after.append(wick.metrics.counters()["executions"]))
    del saved
    gradients = torch.autograd.grad(loss, model.parameters())
    assert len(set(freed_after)) >= 3
    assert_close(gradients, expected, atol=1e-3, rtol=1e-4)


def test_frozen_weights_get_no_gradient_work(monkeypatch):
    monkeypatch.setattr(profiler, "_limits", lambda threads: profiler.Limits(1, 1))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(4)))
    model.requires_grad_(False)[1][0].weight.requires_grad_(True)
    with wick.profile(None) as profile:
        compiled(model)(torch.randn(8, 16)).sin().sum().backward()
    assert sum(kernel.name.count("matmul") for kernel in profile.kernels) == 4 + 2 + 1


@pytest.mark.parametrize(
    ("shape", "mode"), [((0, 7, 4), "nearest"), ((0, 7, 4), "linear"), ((0, 2, 4, 4), "bilinear")]
)
def test_an_empty_batch_is_resized(shape, mode):
    def resize(x):
        return torch.nn.functional.interpolate(x, scale_factor=2, mode=mode)

    x = torch.empty(shape, requires_grad=True)
    result = torch.compile(resize, backend="wick", dynamic=False)(x)
    assert (result.shape, torch.autograd.grad(result.sum(), x)[0].shape) == (resize(x).shape, shape)
