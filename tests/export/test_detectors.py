"""torchvision's detectors with their post-processing, and the sizes that depend on data in them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from export_checks import Of, agree, saved

torchvision = pytest.importorskip("torchvision")
detection, batched_nms = torchvision.models.detection, torchvision.ops.batched_nms

pytestmark = pytest.mark.filterwarnings("ignore")

ANY_SIZE = {1: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}


class Pyramid(nn.Module):
    """Without biases, so that a blank image has no features."""

    out_channels = 32

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList([nn.Conv2d(3, 32, 8, 8, bias=False), nn.Conv2d(32, 32, 2, 2, bias=False)])

    def forward(self, x):
        return {str(index): (x := level(x).relu()) for index, level in enumerate(self.levels)}


def anchors(*ratios):
    return detection.anchor_utils.AnchorGenerator(((16,), (32,)), (ratios, ratios))


def small_ssd():
    backbone = Pyramid()
    backbone.out_channels = [32, 32]
    boxes = detection.anchor_utils.DefaultBoxGenerator([[2], [2]])
    return detection.ssd.SSD(backbone, boxes, (64, 64), 7, topk_candidates=200)


def small_faster_rcnn():
    return detection.FasterRCNN(
        Pyramid(),
        3,
        rpn_anchor_generator=anchors(0.5, 2.0),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=24),
        **SIZES,
    )


SIZES = {"min_size": 96, "max_size": 160}
UNTRAINED = {"weights": None, "weights_backbone": None, "num_classes": 5}
DETECTORS = {
    "small_ssd": small_ssd,
    "retinanet": lambda: detection.RetinaNet(Pyramid(), 4, anchor_generator=anchors(0.5, 2.0), **SIZES),
    "fcos": lambda: detection.FCOS(Pyramid(), 4, anchor_generator=anchors(1.0), **SIZES),
    "faster_rcnn": small_faster_rcnn,
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(**UNTRAINED),
}


def photo(height, width, share=1.0):
    """Blank but for that share of each side."""
    image = torch.zeros(3, height, width)
    image[:, : int(height * share), : int(width * share)].normal_()
    return image


def calibrate(model):
    """Gives each layer's results a deviation of 1, so that scores lie apart and depend on the image."""

    def scale(layer, _, result):
        if layer.bias is not None:
            result = result - layer.bias.view(-1, *[1] * (result.dim() - 2))
            layer.bias.zero_()
        layer.weight /= result.std()
        return result / result.std()

    def measure(norm, arguments):
        norm.running_var.copy_(arguments[0].square().mean())

    layers = [*model.eval().modules()]
    hooks = [each.register_forward_hook(scale) for each in layers if isinstance(each, nn.Conv2d | nn.Linear)]
    hooks += [each.register_forward_pre_hook(measure) for each in layers if isinstance(each, nn.BatchNorm2d)]
    with torch.no_grad():
        model([photo(80, 100)])
    for hook in hooks:
        hook.remove()


def assert_same_objects(found, expected):
    """Two whose scores differ only by rounding may change places."""
    assert_close(found["scores"], expected["scores"], atol=1e-4, rtol=0)
    ours, theirs = (torch.column_stack([x["boxes"], x["labels"], x["scores"]]) for x in (found, expected))
    is_same = ((ours[:, None] - theirs).abs() < 0.01).all(2)
    assert is_same.any(0).all() and is_same.any(1).all()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "small_ssd" else pytest.mark.slow) for name in DETECTORS]
)
def test_a_detector_finds_many_few_or_no_objects_at_any_size(tmp_path, name):
    model = DETECTORS[name]()
    model.transform.image_mean = [0.0] * 3
    calibrate(model)
    if name == "faster_rcnn":
        model.rpn.score_thresh, model.roi_heads.score_thresh = 0.55, 0.35
    else:
        model.score_thresh = {"fcos": 0.62, "retinanet": 0.8}.get(name, 0.35)
    loaded = saved(tmp_path, model, [photo(80, 100)], dynamic_shapes=([ANY_SIZE],))
    counts = []
    for size in ((80, 100), (131, 87), (64, 64), (96, 96), (320, 320)):
        for share in (0.0, 0.1, 0.3, 1.0):
            images = [photo(*size, share)]
            with torch.no_grad():
                (expected,), (found,) = model(images), loaded(images)
            assert_same_objects(found, expected)
            counts.append(len(expected["boxes"]))
    assert 0 in counts and any(0 < count < 25 for count in counts) and max(counts) > 40, counts


def test_batched_nms_follows_both_of_torchvisions_methods(tmp_path):
    def inputs(count):
        corners = torch.randint(-30, 30, (count, 2)) / 3
        boxes = torch.cat([corners, corners + torch.randint(1, 30, (count, 2)) / 3], 1)
        return boxes, torch.randint(9, (count,)) / 8, torch.randint(5, (count,))

    def suppress(_, boxes, scores, groups):
        kept = scores > 0
        boxes, scores, groups = boxes[kept], scores[kept], groups[kept]
        return batched_nms(boxes, scores, groups, 0.25), torchvision.ops.nms(boxes, scores, 0.25)[:20]

    model, code, count = Of(suppress), batched_nms.__code__, {0: torch.export.Dim("count")}
    loaded = saved(tmp_path, model, *inputs(9), dynamic_shapes=((count, count, count),))
    assert batched_nms.__code__ is code and not hasattr(torchvision.ops.poolers, "len")
    for size in (1, 2, 300, 1500):
        agree(loaded, model, *inputs(size))
    for size in (0, 1, 1000, 1001):
        boxes, scores, groups = inputs(1001)
        agree(loaded, model, boxes, (scores + 1) * (torch.arange(1001) < size), groups)


def test_ops_take_a_selection_of_nothing(tmp_path):
    def on_chosen(_, x, is_chosen):
        x = x[is_chosen]
        return (
            F.grid_sample(x, x[..., :2]),
            F.scaled_dot_product_attention(x, x, x),
            F.cross_entropy(x[:, 0, 0], x[:, 0, 0].argmax(1)),
            x.index_select(1, torch.tensor([1, 0])),
            x.index_put((x > 0,), torch.tensor(1.0)),
            x.var(0),
            x.std(1),
            torch.cat([x[x > least] for least in (-1, 0, 1, 2, 2.5, 3, 9)]),
        )

    model, x = Of(on_chosen), torch.randn(5, 2, 3, 4)
    loaded = saved(tmp_path, model, x, torch.ones(5, dtype=torch.bool))
    for count in (0, 1, 4):
        is_chosen = torch.arange(5) < count
        assert_close(loaded(x, is_chosen), model(x, is_chosen), equal_nan=True)
