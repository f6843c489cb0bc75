"""Attention's tiles and slices on CUDA: their bits, their count of products, and their grids."""

import numpy as np
import pytest
from support import launch
from support.attention_cases import Sizes, both_passes, hard_passes
from support.counting import counter
from support.grids import lowered, shaped
from support.on_device import assert_bits_of_the_cpu, launch_on_gpu

from graph.engines.cuda.launches import attention
from graph.engines.dtypes import bfloat16
from graph.verify.bits.operands import Maker

MIB = 2**20


@pytest.mark.parametrize(
    ("dtype", "tile", "hiding"),
    [
        ("float32", 64, "causal"),
        ("float32", 64, "mask"),
        ("float32", 32, "bias"),
        ("float32", 32, "padding"),
        ("float64", 64, "bias"),
        ("float64", 32, "mask"),
    ],
)
@pytest.mark.parametrize("ends", [(141, 5, 66), (140, 20, 68)], ids=["ragged", "quads"])
def test_each_tile_has_the_bits_of_the_cpu(
    gpu_in_both_orders, monkeypatch, dtype, tile, hiding, ends
):
    monkeypatch.setattr(attention, "TILES", (tile,))
    assert_bits_of_the_cpu(hard_passes(dtype, Sizes(2, 2, 1, 131, *ends), hiding))


@pytest.mark.parametrize(
    ("sizes", "rows", "slices"),
    [
        (Sizes(3, 2, 1, 9, 70, 3, 4), 40, 2),  # two groups, and then one
        (Sizes(2, 3, 1, 9, 70, 3, 4), 20, 4),  # two heads of a group, and then its third
        (Sizes(1, 4, 2, 135, 70, 3, 35), 64, 12),  # a head in three parts
        (Sizes(1, 2, 1, 70, 9, 3, 4), 0, 4),  # too little room for one tile
        (Sizes(2, 2, 1, 1, 300, 3, 260), 1, 4),
        (Sizes(1, 2, 1, 0, 5, 3, 4), 0, 1),  # no scores, but dk and dv are still written
    ],
)
@pytest.mark.parametrize("hiding", ["causal", "mask", "bias"])
def test_slices_have_the_bits_of_the_cpu(gpu, monkeypatch, sizes, rows, slices, hiding):
    monkeypatch.setattr(attention, "SLICE_SCORES", rows * -(-sizes.keys // 64) * 64)
    kernels = [grid.kernel for grid in both_lowered(sizes)[1].grids]
    assert kernels.count("attention_sums_kernel") == slices
    assert_bits_of_the_cpu(hard_passes("float32", sizes, hiding))


@pytest.mark.parametrize("dim", [3, 20])
def test_a_narrow_gradient_is_rounded_once_over_all_slices(gpu, monkeypatch, dim):
    monkeypatch.setattr(attention, "SLICE_SCORES", 0)
    m = Maker("float32")

    def given(*shape):
        return m.normal(*shape).astype(bfloat16()).astype("float32")

    for case in both_passes(Sizes(1, 2, 1, 70, 9, dim, dim), given, m.blank):
        launch.native(case.kernel, case.outs, case.ins, case.params)
    narrow = [np.empty_like(grad, bfloat16()) for grad in case.outs[:3]]
    ins = [*(x.astype(bfloat16()) for x in case.ins[:4]), *case.ins[4:]]
    launch_on_gpu(case.kernel, [*narrow, None], ins, case.params)
    for got, wide in zip(narrow, case.outs):
        assert got.tobytes() == wide.astype(bfloat16()).tobytes()


@pytest.fixture
def count_fmas(emulator, monkeypatch):
    """Gives a function that runs a case, and returns the multiply-adds of all its threads."""
    counting = "#define fmaf(a, b, c) (events++, fmaf(a, b, c))\n"
    return counter(monkeypatch, lambda text: counting + text)


def test_forward_takes_two_products_and_backward_five(count_fmas, monkeypatch):
    """The exponentials do not depend on a head's width, so two widths tell the products apart."""
    monkeypatch.setattr(attention, "TILES", (64,))
    m = Maker("float32")

    def products(queries=128, **options):
        counts = []
        for dim in (64, 192):
            passes = both_passes(
                Sizes(1, 1, 1, queries, 128, dim, dim), m.normal, m.blank, **options
            )
            counts.append([count_fmas(case) for case in passes])
        return list((np.array(counts[1]) - counts[0]) / (queries * 128 * (192 - 64)))

    assert products() == [2, 5]
    assert products(queries=1)[0] == 2
    assert products(causal=True) == [2 * 3 / 4, 5 * 3 / 4]  # three tiles of four
    halves = np.arange(128) // 64
    assert products(mask=(halves[:, None] == halves)[None, None]) == [2 / 2, 5 / 2]


def both_lowered(sizes):
    return [lowered(case) for case in both_passes(sizes, shaped, shaped, causal=True)]


@pytest.mark.parametrize(
    "sizes", [Sizes(8, 4, 4, 128, 128, 64, 64), Sizes(8, 12, 12, 1024, 1024, 64, 64)]
)
def test_every_grid_of_a_gpt_fills_the_multiprocessors(sizes):
    for to in both_lowered(sizes):
        assert min(grid.blocks for grid in to.grids) >= to.multiprocessors


@pytest.mark.parametrize("length", [1024, 5000, 16384])
def test_scratch_does_not_grow_with_the_square_of_the_length(length):
    forward, backward = both_lowered(Sizes(2, 16, 4, length, length, 128, 128))
    carried = length * (128 + 128) * 4
    assert forward.scratch_bytes <= 65 * MIB
    assert backward.scratch_bytes <= 129 * MIB + carried
