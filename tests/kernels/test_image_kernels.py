"""The convolution, pooling and batch norm kernels, against their NumPy references."""

import itertools

import numpy as np
import pytest
from support import launch
from support.rows import (
    FLOATS,
    assert_close,
    assert_same_bits,
    batch_norm,
    native,
    normal,
    poisoned,
)

from graph.engines import _kernels
from graph.engines.tensor import Tensor

# (batch, groups, ins, outs, (h, w), kernel, stride, padding, dilation)
CONVOLUTIONS = {
    "bundled images": (21, 1, 5, 19, (7, 9), (3, 3), (1, 1), (1, 1), (1, 1)),
    "bands": (2, 1, 3, 16, (53, 41), (3, 3), (1, 1), (1, 1), (1, 1)),
    "strided bands": (2, 1, 3, 5, (77, 71), (7, 7), (2, 2), (3, 3), (1, 1)),
    "several blocks of taps": (3, 1, 75, 40, (5, 4), (3, 3), (1, 1), (1, 1), (1, 1)),
    "phases with no taps": (3, 1, 9, 17, (8, 7), (1, 1), (2, 3), (0, 0), (1, 1)),
    "depthwise": (5, 19, 1, 1, (35, 33), (3, 3), (2, 1), (1, 1), (1, 1)),
    "depthwise bands": (2, 7, 1, 1, (45, 23), (3, 9), (1, 1), (1, 4), (2, 1)),
    "depthwise images": (13, 21, 1, 1, (7, 10), (5, 5), (2, 2), (2, 2), (1, 1)),
    "depthwise blocks of taps": (2, 6, 1, 1, (5, 6), (15, 15), (1, 1), (7, 7), (1, 1)),
    "strips": (3, 5, 1, 1, (131, 37), (3, 3), (1, 1), (1, 1), (1, 1)),
    "strided strips": (3, 7, 1, 1, (41, 63), (3, 3), (2, 2), (1, 1), (1, 1)),
    "paired strips": (67, 7, 1, 1, (9, 7), (3, 3), (1, 1), (1, 1), (1, 1)),
    "a group in each lane": (3, 11, 2, 2, (6, 10), (3, 2), (1, 2), (2, 0), (2, 3)),
    "rows of whole vectors": (2, 1, 23, 7, (9, 34), (3, 3), (1, 1), (0, 0), (1, 1)),
    "phases with rows of whole vectors": (2, 1, 98, 50, (7, 32), (3, 3), (2, 2), (1, 1), (1, 1)),
    "1x1 across images": (9, 1, 203, 70, (7, 7), (1, 1), (1, 1), (0, 0), (1, 1)),
    "strided rows of half a vector": (3, 1, 6, 8, (16, 16), (3, 3), (2, 2), (1, 1), (1, 1)),
    "more pieces than a list holds": (2, 2, 5, 3, (20, 3), (5, 31), (1, 1), (2, 16), (1, 1)),
    "one split": (1, 1, 37, 9, (8, 8), (3, 3), (1, 1), (2, 2), (2, 2)),
    "whole vectors of channels": (5, 1, 32, 14, (6, 5), (3, 3), (1, 1), (1, 1), (1, 1)),
    "half a vector of channels": (3, 1, 40, 103, (9, 9), (1, 1), (1, 1), (0, 0), (1, 1)),
    "patches": (2, 1, 3, 56, (20, 24), (4, 4), (4, 4), (0, 0), (1, 1)),
    "narrow groups": (3, 11, 3, 2, (6, 10), (3, 2), (1, 2), (2, 0), (2, 3)),
    "wide groups": (3, 2, 17, 18, (6, 5), (2, 3), (1, 1), (0, 1), (1, 1)),
    "only padding": (2, 1, 2, 3, (1, 1), (1, 1), (5, 5), (3, 3), (1, 1)),
    "a long row": (1, 1, 2, 3, (1, 2500), (1, 5), (1, 1), (0, 2), (1, 1)),
    "no images": (0, 1, 2, 3, (4, 4), (3, 3), (1, 1), (1, 1), (1, 1)),
}


def conv_operands(case, dtype):
    batch, groups, ins, outs, size, kernel, stride, padding, dilation = case
    axes = zip(size, kernel, stride, padding, dilation)
    result = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    x = normal(0, (batch, groups * ins, *size), dtype)
    g = normal(1, (batch, groups * outs, *result), dtype)
    weight = normal(2, (groups * outs, ins, *kernel), dtype)
    return x, g, weight, normal(3, groups * outs, dtype), (*stride, *padding, *dilation, groups)


def convolve(run, x, g, weight, bias, params):
    y, dx, dweight = (poisoned(like.shape, like.dtype) for like in (g, x, weight))
    run("conv2d", [y], [x, weight, bias], params)
    run("conv2d_dx", [dx], [g, weight], params)
    run("conv2d_dw", [dweight], [g, x], params)
    return y, dx, dweight


def assert_convolves(case, dtype):
    """A sum's rounding error is a few units in the last place of the sum of its terms' sizes."""
    *arrays, params = conv_operands(case, dtype)
    sizes = convolve(launch.numpy, *map(np.abs, arrays), params)
    got, want = (convolve(run, *arrays, params) for run in (native(3), launch.numpy))
    for ours, theirs, size in zip(got, want, sizes):
        assert (np.abs(ours - theirs) <= 8 * np.finfo(dtype).eps * size).all(), case


@FLOATS
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_match_the_reference(name, dtype, isa):
    assert_convolves(CONVOLUTIONS[name], dtype)


def test_random_convolutions_match_the_reference():
    rng = np.random.default_rng(0)
    for _ in range(150):
        kernel, stride, dilation = rng.integers(1, 5, (3, 2))
        padding = rng.integers(0, 6, 2)
        size = np.maximum(dilation * (kernel - 1) + 1 - 2 * padding, 1) + rng.integers(0, 12, 2)
        channels = rng.choice([1, 1, 3, 9]), *rng.choice([1, 2, 7, 17], 2)
        pairs = [pair.tolist() for pair in (size, kernel, stride, padding, dilation)]
        assert_convolves((rng.integers(1, 4), *map(int, channels), *pairs), "float32")


@FLOATS
@pytest.mark.parametrize("stride", [1, 2])
def test_3x3_depthwise_layers_of_every_width_match_the_reference(stride, dtype, isa):
    rng = np.random.default_rng(0)
    for width in range(1, 36):
        padding = rng.integers(width < 3, 4, 2).tolist()
        size = max(int(rng.integers(1, 8)), 3 - 2 * padding[0]), width
        assert_convolves((3, 3, 1, 1, size, (3, 3), (stride, stride), padding, (1, 1)), dtype)


@pytest.mark.parametrize("name", ["strips", "strided strips", "paired strips"])
def test_the_padding_of_strips_is_multiplied_like_any_zero(name, isa):
    x, g, weight, *rest = conv_operands(CONVOLUTIONS[name], "float32")
    weight[1, 0, 0, 0] = g[0, 2, 0, 0] = np.inf
    y, _, dweight = convolve(native(), x, g, weight, *rest)
    padded = np.zeros(y.shape, bool)
    padded[:, 1, 0] = padded[:, 1, :, 0] = True
    np.testing.assert_array_equal(np.isnan(y), padded)
    np.testing.assert_array_equal(np.isnan(dweight[2, 0]), [[1, 1, 1], [1, 0, 0], [1, 0, 0]])
    assert np.isfinite(np.delete(dweight, 2, axis=0)).all()


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_ignore_the_threads_and_the_batch(name):
    x, g, *rest = conv_operands(CONVOLUTIONS[name], "float32")
    whole = convolve(native(1), x, g, *rest)
    for threads in (2, 7, 64):
        assert_same_bits(convolve(native(threads), x, g, *rest), whole)
    last = convolve(native(2), x[-1:], g[-1:], *rest)
    assert_same_bits(last[:2], [result[-1:] for result in whole[:2]])


@pytest.mark.parametrize(
    "name", ["bundled images", "depthwise", "depthwise images", "narrow groups", "paired strips"]
)
def test_a_nan_spreads_only_through_its_windows(name):
    x, g, *rest = conv_operands(CONVOLUTIONS[name], "float32")
    x[1, 0, 2, -1] = g[2, -1, 3, 0] = np.nan
    got, want = (convolve(run, x, g, *rest) for run in (native(), launch.numpy))
    for ours, theirs in zip(got[:2], want):
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))


@pytest.mark.parametrize(
    "name",
    [
        "bands",
        "depthwise bands",
        "rows of whole vectors",
        "strips",
        "strided strips",
        "paired strips",
    ],
)
def test_the_padding_hides_an_infinite_neighbour(name):
    """In memory, the padding of a row or a plane is where its neighbours' pixels lie."""
    x, g, *rest = conv_operands(CONVOLUTIONS[name], "float32")
    for array in (x, g):
        array[0, -1, -1], array[1, :, :, -1] = np.inf, np.inf
    with np.errstate(invalid="ignore"):
        got, want = (convolve(run, x, g, *rest) for run in (native(), launch.numpy))
    for ours, theirs in zip(got[:2], want):
        np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(theirs))


@pytest.mark.parametrize("corner", [1, np.inf])
@pytest.mark.parametrize("name", ["bundled images", "bands", "whole vectors of channels"])
def test_the_weight_gradient_treats_padding_as_zeros(name, corner, isa):
    """The kernel skips padding where it can, but zero times infinity is NaN."""
    x, g, weight, _, params = conv_operands(CONVOLUTIONS[name], "float32")
    g[-1, -1, 0, 0] = corner
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    got, want = (poisoned(weight.shape, weight.dtype) for _ in range(2))
    native(2)("conv2d_dw", [got], [g, x], params)
    native(2)("conv2d_dw", [want], [g, padded], (1, 1, 0, 0, 1, 1, 1))
    np.testing.assert_array_equal(got, want)
    assert np.isnan(got).sum() == (5 * x.shape[1] if corner == np.inf else 0)


@pytest.mark.parametrize("groups", [1, 512])
@pytest.mark.parametrize("side", [7, 100])
def test_convolution_scratch_is_bounded(groups, side):
    """The largest weight here has 9 MiB, and the largest image 20 MiB."""
    image, weight = (
        Tensor.of(np.empty(shape, "float32"))
        for shape in [(2, 512, side, side), (512, 512 // groups, 3, 3)]
    )
    launches = {
        "conv2d": ([image], [image, weight, None]),
        "conv2d_dx": ([image], [image, weight]),
        "conv2d_dw": ([weight], [image, image]),
    }
    for (name, operands), threads in itertools.product(launches.items(), (1, 64)):
        kernel, params = _kernels.KERNELS.index(name), (1, 1, 1, 1, 1, 1, groups)
        assert _kernels.scratch(kernel, *operands, params, threads) <= 2**20 + threads * 2**18


def pool(run, x, g, params):
    y, dx = poisoned(g.shape, g.dtype), poisoned(x.shape, x.dtype)
    run("pool2d", [y], [x], params)
    run("pool2d_grad", [dx], [g, x if params[0] == 0 else None], params)
    return y, dx


@FLOATS
@pytest.mark.parametrize("kind", range(5))
@pytest.mark.parametrize("planes", [0, 3, 150])
def test_pooling_matches_the_reference(kind, planes, dtype, isa):
    x, g = normal(0, (planes, 12, 11), dtype), normal(1, (planes, 7, 4), dtype)
    params = (kind, 3, 4, 2, 3, 1, 2, 1, 2 if kind == 0 else 1, 5)
    got = pool(native(3), x, g, params)
    assert_close(got, pool(launch.numpy, x, g, params))
    assert_same_bits(pool(native(), x[-2:], g[-2:], params), [result[-2:] for result in got])


def test_max_pooling_picks_the_last_nan_or_the_first_maximum(isa):
    values = [-np.inf, -np.inf, 0, 1, 1, np.inf, np.nan]
    x = np.random.default_rng(0).choice(values, (40, 6, 6)).astype("float32")
    g, params = normal(1, (40, 3, 3), "float32"), (0, 2, 2, 2, 2, 0, 0, 1, 1, 0)
    assert_close(pool(native(), x, g, params), pool(launch.numpy, x, g, params))


@FLOATS
@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 5, 1), (3, 4, 49), (8, 21, 200)])
def test_batch_norm_matches_the_reference(shape, dtype, isa):
    x, g = normal(0, shape, dtype), normal(1, shape, dtype)
    got = batch_norm(native(), x, g)
    assert_close(got, batch_norm(launch.numpy, x, g))
    assert_same_bits(batch_norm(native(5), x, g), got)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e5), ("float64", 1e9)])
def test_a_large_mean_does_not_cost_the_variance(dtype, offset):
    x = normal(0, (16, 3, 1000), dtype) + offset
    variance = batch_norm(native(), x, x)[1]
    np.testing.assert_allclose(variance, (x.astype("float64") - offset).var(axis=(0, 2)), 1e-7)


def test_batch_norm_grad_may_overwrite_g():
    x, g = normal(0, (4, 3, 50), "float32"), normal(1, (4, 3, 50), "float32")
    per_channel, dx = [normal(2, 3, "float32")] * 3, poisoned(x.shape, x.dtype)
    for out in (dx, g):
        launch.native("batch_norm_grad", [out, None, None], [g, x, *per_channel], ())
    assert_same_bits([g], [dx])
