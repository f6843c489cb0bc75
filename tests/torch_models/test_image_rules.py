"""The rules of convolutions, pooling and resizing, against eager PyTorch."""

from functools import partial
from math import nan

import pytest
import torch
from support.lowered import assert_like_eager
from support.torch_layers import assert_one_trace_serves, normal
from torch import nn
from torch.nn import functional as F

each_rank = pytest.mark.parametrize("axes", [1, 2, 3])
_SIZES = 7, 5, 6


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@each_rank
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(axes):
    conv, transposed = getattr(F, f"conv{axes}d"), getattr(F, f"conv_transpose{axes}d")

    def forms(x, weight, bias):
        one = [1]
        return (
            conv(x, weight, bias, (2, 1, 3)[:axes], (1, 2, 0)[:axes], (2, 1, 1)[:axes], 2),
            conv(x[0, :2], weight, padding="same"),
            conv(x[:, :2], weight, padding="valid"),
            transposed(x, weight, bias, (2, 3, 2)[:axes], 1, (1, 2, 0)[:axes], 2, (3, 1, 2)[:axes]),
            transposed(x[0], weight),
            torch.convolution(x, weight, None, one, one, one, True, [0], 1),
        )

    x, weight = normal(2, 4, *_SIZES[:axes]), normal(4, 2, *(2, 3, 2)[:axes])
    assert_like_eager(forms, x, weight, normal(4), atol=1e-4)


@each_rank
def test_pools_choose_as_pytorch_among_ties_and_nans(axes):
    def pools(x):
        pool, adaptive = getattr(F, f"max_pool{axes}d"), getattr(F, f"adaptive_max_pool{axes}d")
        return (
            pool(x, 2),
            pool(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            pool(x[0], 2, 1, 1, 2, return_indices=True),
            adaptive(x, (3, 2, 4)[:axes], return_indices=True),
            adaptive(x, 1, return_indices=True),
        )

    x = torch.randint(3, (2, 2, *_SIZES[:axes])).float()
    x[1, 0, 1:3] = nan
    assert_like_eager(pools, x.requires_grad_())


@each_rank
def test_average_pools(axes):
    def pools(x):
        pool, adaptive = getattr(F, f"avg_pool{axes}d"), getattr(F, f"adaptive_avg_pool{axes}d")
        divided = [pool(x, 2, divisor_override=3)] if axes > 1 else []
        padded = [pool(x, 3, 2, 1, True, counted) for counted in (True, False)]
        return divided, padded, adaptive(x[0], (3, 7, 4)[:axes]), adaptive(x, 1)

    assert_like_eager(pools, normal(2, 2, *_SIZES[:axes]))


@each_rank
def test_resizing(axes):
    linear = ("linear", "bilinear", "trilinear")[axes - 1]
    modes = [{"mode": it} for it in ("nearest", "nearest-exact", "area", linear)]
    modes += [{"mode": linear, "align_corners": True}]
    if axes == 2:
        modes += [{"mode": "bicubic", "align_corners": it} for it in (False, True)]
        modes += [{"mode": it, "antialias": True} for it in ("bilinear", "bicubic", "lanczos")]

    def resized(x):
        sizes = {"size": (3, 8, 6)[:axes]}, {"scale_factor": (1.7, 0.7, 1.5)[:axes]}
        return [F.interpolate(x, **size, **mode) for size in sizes for mode in modes]

    assert_like_eager(resized, normal(2, 1, *_SIZES[:axes]))


def test_scales_given_beside_a_size_set_the_spacing():
    def resized(x):
        aten = torch.ops.aten
        kinds = aten.upsample_bilinear2d, aten.upsample_bicubic2d
        return [kind(x, (9, 4), False, 1.4, None) for kind in kinds]

    assert_like_eager(resized, normal(1, 2, 7, 5))


def test_unfolding_and_folding():
    window = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
    unfold, fold = partial(F.unfold, **window), partial(F.fold, output_size=(5, 4), **window)
    assert_like_eager(lambda x: (unfold(x[0]), fold(unfold(x).sin())), normal(2, 3, 5, 4))


def test_one_trace_serves_other_batches_and_sizes():
    images = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.Upsample(scale_factor=2),
    )
    assert_one_trace_serves(images, (4, 3, 8, 6), (40, 3, 8, 6), (2, 3, 70, 90))
    sequences = nn.Sequential(nn.Conv1d(3, 4, 3, padding="same"), nn.MaxPool1d(2))
    assert_one_trace_serves(sequences, (4, 3, 8), (40, 3, 13))


def test_integers_are_never_rounded_through_floats():
    def layers(x, weight):
        convolved = F.conv1d(x, weight), F.conv_transpose1d(x, weight)
        return convolved, F.max_pool2d(x, 2), F.l1_loss(x, x // 2, reduction="none")

    x, weight = torch.randint(2**40, (1, 2, 5)), torch.randint(9, (2, 2, 2))
    assert_like_eager(layers, x, weight, fallback="warn", rtol=0, atol=0)
