"""Random ops on the device, which draws from Philox. Bounds are five standard errors."""

import math

import pytest
import scipy.stats
import torch
import torch.nn.functional as F

import wick

COUNT = 40_000


def drawn(sample, dtype=torch.float32):
    x = sample(torch.zeros(COUNT, dtype=dtype, device=wick.device())).cpu().double()
    assert wick.metrics.fallbacks() == {}
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("sample", "distribution"),
    [
        (torch.rand_like, torch.distributions.Uniform(0, 1)),
        (lambda x: x.uniform_(-3, 5), torch.distributions.Uniform(-3, 5)),
        (torch.randn_like, torch.distributions.Normal(0, 1)),
        (lambda x: x.normal_(2, 0.5), torch.distributions.Normal(2, 0.5)),
        (lambda x: torch.normal(x + 2, x + 3), torch.distributions.Normal(2, 3)),
        (lambda x: x.exponential_(4), torch.distributions.Exponential(4)),
        (lambda x: x.log_normal_(1, 0.5), torch.distributions.LogNormal(1, 0.5)),
        (lambda x: x.cauchy_(1, 2), torch.distributions.Cauchy(1, 2)),
    ],
)
def test_continuous_distributions(sample, distribution, dtype):
    quantiles = distribution.cdf(drawn(sample, dtype).sort().values)
    assert (quantiles - torch.linspace(0, 1, COUNT)).abs().max() < 2.5 / math.sqrt(COUNT)


@pytest.mark.parametrize(
    ("sample", "shares"),
    [
        (lambda x: x.bernoulli_(0.3), [0.7, 0.3]),
        (lambda x: torch.bernoulli(x + 0.9), [0.1, 0.9]),
        (lambda x: x.bernoulli_(1.0), [0, 1]),
        (lambda x: torch.randint(3, x.shape, device=x.device), [1 / 3] * 3),
        (lambda x: x.random_(1, 5), [0, 0.25, 0.25, 0.25, 0.25]),
        (lambda x: x.geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
        (lambda x: F.dropout(x + 1.5, 0.25), [0.25, 0, 0.75]),
        (lambda x: torch.native_dropout(x + 1, 1.0, True)[0], [1]),
        (lambda x: (x[:, None] + x.new_tensor([1, 0, 3])).multinomial(1)[:, 0], [0.25, 0, 0.75]),
        (lambda x: (x[:, None] + x.new_tensor([1, 0, 3])).multinomial(2)[:, 1], [0.75, 0, 0.25]),
        (lambda x: x.new_tensor([0, 2, 0, 3, 0]).multinomial(COUNT, replacement=True), [0, 0.4, 0, 0.6]),
        (lambda x: F.rrelu(x - 2, 0.125, 0.625, training=True) * -1, [0.25, 0.75]),
    ],
)
def test_discrete_distributions(sample, shares):
    observed = drawn(sample).round().long().bincount() / COUNT
    torch.testing.assert_close(observed, torch.tensor(shares).float(), rtol=0, atol=2.5 / math.sqrt(COUNT))


@pytest.mark.parametrize("shape", [0.2, 1.0, 3.5, 1e4])
def test_the_gamma_family(shape):
    gammas = drawn(lambda x: torch.distributions.Gamma(x + shape, x + 2).sample())
    betas = drawn(lambda x: torch.distributions.Beta(x + shape, x + 2).sample())
    for x, exact in ((gammas, scipy.stats.gamma(shape, scale=0.5)), (betas, scipy.stats.beta(shape, 2))):
        assert scipy.stats.kstest(x, exact.cdf).statistic < 2.5 / math.sqrt(COUNT)


def test_permutations():
    first, second = (torch.randperm(1000, device=wick.device()).cpu() for _ in range(2))
    assert first.sort().values.tolist() == list(range(1000))
    assert torch.stack([first, second, torch.arange(1000)]).float().corrcoef().triu(1).abs().max() < 0.16
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("weights", [[1, -1], [1, math.nan], [1, math.inf], [0, 0]])
def test_weights_that_are_no_distribution_raise(weights):
    with pytest.raises(RuntimeError, match="multinomial: .*probabilit"):
        torch.tensor(weights, dtype=torch.float32).to(wick.device()).multinomial(1).cpu()


def test_half_precision_never_rounds_up_to_the_bound():
    assert drawn(torch.rand_like, torch.bfloat16).max() < 1
    assert drawn(lambda x: x.uniform_(3, 4), torch.bfloat16).max() < 4


def test_successive_draws_are_unrelated():
    products = drawn(lambda x: torch.randn_like(x) * torch.randn_like(x))
    assert products.mean().abs() < 5 / math.sqrt(COUNT)


def test_dropout_uses_one_mask_both_ways():
    x = torch.ones(100, device=wick.device(), requires_grad=True)
    y = F.dropout(x, 0.5)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.detach().cpu())


@pytest.mark.parametrize("width", [7, 16, 100, 256])
def test_a_mask_does_not_depend_on_the_order_of_the_loop_that_uses_it(width):
    def added(x):
        torch.manual_seed(0)
        return (x + torch.rand(8, 24, width, device=x.device)).cpu()

    x = torch.zeros(24, 8, width).to(wick.device()).transpose(0, 1)
    assert torch.equal(added(x), added(torch.zeros(8, 24, width).to(wick.device())))
