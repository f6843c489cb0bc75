"""Attention's tiles and slices on wgpu: their results, their bits and their scratch."""

from dataclasses import replace

import numpy as np
import pytest
from support.attention_cases import Sizes, both_passes, hard_passes
from support.grids import shaped
from support.on_device import assert_near_the_reference
from support.on_wgpu import GPU_LIMITS, lowered, new_engine

from graph.engines.dtypes import bfloat16
from graph.engines.wgpu.launches import attention, tiles
from graph.engines.wgpu.launches.tiles import Tiling
from graph.verify.bits.operands import Maker, Mirror

MIB = 2**20


def results_of(cases, small=False):
    mirror = Mirror(new_engine(small))
    for case in cases:
        mirror.launch(case.kernel, case.outs, case.ins, case.params)
    return [mirror.read(out) for case in cases for out in case.outs if out is not None]


def bits_of(cases, small=False):
    return [np.where(x != x, np.nan, x).tobytes() for x in results_of(cases, small)]


def use_tiling(retune, *it):
    retune(tiles, "tiling", lambda *_: Tiling(*it))


@pytest.mark.parametrize("hiding", ["causal", "mask", "padding", "bias"])
def test_tiles_and_slices_change_no_bit(retune, hiding):
    def passes():
        return hard_passes("float32", Sizes(2, 6, 2, 67, 77, 5, 18), hiding)

    assert_near_the_reference(new_engine(), passes(), np.float32)
    want = bits_of(passes())
    for it in (1, 8, 16, 2), (4, 16, 16, 4), (4, 64, 64):
        use_tiling(retune, *it)
        assert bits_of(passes()) == want, it
    # A sample, a group, two heads of a group and then its third, and half a head.
    for rows in 6 * 67, 3 * 67, 2 * 67, 40:
        retune(attention, "SLICE_SCORES", rows * 77)
        assert bits_of(passes()) == want, rows


@pytest.mark.parametrize("queries", [1, 21, 45])
def test_grids_over_parts_of_a_sum_change_no_bit(retune, queries):
    m = Maker("float32")
    sizes = Sizes(1, 3, 1, queries, 37, 31, 30)
    passes = both_passes(sizes, m.normal, m.blank, causal=True)
    want = bits_of(passes)
    retune(attention, "MAX_INNER", 13)
    assert bits_of(passes) == want


@pytest.mark.parametrize(
    "sizes",
    [Sizes(1, 1, 1, 1, 300_000, 1, 1), Sizes(1, 10, 1, 30_000, 1, 1, 1)],
    ids=["keys", "queries"],
)
def test_sums_may_be_longer_than_a_thread_may_loop(sizes):
    """With q and k all zero, the weights are equal and every sum is exact."""
    m = Maker("float32")
    forward, backward = both_passes(sizes, lambda *shape: np.ones(shape, np.float32), m.blank)
    _, q, k, v = backward.ins[:4]
    q[...] = k[...] = 0
    v[:, sizes.keys // 2 :] = 3
    out, stats, *_, dv = results_of([forward, backward])
    np.testing.assert_array_equal(stats[..., 1], np.float32(1 / sizes.keys))
    np.testing.assert_allclose(out, v.mean(), 2e-7)
    np.testing.assert_allclose(dv, sizes.heads * sizes.queries / sizes.keys, 2e-7)


@pytest.mark.parametrize("sizes", [Sizes(1, 2, 1, 0, 5, 3, 4), Sizes(2, 2, 1, 9, 4, 3, 4)])
def test_keys_that_no_query_sees_and_queries_that_see_no_key(sizes):
    m = Maker("float32")
    passes = both_passes(sizes, m.normal, m.blank, causal=True)
    assert_near_the_reference(new_engine(), passes, np.float32)


def test_scores_of_more_than_all_pages_run_within_small_limits():
    passes = hard_passes("float32", Sizes(1, 2, 1, 150, 230, 2, 2), "causal")
    assert bits_of(passes) == bits_of(passes, small=True)


def test_a_single_query_has_the_bits_that_it_has_among_others():
    m, sizes = Maker("float32"), Sizes(2, 4, 2, 70, 70, 8, 6)
    forward = both_passes(sizes, m.normal, m.blank, causal=True)[0]
    among_others = results_of([forward])[0]
    q, k, v = forward.ins[:3]
    for query in 0, 41, 69:
        # Its keys lie in a cache, with a gap in them, and NaN in all the other rows.
        rows = 3 + np.arange(query + 1) + 5 * (np.arange(query + 1) > 20)
        caches = [m.blank(2, 300, x.shape[2]) for x in (k, v)]
        caches[0][:, rows], caches[1][:, rows] = k[:, : query + 1], v[:, : query + 1]
        mask = np.broadcast_to(np.isin(np.arange(300), rows), (2, 4, 1, 300))
        ins = [q[:, query : query + 1], *caches, mask, None, None]
        alone = replace(forward, outs=[m.blank(2, 1, 24), m.blank(2, 4, 1, 2)], ins=ins)
        assert results_of([alone])[0].tobytes() == among_others[:, query].tobytes()


def test_a_narrow_gradient_is_rounded_once_over_all_slices(retune):
    retune(attention, "SLICE_SCORES", 9 * 8)
    m = Maker("float32")
    forward, backward = both_passes(Sizes(1, 2, 1, 20, 9, 3, 3), m.normal, m.blank)
    narrow = replace(backward, outs=[*(x.astype(bfloat16()) for x in backward.outs[:3]), None])
    results = results_of([forward, backward, narrow])
    for wide, got in zip(results[2:5], results[5:], strict=True):
        assert got.tobytes() == wide.astype(bfloat16()).tobytes()


def test_tiles_that_the_causal_order_hides_are_not_computed(retune):
    use_tiling(retune, 4, 16, 16)
    m, mirror = Maker("float32"), Mirror(new_engine())
    case = both_passes(Sizes(1, 1, 1, 48, 48, 4, 4), m.normal, m.blank, causal=True)[0]
    scores = m.blank(48, 48)
    launch = mirror.launch_of(case.kernel, case.outs, case.ins, case.params)
    mirror.engine.prepare([replace(launch, scratch=mirror.tensor(scores))], False).queue()
    tile = np.arange(48) // 16
    np.testing.assert_array_equal(np.isnan(mirror.read(scores)), tile[:, None] < tile)


def both_lowered(sizes):
    return [lowered(case) for case in both_passes(sizes, shaped, shaped, causal=True)]


@pytest.mark.parametrize(
    "sizes", [Sizes(8, 4, 4, 128, 128, 32, 32), Sizes(1, 12, 12, 1024, 1024, 64, 64)]
)
def test_every_grid_of_a_gpt_fills_a_gpu(sizes):
    forward, backward = both_lowered(sizes)
    assert (len(forward.grids), len(backward.grids)) == (3, 6)
    assert min(grid.groups for grid in forward.grids + backward.grids) >= GPU_LIMITS.cores


@pytest.mark.parametrize("length", [1024, 5000, 16384])
def test_scratch_does_not_grow_with_the_square_of_the_length(length):
    forward, backward = both_lowered(Sizes(1, 4, 2, length, length, 128, 128))
    assert forward.scratch_bytes <= 64 * MIB and backward.scratch_bytes <= 128 * MIB
