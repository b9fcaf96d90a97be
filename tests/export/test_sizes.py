"""Ops whose rules compute with sizes serve every size, also those that the export never tried."""

import math

import pytest
import torch
import torch.nn.functional as F

from export_checks import Of, agree, saved

ANY = torch.export.Dim.DYNAMIC


def bags(x):
    rows = (x.abs() * 5).long().clamp(max=1).flatten(0, 2)
    return [F.embedding_bag(rows, x[0, :, :2, 0], mode=mode) for mode in ("sum", "mean", "max")]


QUICK = {
    "numbers": lambda x: [
        x * each
        for width in x.shape[3:]
        for each in (width**-0.5, width**2, 1.01**width, 1 / math.sqrt(width), round(width / 2))
    ],
    "decomposed": lambda x: (F.pixel_shuffle(x, 2), torch.sinc(x), torch.eye(x.shape[3])),
}
SLOW = {
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_max_pool2d(x, (2, 5))),
    "resizing": lambda x: (F.interpolate(x, (7, 9), mode="bilinear"), F.interpolate(x, scale_factor=1.5)),
    "folding": lambda x: F.fold(F.unfold(x, 3), x.shape[2:], 3),
    "unpooling": lambda x: F.max_unpool2d(
        *F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:]
    ),
    "ranking": lambda x: x.topk(x.shape[3] // 2).values,
    "reshaping": lambda x: torch.ops.aten._reshape_copy(x, (-1, x.shape[3])),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "bags": bags,
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_an_op_at_other_sizes(tmp_path, name):
    model = Of(lambda _, x: (QUICK | SLOW)[name](x))
    loaded = saved(tmp_path, model, torch.randn(3, 4, 12, 10), dynamic_shapes=(({0: ANY, 3: ANY},),))
    for batch, width in ((1, 13), (2, 15), (5, 202)):
        agree(loaded, model, torch.randn(batch, 4, 12, width))
