"""reduce, softmax, norm, cross-entropy, embedding and dropout, against their NumPy references."""

import numpy as np
import pytest
from support import launch, rows
from support.rows import FLOATS, assert_close, assert_same_bits, native, normal

pytestmark = pytest.mark.usefixtures("isa")
BOTH = pytest.mark.parametrize("run", [native(), launch.numpy], ids=["native", "numpy"])
SHAPES = [(0, 5), (3, 0), (1, 1), (5, 3), (9, 8), (33, 10), (70, 67), (3, 1031), (301, 130)]


def check(compute):
    """The native result is near the reference's, and the same bits on any number of threads."""
    result = compute(native())
    assert_close(result, compute(launch.numpy))
    for threads in (2, 5):
        assert_same_bits(compute(native(threads)), result)
    return result


@FLOATS
@pytest.mark.parametrize("kind", [0, 1, 2])
@pytest.mark.parametrize(
    "shape",
    [(0, 3, 2), (2, 0, 3), (1, 1, 1), (3, 7, 5), (1, 33, 10), (37, 65, 1), (1, 70001, 1),
     (1, 300, 131), (3, 1025, 19), (2, 9, 2), (5, 128, 3), (2, 256, 2), (2, 257, 1)],
)  # fmt: skip
def test_reduce_gives_the_same_bits_in_every_layout(dtype, kind, shape):
    x = normal(0, shape, dtype)
    result = check(lambda run: rows.reduce(run, x, kind, 3.0))
    layouts = [
        np.asfortranarray(x),
        x.transpose(0, 2, 1).copy().transpose(0, 2, 1),
        x.repeat(2, axis=2)[:, :, ::2],
        x[:, ::-1].copy()[:, ::-1],
    ]
    for other in layouts:
        assert_same_bits(rows.reduce(native(3), other, kind, 3.0), result)
    if x.size:
        alone = rows.reduce(native(), x[-1:, :, -1:].copy(), kind, 3.0)
        assert_same_bits(alone, [result[0][-1:, -1:]])


@pytest.mark.parametrize("kind", [0, 1, 2])
def test_reduce_propagates_a_nan_from_any_place(kind):
    x = np.where(np.eye(37, dtype=bool), np.nan, 1.0)[None]
    assert np.isnan(rows.reduce(native(), x, kind)).all()


def test_long_float32_sums_stay_accurate():
    ones = np.broadcast_to(np.float32(1), (1, 2**25, 1))
    assert rows.reduce(native(2), ones, 0)[0] == 2**25
    tenths = np.full((1, 10**6), 0.1, "float32")
    assert rows.reduce(native(), tenths[..., None], 0)[0] == pytest.approx(1e5, rel=3e-7)
    y, _ = rows.softmax(native(), tenths, tenths, 0)
    np.testing.assert_allclose(y, 1e-6, rtol=3e-7)
    dbias = rows.norm(native(), tenths.T, tenths.T, None, None, 1)[3]
    assert dbias == pytest.approx(1e5, rel=3e-7)


@FLOATS
@pytest.mark.parametrize("padding", [(0, 5), (3, 0), (13, 200)])
def test_padding_changes_no_bit_of_a_sum_or_a_softmax(dtype, padding):
    x, g = normal(0, (2, 9, 45), dtype)
    padded_x = np.pad(x, ((0, 0), padding), constant_values=-np.inf)
    padded_g = np.pad(g, ((0, 0), padding))
    assert_same_bits(*(rows.reduce(native(), a[..., None], 0) for a in (g, padded_g)))
    for kind in (0, 1):
        results = rows.softmax(native(), padded_x, padded_g, kind)
        inside = [a[:, padding[0] :][:, :45] for a in results]
        assert_same_bits(inside, rows.softmax(native(), x, g, kind))


@FLOATS
@pytest.mark.parametrize("kind", [0, 1, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_softmax(dtype, kind, shape):
    x, g = 3 * normal(0, shape, dtype), normal(1, shape[:1] if kind == 2 else shape, dtype)
    result = check(lambda run: rows.softmax(run, x, g, kind))
    assert_same_bits(rows.softmax(native(), x[-1:], g[-1:], kind), [a[-1:] for a in result])


@BOTH
@FLOATS
def test_logsumexp_at_the_extremes(run, dtype):
    inf, nan = np.inf, np.nan
    x = np.array([[-inf, -inf], [-inf, 1], [inf, 1], [nan, -inf], [1e30, -1e30]], dtype)
    y, dx = rows.softmax(run, x, np.ones(5, dtype), 2)
    np.testing.assert_array_equal(y, np.array([-inf, 1, inf, nan, 1e30], dtype))
    np.testing.assert_array_equal(dx, [[0, 0], [0, 1], [nan, 0], [nan, nan], [1, 0]])


@FLOATS
@pytest.mark.parametrize(("center", "affine"), [(1, True), (1, False), (0, True)])
@pytest.mark.parametrize("shape", SHAPES)
def test_norm(dtype, center, affine, shape):
    x, g = normal(0, (2, *shape), dtype)
    weight, bias = normal(1, (2, shape[1]), dtype) if affine else (None, None)
    result = check(lambda run: rows.norm(run, x, g, weight, bias, center))
    alone = rows.norm(native(), x[-1:], g[-1:], weight, bias, center)
    assert_same_bits(alone[:2], [a[-1:] for a in result[:2]])


def test_norm_keeps_a_small_variance_under_a_large_mean():
    x = np.tile(np.float32([9999, 10001]), (1, 50))
    y = rows.norm(native(), x, x, None, None, 1)[0]
    np.testing.assert_allclose(y, x - 10000, rtol=1e-5)


@FLOATS
@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape[1]])
def test_cross_entropy(dtype, reduction, shape):
    logits, g = 3 * normal(0, shape, dtype), normal(1, () if reduction else shape[:1], dtype)
    targets = np.random.default_rng(2).integers(shape[1], size=shape[0])
    targets[1::4], logits[1::4] = -100, np.nan
    result = check(lambda run: rows.cross_entropy(run, logits, targets, g, reduction))
    assert not result[1][1::4].any()
    if reduction == 0:
        alone = rows.cross_entropy(native(), logits[-1:], targets[-1:], g[-1:], 0)
        assert_same_bits(alone, [a[-1:] for a in result])


@BOTH
def test_mean_cross_entropy_with_every_target_ignored_is_zero(run):
    loss, dlogits = rows.cross_entropy(run, np.ones((2, 3)), np.full(2, -100), np.array(1.0), 2)
    assert loss == 0
    assert not dlogits.any()


@FLOATS
def test_gradients_may_overwrite_their_first_input(dtype):
    x, g = normal(0, (2, 70, 19), dtype)
    for kind in (0, 1):
        y, dx = rows.softmax(native(), x, g, kind)
        over_x, over_g = x.copy(), g.copy()
        launch.native("softmax", [over_x], [over_x], (kind,))
        launch.native("softmax_grad", [over_g], [over_g, y], (kind,))
        assert_same_bits([over_x, over_g], [y, dx])

    stats, over_g, sums = np.empty((70, 2), dtype), g.copy(), np.empty((2, 19), dtype)
    launch.native("norm", [np.empty_like(x), stats], [x, None, None], (1e-5, 1))
    launch.native("norm_grad", [over_g, *sums], [over_g, x, None, stats, None], (1,))
    assert_same_bits([over_g, *sums], rows.norm(native(), x, g, None, None, 1)[1:])
    over_addend = x.copy()
    launch.native("norm_grad", [over_addend, None, None], [g, x, None, stats, over_addend], (1,))
    assert_same_bits(over_addend, over_g + x)

    targets, count, one, over_x = np.arange(70) % 19, np.array(0), np.ones((), dtype), x.copy()
    launch.native("cross_entropy", [one.copy(), stats, count], [x, targets], (-100, 2))
    launch.native("cross_entropy_grad", [over_x], [over_x, targets, stats, count, one], (-100, 2))
    assert_same_bits([over_x], rows.cross_entropy(native(), x, targets, one, 2)[1:])


@FLOATS
@pytest.mark.parametrize(("count", "width"), [(0, 4), (5, 0), (2, 1), (500, 301)])
def test_embedding_sums_repeated_ids(dtype, count, width):
    ids = np.random.default_rng(0).integers(7, size=count)
    table, g = normal(1, (7, width), dtype), normal(2, (count, width), dtype)

    def compute(run):
        out, dtable = rows.poisoned(g.shape, dtype), table.copy()
        run("embedding", [out], [ids, table], ())
        run("embedding_grad", [dtable], [ids, g], ())
        return out, dtable

    assert_same_bits(check(compute), compute(launch.numpy))


@BOTH
@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_a_bad_index_is_reported_and_changes_nothing(run, bad):
    ids, x, out = np.array([1, bad, 9]), np.ones((3, 3)), np.zeros((3, 3))
    calls = [
        ("embedding", [out], [ids, x], ()),
        ("embedding_grad", [out], [ids, x], ()),
        ("cross_entropy", [out[0], out[1:].reshape(3, 2), np.array(0)], [x, ids], (-100, 0)),
    ]
    for call in calls:
        with pytest.raises(IndexError) as error:
            run(*call)
        assert error.value.args[:2] == (bad, 3)
        assert not out.any()


def dropped(run, x, p, seed=1, counter=0, stream=0):
    y = rows.poisoned(x.shape, x.dtype)
    run("dropout", [y], [x, np.array([seed, counter])], (p, stream))
    return y


@FLOATS
@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 1.0])
def test_dropout_keeps_the_same_elements_everywhere(dtype, p):
    x = normal(0, 50001, dtype)
    y = dropped(native(3), x, p, seed=-5, counter=2**40)
    assert_same_bits([y], [dropped(launch.numpy, x, p, seed=-5, counter=2**40)])
    assert (y == 0).mean() == pytest.approx(p, abs=0.01)


def test_dropout_masks_are_uncorrelated():
    ones = np.ones(2**18, "float32")
    changes = [{}, {"seed": 2}, {"counter": 1}, {"stream": 1}]
    masks = [dropped(native(), ones, 0.5, **change) for change in changes]
    masks += [np.roll(masks[0], lag) for lag in (1, 2, 64, 1024, 2**16)]
    correlations = np.corrcoef(masks) - np.eye(len(masks))
    assert np.abs(correlations).max() < 4.5 / np.sqrt(ones.size)
