import pytest
import torch

import wick
from agreement import agree, randn


def test_foreach_ops(run):
    def in_place(x, y):
        tensors = [x.clone(), y.clone()]
        torch._foreach_mul_(tensors, 0.9)
        torch._foreach_lerp_(tensors, [-x, -y], 0.1)
        torch._foreach_addcdiv_(tensors, [x, y], [x.exp(), y.exp()], [-0.1, 0.2])
        torch._foreach_maximum_(tensors, [x, y])
        torch._foreach_pow_(tensors, 2)
        return tensors

    cases = [
        in_place,
        lambda x, y: torch._foreach_add([x, y], [x, y], alpha=-0.5),
        lambda x, y: torch._foreach_div([x, y], [2, 0.5]),
        lambda x, y: torch._foreach_mul([x, y], y[0]),
        lambda x, y: (torch._foreach_norm([x, y]), torch._foreach_sign([x, y])),
    ]
    agree(run, cases, randn(3, 4), randn(5))


@pytest.mark.parametrize("step", [torch._fused_adam_, torch._fused_adamw_])
def test_fused_adam(run, step):
    def stepped(x, found_inf):
        lists = [[(x * factor).abs()] for factor in range(1, 6)]
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        scaling = {"grad_scale": x.new_full((), 4), "found_inf": found_inf}
        step(*lists, [x.new_full((), 3)], amsgrad=True, maximize=True, **options, **scaling)
        return lists

    agree(run, [lambda x: stepped(x, x.new_zeros(())), lambda x: stepped(x, x.new_ones(()))], randn(19))


@pytest.mark.parametrize("run", ["device"], indirect=True)  # Dynamo cannot trace these
def test_fused_sgd_and_adagrad(run):
    def sgd(x, is_first_step):
        lists = [[x * factor] for factor in range(1, 4)]
        options = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.1, "dampening": 0.2, "maximize": False}
        torch._fused_sgd_(*lists, nesterov=is_first_step, is_first_step=is_first_step, **options)
        return lists

    def adagrad(x):
        lists = [[(x * factor).abs()] for factor in range(1, 4)]
        options = {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.2, "eps": 1e-9, "maximize": False}
        torch._fused_adagrad_(*lists, [x.new_full((), 3)], **options)
        return lists

    agree(run, [lambda x: sgd(x, True), lambda x: sgd(x, False), adagrad], randn(19))


OPTIMIZERS = "SGD Adam AdamW Adagrad Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop"


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_optimizers_and_clipping_on_the_device(name, foreach):
    def trained(device):
        parameters = [randn(*shape).to(device).requires_grad_() for shape in ((3, 4), (5,))]
        optimizer = getattr(torch.optim, name)(parameters, lr=0.1, foreach=foreach)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach().sin()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
            torch.nn.utils.clip_grad_value_(parameters, 0.3, foreach=foreach)
            optimizer.step()
        return [parameter.detach().cpu() for parameter in parameters]

    torch.testing.assert_close(trained(wick.device()), trained("cpu"))
    assert wick.metrics.fallbacks() == {}
