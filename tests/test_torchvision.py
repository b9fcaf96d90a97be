"""Every torchvision classification architecture agrees with eager on both front ends, with no fallback."""

import copy

import pytest
import torch

import wick

models = pytest.importorskip("torchvision.models")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {"inception_v3": 75, "maxvit_t": 224, "vit_h_14": 56}  # the others take 64 pixels
# Their weights would take gigabytes, so they keep one block of each kind.
GIANTS = ("vit_l_16", "vit_l_32", "vit_h_14", "regnet_y_128gf")
# One of each family.
TRAINED = """
    alexnet convnext_tiny densenet121 efficientnet_b0 googlenet maxvit_t mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_y_400mf resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t
    vgg11_bn vit_b_32
"""


@pytest.fixture(autouse=True)
def quick_weights(monkeypatch):
    """Normal numbers would take longer to draw than the rest of the test."""

    def uniform(tensor, mean=0.0, std=1.0, *_, **__):
        return torch.nn.init.uniform_(tensor, mean - std * 3**0.5, mean + std * 3**0.5)

    monkeypatch.setattr(torch.nn.init, "trunc_normal_", uniform)


def shortened(name, size):
    if name == "regnet_y_128gf":
        stages = models.regnet.BlockParams.from_init_params(27, 456, 160.83, 2.52, 264, se_ratio=0.25)
        stages.depths = [1] * len(stages.depths)
        return models.RegNet(stages)
    width = 1280 if name == "vit_h_14" else 1024
    return models.VisionTransformer(size, int(name[-2:]), 1, 16, width, 4 * width)


def build(name):
    size = SIZES.get(name, 64)
    options = {"image_size": size} if name.startswith("vit") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"init_weights": False, "aux_logits": False}
    model = shortened(name, size) if name in GIANTS else models.get_model(name, **options)
    if name.startswith("vit"):
        model.heads.head.reset_parameters()  # it starts as zeros
    for module in model.modules():
        for name in ("p", "dropout", "attention_dropout"):  # the device draws other masks than eager
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    return model, torch.randn(4, 3, size, size) * torch.tensor([0.5, 1, 2, 3]).view(4, 1, 1, 1)


def distance(result, exact):
    return ((result.cpu() - exact).norm() / exact.norm()).item()


def gradient(model, x):
    torch.nn.functional.cross_entropy(model(x), torch.tensor([3, 7, 1, 0], device=x.device)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def prepared(front_end, model, x):
    if front_end == "compile":
        return torch.compile(model, backend="wick", fullgraph=not model.training), x
    return model.to(wick.device()), x.to(wick.device())


@pytest.mark.parametrize("name", models.list_models(models))
@pytest.mark.parametrize("front_end", ["compile", "device"])
@torch.no_grad()
def test_inference(front_end, name, fresh_dynamo):
    model, x = build(name)
    model(x)  # With the default statistics, a random net's output may not depend on its input.
    exact, other = copy.deepcopy(model).eval().double()(x[:2].double())
    bound = max(8 * distance(model.eval()(x[:1]), exact), 1e-5)
    assert bound < distance(other, exact) / 10
    model, x = prepared(front_end, model, x[:1])
    assert distance(model(x), exact) <= bound
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("name", TRAINED.split())
@pytest.mark.parametrize("front_end", ["compile", "device"])
def test_a_training_step(front_end, name, fresh_dynamo):
    model, x = build(name)
    exact = gradient(copy.deepcopy(model).double(), x.double())
    # One ReLU that rounding flips moves the gradient by up to a percent, in eager too.
    bound = max(4 * distance(gradient(copy.deepcopy(model), x), exact), 0.02)
    assert distance(gradient(*prepared(front_end, model, x)), exact) <= bound < 0.2
    assert wick.metrics.fallbacks() == {}
