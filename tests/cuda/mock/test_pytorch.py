"""PyTorch runs on the mock as on a GPU."""

import copy
import multiprocessing
from ctypes import c_void_p

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from cuda.mock import driver
from cuda.mock.calls import function, launch

INCREMENT = "ld.global.b32 %r2, [%rd1]; add.rn.f32 %r2, %r2, 0f3F800000; st.global.b32 [%rd1], %r2;"


def increment(kernel, tensor):
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    launch(kernel, c_void_p(tensor.data_ptr()), threads=tensor.numel(), stream=stream)


@pytest.fixture
def kernel():
    torch.cuda.synchronize(0)  # Binds the context.
    return function(INCREMENT)


def conv_net():
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=4)]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 5)), torch.randn(6, 3, 8, 8)


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(9, 16), block, nn.Flatten(), nn.Linear(64, 5)), torch.randint(9, (6, 4))


@pytest.mark.parametrize("make", [conv_net, transformer])
def test_compiled_training_gives_the_cpus_results(make):
    def train(model, forward, x, labels):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(forward(x), labels).backward()
            optimizer.step()
        return model.state_dict()

    (model, x), labels = make(), torch.randint(5, (6,))
    on_gpu = copy.deepcopy(model).cuda()
    trained = train(
        on_gpu, torch.compile(on_gpu, backend="aot_eager", fullgraph=True), x.cuda(), labels.cuda()
    )
    assert all(tensor.is_cuda for tensor in trained.values())
    assert_close(trained, train(model, model, x, labels), check_device=False)


@pytest.mark.parametrize("dtype, op", [(torch.float32, "Efficient"), (torch.float16, "Flash")])
def test_fused_attention_and_its_gradients(dtype, op):
    def attend(*inputs):
        inputs = [tensor.requires_grad_() for tensor in inputs]
        output = F.scaled_dot_product_attention(*inputs, is_causal=True)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    inputs = torch.randn(3, 2, 2, 5, 8).to(dtype)
    results = attend(*inputs.cuda())
    assert op in results[0].grad_fn.name()
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    assert_close([r.cpu().float() for r in results], attend(*inputs.float()), atol=tolerance, rtol=tolerance)


def test_cudnn_can_be_enabled_for_its_layouts(enable_cudnn):
    def step(model, x):
        features = model[:2](x.contiguous(memory_format=torch.channels_last))
        return features, torch.autograd.grad(model[2:](features).square().sum(), [*model.parameters()])

    enable_cudnn(True)
    model, x = conv_net()
    results = step(copy.deepcopy(model).cuda(), x.cuda())
    assert "Cudnn" in results[0].grad_fn.name()
    assert results[0].is_contiguous(memory_format=torch.channels_last)
    assert_close(results, step(model, x), check_device=False)


def test_halves_have_a_gpus_dtypes():
    x = torch.randn(3, 8).half()
    output, mean, _ = torch.native_layer_norm(x.cuda(), [8], None, None, 1e-5)
    assert output.dtype == torch.float16
    assert_close(mean.cpu(), x.float().mean(-1, keepdim=True))
    assert_close(x.cuda().softmax(-1, dtype=torch.float32).cpu(), x.float().softmax(-1))
    with torch.autocast("cuda"):
        assert (x.float().cuda() @ x.float().cuda().T).dtype == torch.float16


@pytest.mark.parametrize(
    "op",
    [
        F.logsigmoid,
        lambda x: F.rms_norm(x, [4], x[0]),
        lambda x: F.batch_norm(x, x[0].detach(), x[1].detach().abs(), x[2]),
        lambda x: F.embedding_bag(torch.tensor([[0, 2], [2, 2]], device=x.device), x),
    ],
)
def test_ops_that_save_other_tensors_on_a_gpu(op):
    def with_gradient(x):
        y = op(x.requires_grad_())
        return y, torch.autograd.grad(y.sin().sum(), x)

    x = torch.randn(3, 4)
    assert_close(with_gradient(x.cuda()), with_gradient(x), check_device=False)


def test_ops_that_write_resize_or_depend_on_values():
    def program(x):
        x.T[1].remainder_(0.5)
        out = torch.add(x, 1, out=x.new_empty(0))
        return x, out, x[x > 0], x.T.to(torch.int16), x[torch.tensor([2, 0])], x.sort().indices, 2**x

    x = torch.randn(3, 4)
    assert_close(program(x.cuda()), program(x), check_device=False, check_stride=True)


def test_tensors_stay_on_their_device():
    x = torch.ones(2, device="cuda:1")
    assert (x * torch.tensor(2.0)).device == x.device
    assert x.to("cuda:0").tolist() == [1, 1]
    for other in [torch.ones(2), torch.ones(2, device="cuda:0")]:
        with pytest.raises(RuntimeError, match="same device"):
            x + other


def test_a_kernel_is_ordered_with_its_stream_alone(kernel):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        increment(kernel, x)
    assert x.sum().item() == 0
    torch.cuda.current_stream().wait_stream(side)
    assert x.sum().item() == 4


def test_a_copy_to_pinned_memory_needs_a_wait():
    pinned = torch.zeros(2).pin_memory().copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert pinned.tolist() == [0, 0]
    torch.cuda.synchronize()
    assert pinned.tolist() == [1, 1]


def test_a_graph_replays_ops_and_kernels_on_new_data(kernel):
    x, steps = torch.zeros(4, device="cuda"), torch.zeros((), device="cuda")
    graph, before = torch.cuda.CUDAGraph(), driver.counts()
    with torch.cuda.graph(graph):
        y = x * 2
        increment(kernel, y)
        y = y.square().cumsum(0)
        steps += 1
    for data in torch.randn(3, 4):
        x.copy_(data)
        graph.replay()
        assert_close(y.cpu(), (data * 2 + 1).square().cumsum(0))
    assert steps.item() == 3
    counts = driver.counts() - before
    assert (counts.launches, counts.graph_launches) == (1, 3)


def test_a_captured_backward_pass_replays():
    (model, x), graph = conv_net(), torch.cuda.CUDAGraph()
    on_gpu, static = copy.deepcopy(model).cuda(), torch.zeros_like(x, device="cuda")
    with torch.cuda.graph(graph):
        grads = torch.autograd.grad(on_gpu(static).square().sum(), [*on_gpu.parameters()])
    static.copy_(x)
    graph.replay()
    assert_close(
        grads, torch.autograd.grad(model(x).square().sum(), [*model.parameters()]), check_device=False
    )


def test_random_values_follow_the_seed_in_replays_too():
    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = F.dropout(x) + torch.rand_like(x)

    def replayed():
        graph.replay()
        return captured.tolist()

    def draws(draw, seed):
        torch.manual_seed(seed)
        return draw(), draw()

    first, second = draws(replayed, 1)
    assert first != second
    assert draws(lambda: (F.dropout(x) + torch.rand_like(x)).tolist(), 1) == (first, second)
    assert draws(replayed, 1) == (first, second) != draws(replayed, 2)


@pytest.mark.parametrize("fetch", [lambda x: x.sum().item(), torch.nonzero])
def test_a_capture_cannot_fetch_a_value(fetch):
    def capture():
        with pytest.raises(RuntimeError, match="during capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
                fetch(x)
            x.neg()

    # A failed capture leaves PyTorch on the capture's stream, so it happens in a forked process.
    x = torch.ones(2, device="cuda")
    child = multiprocessing.get_context("fork").Process(target=capture)
    child.start()
    child.join()
    assert child.exitcode == 0
