"""torchvision's `nms` and `roi_align`, bit for bit."""

import math

import pytest
import torch
from torch.testing import assert_close

import wick
from agreement import agree, agree_exactly

ops = pytest.importorskip("torchvision.ops")


def random_boxes(count, dtype=torch.float32):
    """On a coarse grid, so that overlaps meet thresholds exactly. Some have no area, or are inside out."""
    corners = torch.randint(-2, 14, (count, 2))
    return torch.cat([corners, corners + torch.randint(-1, 11, (count, 2))], 1).to(dtype)


def compiled(function):
    return torch.compile(function, backend="wick", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms_keeps_the_same_boxes_in_the_same_order(dtype, fresh_dynamo, on_device):
    def suppress(boxes, scores):
        return [ops.nms(boxes, scores, threshold) for threshold in (-1.0, 0.0, 0.3, 0.5, 0.7, 1.0)]

    native = compiled(suppress)
    for count in (300, 17, 16, 1, 0):
        boxes, scores = random_boxes(count, dtype), torch.randint(9, (count,)).to(dtype)
        for special in (math.nan, math.inf, -math.inf):
            boxes[torch.rand(count, 4) < 0.01] = special
            scores[torch.rand(count) < 0.02] = special
        assert_close(native(boxes, scores), suppress(boxes, scores))
        assert_close(on_device(suppress, boxes, scores), suppress(boxes, scores))
    assert wick.metrics.fallbacks() == {}


def test_nms_compares_with_the_unrounded_threshold(fresh_dynamo):
    boxes, scores = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]]), torch.tensor([2.0, 1])
    native = compiled(ops.nms)
    for threshold in (0.3, torch.tensor(0.3).item()):
        assert_close(native(boxes, scores, threshold), ops.nms(boxes, scores, threshold))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("channels", "count"), [(1, 1), (19, 40), (8, 0)])
def test_roi_align(run, dtype, channels, count):
    images = torch.randn(2, channels, 9, 13, dtype=dtype)
    regions = torch.cat([torch.randint(2, (count, 1)), random_boxes(count, dtype)], 1)
    regions[::2, 1:] += torch.rand_like(regions[::2, 1:]) / 2
    regions[:, 3:] = torch.maximum(regions[:, 3:], regions[:, 1:3])
    cases = [
        lambda x, r: ops.roi_align(x, r, (3, 2)),
        lambda x, r: ops.roi_align(x, r, 1, 0.7, aligned=True),
        lambda x, r: ops.roi_align(x.transpose(2, 3), r, (2, 5), 1.3, 2),
        lambda x, r: ops.roi_align(x[..., :1], r, 3, 0.25, 3, aligned=True),
    ]
    agree_exactly(run, cases, images, regions)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_the_gradient_of_roi_align(run, dtype):
    regions = torch.cat([torch.randint(2, (30, 1)), random_boxes(30, dtype) + torch.rand(30, 4)], 1)
    regions[:, 3:] = torch.maximum(regions[:, 3:], regions[:, 1:3])
    cases = [
        lambda x, r: ops.roi_align(x, r, (3, 2)),
        lambda x, r: ops.roi_align(x.transpose(2, 3), r, 2, 0.7, 3, aligned=True),
        lambda x, r: ops.roi_align(x, r[:0], 2),
    ]
    agree(run, cases, torch.randn(2, 67, 9, 13, dtype=dtype, requires_grad=True), regions)


def test_a_huge_region_costs_no_more_than_the_image(on_device):
    """torchvision would take 2^56 samples, of which few lie on the image."""
    regions = torch.tensor([[0, -(2.0**27), -(2.0**27), 2.0**27, 2.0**27]], dtype=torch.float64)
    pooled = on_device(ops.roi_align, torch.ones(1, 1, 4, 4, dtype=torch.float64), regions, 1)
    assert 1 < pooled.item() * 2**56 < 1000


@pytest.mark.slow
def test_too_many_samples_are_left_to_torchvision_and_not_saved(on_device, tmp_path):
    layer, arguments = ops.RoIAlign(1, 1, 257), (torch.randn(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]]))
    assert_close(on_device(layer, *arguments), layer(*arguments))
    assert wick.metrics.fallbacks() == {"torchvision::roi_align": 1}
    with pytest.raises(RuntimeError, match="cannot fall back"):
        wick.export(layer, arguments, tmp_path / "model.wick")


def test_a_region_of_a_missing_image_is_an_error(run):
    with pytest.raises(RuntimeError, match="names image 2 of a batch of 2"):
        run(lambda x, r: ops.roi_align(x, r, 2), torch.ones(2, 1, 4, 4), torch.tensor([[2.0, 0, 0, 1, 1]]))
