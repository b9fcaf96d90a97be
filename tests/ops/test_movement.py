import pytest
import torch
import torch.nn.functional as F

from agreement import agree, agree_exactly, channels_last, randn


def test_views_and_their_gradients(run):
    cases = [
        lambda x: x.permute(2, 0, 1).reshape(7, -1) * 2,
        lambda x: x[1, ::2, 1:-1] * 2,
        lambda x: x[:, None, :1].expand(3, 2, 4, 7) * 2,
        lambda x: x.diagonal(1, 1, 2) * 2,
        lambda x: x.unfold(2, 3, 2) * 2,
        lambda x: [part * 2 for part in (*x.split(3, 2), *x.unbind(0))],
        lambda x: torch.slice_scatter(x, x[:, :2], 1, 0, 4, 2),
        lambda x: torch.select_scatter(x, x[0], 0, 2),
    ]
    agree(run, cases, randn(3, 4, 7).requires_grad_())


def test_joining_and_padding(run):
    cases = [
        lambda x: torch.cat([x, x[:, :1].double(), x[:, :0]], 1),
        lambda x: torch.stack([x, -x], -1),
        lambda x: F.pad(x, (1, -2, 0, 3), value=1.5),
        lambda x: F.pad(x, (2, 1, 3, 0), mode="reflect"),
        lambda x: F.pad(x, (2, 1, 0, 5), mode="replicate"),
        lambda x: (x.flip(0, 3), x.roll((1, -2), (1, 3)), x.roll(5), x.repeat(2, 1, 1, 2, 3)),
        lambda x: (x.tril(), x.triu(2), x.tril(-9)),
    ]
    agree(run, cases, channels_last(randn(2, 3, 4, 5)).requires_grad_())


def test_resizing(run):
    cases = [
        lambda x: F.interpolate(x, scale_factor=2.0),
        lambda x: F.interpolate(x, size=(7, 3)),
        lambda x: F.interpolate(x, size=(7, 3), mode="nearest-exact"),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, size=(9, 2), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, size=(6, 3), mode="bicubic"),
        lambda x: F.interpolate(x[0], size=11, mode="linear"),
    ]
    agree(run, cases, randn(2, 3, 4, 5).requires_grad_())


def test_factories(run):
    cases = [
        lambda x: (x.new_zeros(2, 3), x.new_full((2,), 7, dtype=torch.uint8), torch.ones_like(x)),
        lambda x: (torch.arange(5, device=x.device), torch.arange(2, -1, -0.25, device=x.device)),
        lambda x: (torch.eye(3, 4, device=x.device), torch.linspace(-1, 2, 7, device=x.device)),
        lambda x: (x.clone().fill_(3), x.clone().zero_(), torch.full_like(x, 0.1, dtype=torch.bfloat16)),
    ]
    agree_exactly(run, cases, randn(2, 3))


def test_ops_that_go_through_decompositions(run):
    cases = [
        lambda x: (
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x, 2),
            F.channel_shuffle(x, 2),
            x.rot90(1, (2, 3)),
        ),
        lambda x: (F.unfold(x, 3, padding=1), F.fold(x[0], (3, 4), 2)),
        lambda x: (x.sigmoid().logit(1e-3), x.nansum(1), x[0, 0].trace(), x.diag_embed(), x.renorm(2, 0, 1)),
    ]
    agree(run, cases, randn(2, 4, 4, 6), rtol=1e-5, atol=1e-5)


def test_window_functions(run):
    windows = [
        getattr(torch, f"{name}_window") for name in ("hann", "hamming", "blackman", "bartlett", "kaiser")
    ]
    cases = [
        lambda x: [f(*options, device=x.device) for f in windows for options in ((9,), (8, False), (1,))],
        lambda x: torch.hamming_window(7, True, 0.6, 0.4, device=x.device),
        lambda x: torch.kaiser_window(7, False, 3, dtype=torch.float64, device=x.device),
    ]
    agree(run, cases, torch.zeros(()))


def test_reading_at_indices(run):
    cases = [
        lambda x, i: (x[i], x[:, i - 3], x[i, :, i], x[:, i[:, None], i], x.take(i - 2)),
        lambda x, i: (x.index_select(2, i), x.gather(1, i.expand(2, 3, 4))),
        lambda x, i: F.embedding(i.view(2, 2), x[0], padding_idx=0),
        lambda x, i: F.embedding(i, x[0], scale_grad_by_freq=True),
    ]
    agree(run, cases, randn(3, 4, 5).requires_grad_(), torch.tensor([2, 0, 2, 1]))


def test_writing_at_indices(run):
    cases = [
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.index_put((i, i), x[:, 0], accumulate=True),
        lambda x, i: x.index_put((x > 0,), x.new_ones(())),
        lambda x, i: x.index_copy(1, i[:2], x[:, 2:]),
        lambda x, i: x.index_add(0, i, x * 2, alpha=0.5),
        lambda x, i: x.index_fill(2, i - 1, 9),
        lambda x, i: x.scatter(2, i[:2].expand(2, 3, 2), x),
        lambda x, i: x.scatter(0, i.expand(1, 2, 4), 7),
        lambda x, i: x.scatter_add(2, i.expand(4, 4, 4), x),
        lambda x, i: x.scatter_reduce(2, i.expand(4, 4, 4), x, "mean", include_self=False),
    ]
    agree(run, cases, randn(4, 4, 5), torch.tensor([2, 0, 2, 1]))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("index", lambda x, i: x[i]),
        ("index_select", lambda x, i: x.index_select(0, i)),
        ("gather", lambda x, i: x.gather(0, i[None])),
        ("scatter", lambda x, i: x.scatter(0, i[None], 1)),
        ("index_put", lambda x, i: x.index_put((i,), x[0])),
        ("index_copy", lambda x, i: x.index_copy(0, i, x[:2])),
        ("index_add", lambda x, i: x.index_add(0, i, x[:2])),
        ("embedding", lambda x, i: F.embedding(i, x)),
        ("nll_loss", lambda x, i: F.nll_loss(x[:2], i)),
    ],
)
def test_a_bad_index_raises_eagers_error_and_is_named(run, name, function):
    x, index = randn(3, 2), torch.tensor([0, 41])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, index)
    with pytest.raises(eager.type, match=f"{name}.* 41 "):
        run(function, x, index)


@pytest.mark.parametrize("steps", [(0, 1, 2, 3), (1, 1, 1), (0, 1, 1, 1, 0)])
def test_a_sum_of_slices_among_zeros_keeps_the_sign_of_zero(run, steps):
    def total(x):
        padded = [torch.zeros_like(x).select_scatter(x[:, step], 1, step) for step in steps]
        return 1 / sum(padded[1:], padded[0])

    agree_exactly(run, [total], torch.tensor([[-0.0] * 4, [1.0, 2.0, 3.0, 4.0]]))


def test_a_scatter_into_overlapping_windows_reaches_them_all(run):
    def scatter(x):
        windows = x.unfold(0, 3, 1)
        return windows.select_scatter(x[:4] * 0, 1, 0), windows.slice_scatter(x.new_ones(4, 2), 1, 0, 2)

    x = torch.arange(6.0)
    assert [each.tolist() for each in run(scatter, x)] == [each.tolist() for each in scatter(x)]
