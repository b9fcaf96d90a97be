"""Every torchvision classification architecture runs on both front ends with no fallback."""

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
    return model, torch.randn(2, 3, size, size)


def prepared(front_end, model, x):
    if front_end == "compile":
        return torch.compile(model, backend="wick", fullgraph=not model.training), x
    return model.to(wick.device()), x.to(wick.device())


@pytest.mark.parametrize("name", models.list_models(models))
@pytest.mark.parametrize("front_end", ["compile", "device"])
@torch.no_grad()
def test_inference(front_end, name, fresh_dynamo):
    model, x = build(name)
    expected = model.eval()(x[:1])
    model, x = prepared(front_end, model, x[:1])
    assert (model(x).cpu() - expected).norm() <= 1e-4 * expected.norm()
    assert wick.metrics.fallbacks() == {}


@pytest.mark.parametrize("name", TRAINED.split())
@pytest.mark.parametrize("front_end", ["compile", "device"])
def test_a_training_step(front_end, name, fresh_dynamo):
    model, x = prepared(front_end, *build(name))
    torch.nn.functional.cross_entropy(model(x), torch.tensor([3, 7], device=x.device)).backward()
    assert all(parameter.grad.cpu().isfinite().all() for parameter in model.parameters())
    assert wick.metrics.fallbacks() == {}
