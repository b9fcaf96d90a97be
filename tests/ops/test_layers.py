import math

import pytest
import torch
import torch.nn.functional as F

from agreement import agree, agree_exactly, channels_last, randn

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def variables(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]


def test_matrix_products(run):
    cases = [
        lambda a, b, c: (a @ b, a[0] @ b[0], a[0] @ b[0, :, 0], a[0, 0] @ b[0, :, 0], F.linear(a, b[0].T, c)),
        lambda a, b, c: (c.baddbmm(a, b, beta=0.5, alpha=2), c.addbmm(a, b), c.addmv(b[0].T, a[0, 0])),
        lambda a, b, c: a.double() @ b.double(),
    ]
    agree(run, cases, *variables((2, 5, 7), (2, 7, 3), (3,)), **LOOSE)


def test_a_zero_beta_hides_nan(run):
    agree(run, [lambda c, a: c.addmm(a, a, beta=0)], torch.full((2, 2), math.nan), randn(2, 2))


def test_convolutions(run):
    cases = [
        lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1),
        lambda x, w, b: F.conv2d(channels_last(x), w[:, :2], padding=(2, 0), dilation=(2, 1), groups=2),
        lambda x, w, b: F.conv2d(x, w[:, :1], b, groups=4),
        lambda x, w, b: F.conv_transpose2d(x, w, b, stride=(2, 3), padding=1, output_padding=(1, 0)),
        lambda x, w, b: F.conv1d(x[:, :, 0], w[:, :, 0], b, stride=2, padding=2),
        lambda x, w, b: F.conv_transpose1d(x[:, :, 0], w[:, :2, 0], b, stride=2, groups=2),
    ]
    agree(run, cases, *variables((2, 4, 9, 8), (4, 4, 3, 2), (4,)), **LOOSE)


def test_bfloat16_products_round_once(run):
    cases = [lambda x, w: F.conv2d(x, w), lambda x, w: x[0, 0] @ x[1, 0].T]
    agree(run, cases, *variables((2, 4, 6, 5), (3, 4, 3, 3), dtype=torch.bfloat16), rtol=2e-2, atol=5e-2)


def test_pooling(run):
    cases = [
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        lambda x: F.max_pool2d(x[0], (2, 3), dilation=(2, 1), ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: (F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool1d(x[0], 3), F.max_pool1d(x[0], 2)),
        lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (4, 3), (11, 5))],
        lambda x: F.adaptive_max_pool2d(x, (3, 2)),
    ]
    agree(run, cases, *variables((2, 3, 9, 8)))


def test_max_pool_gradient_with_ties_and_nan(run):
    x = randn(2, 9, 8, 8).round().relu()
    x[0, 0, 2:4, 3] = math.nan
    x[1, 1] = -math.inf
    agree_exactly(run, [lambda x: F.max_pool2d(x, 2, return_indices=True)], x.requires_grad_())
    agree(run, [lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)], x)


def test_normalisation(run):
    def batch_norm(x, w, b, training):
        mean, variance = w.detach() * 2, b.detach().exp()
        return F.batch_norm(x, mean, variance, w, b, training, momentum=0.3), mean, variance

    cases = [
        lambda x, w, b: batch_norm(x, w, b, training=True),
        lambda x, w, b: batch_norm(x, w, b, training=False),
        lambda x, w, b: F.batch_norm(x[:, :, 0, 0], None, None, training=True),
        lambda x, w, b: torch._weight_norm(x, w[:4].view(4, 1, 1, 1)),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        lambda x, w, b: (F.layer_norm(x, (6,), w, b), F.layer_norm(x, (5, 6)), F.rms_norm(x, (6,), w)),
        lambda x, w, b: (F.group_norm(x, 2, w, b), F.group_norm(channels_last(x), 3)),
    ]
    agree(run, cases, *variables((4, 6, 5, 6), (6,), (6,)), **LOOSE)


def test_batch_statistics_survive_a_large_mean(run):
    def variance(x):
        running = x.new_zeros(2, 3).unbind()
        F.batch_norm(x, *running, training=True, momentum=1.0)
        return running[1] * 1

    x = randn(50, 3, 40) + 1e4
    torch.testing.assert_close(run(variance, x), x.double().var((0, 2)).float())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_losses(run, reduction):
    options = {"reduction": reduction}
    cases = [
        lambda x, y, label: F.cross_entropy(x, label, y[0, :, 0].detach().abs(), ignore_index=1, **options),
        lambda x, y, label: F.cross_entropy(x[..., 0], label[:, 0], label_smoothing=0.1, **options),
        lambda x, y, label: F.nll_loss(x[0, :, 0], label[0, 0], **options),
        lambda x, y, label: (F.mse_loss(x, y * 2, **options), F.l1_loss(x, y * 2, **options)),
        lambda x, y, label: (F.smooth_l1_loss(x, -y, beta=0.5, **options), F.huber_loss(x, -y, **options)),
        lambda x, y, label: F.binary_cross_entropy(x.sigmoid(), (y > 1).float(), **options),
        lambda x, y, label: F.binary_cross_entropy_with_logits(x, (y > 1).float(), **options),
        lambda x, y, label: F.kl_div(x, y.detach().relu(), reduction="sum"),
    ]
    agree(run, cases, *variables((4, 3, 2), (4, 3, 2)), torch.tensor([[0, 1], [2, 2], [1, 0], [2, 1]]))


def test_a_loss_over_no_labels(run):
    agree(run, [F.cross_entropy], *variables((2, 3)), torch.tensor([-100, -100]))


@pytest.mark.parametrize("norm_first", [False, True])
def test_whole_transformer_layers(run, norm_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    weights = [randn(*weight.shape) / 2 for weight in layer.parameters()]

    def encode(x, mask, *weights):
        attention, feed_forward, norms = weights[:4], weights[4:8], weights[8:]
        options = (not norm_first, norm_first, 1e-5)
        return torch._transformer_encoder_layer_fwd(
            x, 8, 2, *attention, *options, *norms, *feed_forward, mask, 1
        )

    def attend(x, mask, *weights):
        return torch._native_multi_head_attention(x, -x, x * 2, 8, 2, *weights[:4])

    agree(
        run,
        [encode, attend],
        randn(3, 5, 8),
        torch.arange(5) > torch.tensor([[4], [2], [0]]),
        *weights,
        **LOOSE,
    )


def test_batch_norm_of_one_image_whose_gradient_comes_through_a_transposition(run):
    """Eager misreads that gradient, so this is checked against a plain sum."""

    def bias_gradient(x, factors):
        def loss(bias):
            y = F.batch_norm(x, None, None, torch.ones_like(bias), bias, training=True)
            return (y.flatten(2).transpose(1, 2) * factors).sum()

        return torch.func.grad(loss)(x.new_zeros(8))

    factors = torch.randn(1, 25, 8)
    torch.testing.assert_close(run(bias_gradient, torch.randn(1, 8, 5, 5), factors), factors.sum((0, 1)))


def test_group_norm_is_accurate_far_from_zero(on_device):
    x = channels_last(randn(2, 6, 9, 8) + 1000)
    x[1, :3] = 123.4
    actual, exact = on_device(lambda x: F.group_norm(x, 2), x), F.group_norm(x.double().contiguous(), 2)
    torch.testing.assert_close(actual.double(), exact, rtol=0, atol=5e-5)  # the mean's own rounding
    assert not actual[1, :3].any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
def test_convolutions_of_channels_last_images_without_a_kernel(run, dtype):
    cases = [
        lambda x, w: (F.conv2d(x, w), F.conv2d(x, w, None, (2, 1), (1, 2)), F.conv2d(x[:1, :, :3, :2], w))
    ]
    x, weight = ((randn(*shape) * 4).round().to(dtype) for shape in ((2, 3, 7, 6), (5, 3, 3, 2)))
    agree_exactly(run, cases, channels_last(x), weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(3, 6), (3, 6, 5, 7)], ids=str)
def test_gradients_of_group_norm(on_device, shape, dtype):
    leaves = (randn(*shape) + 2, randn(6), randn(6).flip(0))
    cases = [lambda x, w, b: F.group_norm(x, 2, w, b), lambda x, w, b: F.group_norm(x, 1) * w[0] + b[0]]
    close = 2e-5 if dtype == torch.float32 else 1e-12
    agree(on_device, cases, *(each.to(dtype).requires_grad_() for each in leaves), rtol=close, atol=close)
