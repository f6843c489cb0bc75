"""The norms, softmax and cross-entropy, and the one reduction of rows under them."""

from functools import partial

import numpy as np
import pytest
from support import launch, rows
from support.narrow import assert_rounds_once, may_be_narrow
from support.narrow_rows import check_narrow_addend
from support.on_wgpu import new_engine
from support.rows import assert_same_bits, normal, poisoned

from graph.engines.errors import BadIndexError
from graph.engines.wgpu.launches import LOWERINGS
from graph.engines.wgpu.launches.rows import Rows
from graph.verify.bits.edge_cases import row_edges
from graph.verify.bits.kernel_cases import cases, norms, softmaxes
from graph.verify.bits.operands import Mirror


def run_on(engine, kernel, outs, ins, params=()):
    """Like `launch.native`: it leaves the results in `outs`."""
    mirror = Mirror(engine)
    mirror.launch(kernel, outs, ins, params)
    for out in outs:
        if out is not None:
            out[...] = mirror.read(out)


@pytest.fixture(scope="module")
def run():
    return partial(run_on, new_engine())


def assert_near(found, expected, what=""):
    """Infinities and NaNs must match."""
    for got, want in zip(found, expected, strict=True):
        if got is not None:
            scale = np.abs(want).max(where=np.isfinite(want), initial=0)
            np.testing.assert_allclose(got, want, 0, 2e-6 * scale, err_msg=what)


def softmax(run, x, g):
    return rows.softmax(run, x, g, 0)


def layer_norm(run, x, g):
    return rows.norm(run, x, g, *normal(3, (2, x.shape[1]), "f4"), 1)


def cross_entropy(run, x, g):
    targets = np.where(np.arange(len(x)) % 3 == 1, -100, np.arange(len(x)) % max(x.shape[1], 1))
    targets[: len(x) * (not x.size)] = -100
    return rows.cross_entropy(run, x, targets, np.array(2, "f4"), 2)


def batch_norm(run, x, g):
    return rows.batch_norm(run, x + 3, g)


def operands(*shape):
    return normal(0, shape, "f4"), normal(1, shape, "f4") + 1


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (softmax, [(2, 0), (700, 3), (2, 40_000)]),
        (layer_norm, [(2, 0), (2, 40_000), (9000, 19)]),
        (cross_entropy, [(2, 0), (3, 40_000), (5000, 3)]),
        (batch_norm, [(9, 21, 6), (7, 2, 5000), (3000, 19, 1)]),
    ],
)
def test_empty_short_and_split_rows_match_the_cpu(run, function, shapes):
    for shape in shapes:
        x, g = operands(*shape)
        assert_near(function(run, x, g), function(rows.native(), x, g), str(shape))


def test_a_row_of_millions_is_split_twice(run):
    x = normal(0, (1, 2**21 + 5), "f4")
    x[0, -1] = 14  # about a quarter of the sum
    found, expected = poisoned(1, "f4"), poisoned(1, "f4")
    run("softmax", [found], [x], (2,))
    launch.native("softmax", [expected], [x], (2,))
    assert_near([found], [expected])


def test_small_limits_change_no_bit_although_they_split_the_rows(run):
    assert Rows(1, 4100).is_split(64) and not Rows(1, 4100).is_split(256)
    x, g = operands(1, 4100)
    small = partial(run_on, new_engine(small=True))
    assert_same_bits(layer_norm(small, x, g), layer_norm(run, x, g))


def test_the_longest_share_of_a_thread_gives_the_bits_of_a_split_row(run, retune):
    x, g = operands(1, 256 * 1024 - 7)
    split = softmax(run, x, g)
    retune("graph.engines.wgpu.launches.rows._BUSY_THREADS", 0)
    assert not Rows(*x.shape).is_split(256)
    assert_same_bits(softmax(run, x, g), split)


@pytest.mark.parametrize("padding", [(0, 5), (3, 0), (13, 200), (9001, 20_000)])
def test_padding_and_other_rows_change_no_bit_of_a_softmax(run, padding):
    x, g = operands(3, 45)
    padded = np.pad(x, ((0, 0), padding), constant_values=-np.inf), np.pad(g, ((0, 0), padding))
    for kind in (0, 1):
        inside = [a[2:, padding[0] :][:, :45] for a in rows.softmax(run, *padded, kind)]
        assert_same_bits(inside, rows.softmax(run, x[2:], g[2:], kind))


def test_the_total_loss_has_the_bits_of_a_float64_sum_wherever_ignored_rows_lie(run):
    x, targets = normal(0, (5000, 3), "f4"), np.where(normal(1, 5000, "f4") > 0, 2, -100)
    losses, _ = rows.cross_entropy(run, x, targets, np.ones(5000, "f4"), 0)
    total, _ = rows.cross_entropy(run, x, targets, np.ones((), "f4"), 1)
    assert total == np.float32(losses.sum(dtype=float))


def test_infinities_and_nans_go_where_they_do_on_the_cpu(run):
    for case in cases(row_edges, "float32"):
        if case.kernel in LOWERINGS and case.kernel not in ("reduce", "cumulate"):
            found = [out.copy() for out in case.outs]
            run(case.kernel, found, case.ins, case.params)
            launch.native(case.kernel, case.outs, case.ins, case.params)
            for got, want in zip(found, case.outs):
                kinds = [np.where(np.isfinite(it), 0, it) for it in (got, want)]
                np.testing.assert_array_equal(*kinds, f"{case.kernel} {case.params} {got.shape}")


def test_a_small_variance_survives_a_large_mean_and_a_first_element_far_from_it(run):
    x = normal(0, (50, 2, 30), "f4") + 10_000
    x[0, 0, 0] = 9000
    mean, variance, *_ = rows.batch_norm(run, x, x)
    np.testing.assert_allclose(mean, x.mean((0, 2), float), 1e-7)
    np.testing.assert_allclose(variance, x.var((0, 2), float), 1e-6)


def test_bfloat16_is_read_where_it_lies_and_rounded_once(run):
    by_kernel = {}
    for case in (*cases(softmaxes, "float32"), *cases(norms, "float32")):
        launch.native(case.kernel, case.outs, case.ins, case.params)  # for the case after it
        if case.ins[0].shape in ((3, 33), (5, 3, 37)):
            by_kernel[case.kernel] = case
    assert len(by_kernel) == 8
    for case in by_kernel.values():
        assert_rounds_once(run, case, may_be_narrow(case))
    check_narrow_addend(run)


def test_a_bad_target_is_reported_and_nothing_is_written():
    mirror, outs = Mirror(new_engine()), [np.ones((), "f4"), np.ones((3, 2), "f4"), np.array(1)]
    ins = [np.zeros((3, 4), "f4"), np.array([-100, 2**32 + 1, 4])]
    with pytest.raises(BadIndexError) as caught:
        mirror.launch("cross_entropy", outs, ins, (-100, 2))
    assert (caught.value.value, caught.value.limit) == (2**32 + 1, 4)
    assert all((mirror.read(out) == 1).all() for out in outs)
