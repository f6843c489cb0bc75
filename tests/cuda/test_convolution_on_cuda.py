"""Convolution and batch norm on CUDA: the bits of each variant, the main loops, and the grids."""

import re
from math import prod

import numpy as np
import pytest
from support.on_device import assert_bits_of_the_cpu, grids_of, launch_on_gpu

from graph.engines.cuda import compiler
from graph.engines.cuda.launches import convolution
from graph.verify.bits.operands import Case, Maker

DTYPES = ("float32", "float64")


def three_passes(given, blank, x, outs, taps, stride=(1, 1), pad=(0, 0), dilation=(1, 1), groups=1):
    """given(*shape) makes an input, and blank(*shape) an output."""
    axes = zip(x[2:], taps, stride, pad, dilation)
    y = x[0], outs, *((n + 2 * p - (t - 1) * d - 1) // s + 1 for n, t, s, p, d in axes)
    x, weight, g = given(*x), given(outs, x[1] // groups, *taps), given(*y)
    params = *stride, *pad, *dilation, groups
    return (
        Case("conv2d", [blank(*y)], [x, weight, given(outs)], params),
        Case("conv2d_dx", [blank(*x.shape)], [g, weight], params),
        Case("conv2d_dw", [blank(*weight.shape)], [g, x], params),
    )


def random_passes(dtype, *sizes, **options):
    m = Maker(dtype)
    return three_passes(m.normal, m.blank, *sizes, **options)


def unwritten(*shape):
    return np.empty(shape, "float32")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tile", convolution.SWEEP_TILES, ids=str)
def test_each_tile_has_the_bits_of_the_cpu(gpu_in_both_orders, monkeypatch, dtype, tile):
    """Each product has several tiles both ways, the last of them not full, and a sum of blocks."""
    monkeypatch.setattr(convolution, "SWEEP_TILES", (tile,))
    if tile in convolution.WEIGHT_TILES:
        monkeypatch.setattr(convolution, "WEIGHT_TILES", (tile,))
    ins, outs = max(tile[0] + 1, 33), max(tile[0] + 3, 35)
    assert_bits_of_the_cpu(random_passes(dtype, (2, ins, 12, 11), outs, (3, 2), pad=(1, 1)))


DEPTHWISE = {
    "columns in two rounds": {"x": (2, 9, 5, 37), "outs": 9, "taps": (3, 3), "groups": 9},
    "columns of one channel": {"x": (3, 1, 30, 5), "outs": 1, "taps": (3, 3), "stride": (2, 2)},
    "several blocks of pixels": {"x": (2, 11, 13, 12), "outs": 11, "taps": (5, 5), "groups": 11},
    "several blocks of taps": {"x": (1, 2, 14, 15), "outs": 2, "taps": (14, 15), "groups": 2},
    "two channels to three": {"x": (2, 4, 6, 7), "outs": 6, "taps": (2, 3), "groups": 2},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", DEPTHWISE)
def test_narrow_groups_take_no_tiles_and_have_the_bits_of_the_cpu(gpu_in_both_orders, dtype, name):
    passes = random_passes(dtype, **DEPTHWISE[name], pad=(1, 1))
    assert all(grids_of(case)[0].kernel.startswith("depthwise") for case in passes)
    assert_bits_of_the_cpu(passes)


@pytest.mark.parametrize("large", [False, True])
def test_random_layers_have_the_bits_of_the_cpu(gpu, monkeypatch, large):
    """Among them are strides with more phases than a grid takes, and phases that no tap meets."""
    if large:
        monkeypatch.setattr(convolution, "LARGE_OFFSET", 0)
    rng = np.random.default_rng(0)
    for _ in range(25):
        batch, groups, ins, outs = rng.integers(1, [3, 4, 6, 6]).tolist()
        taps, dilation = rng.integers(1, 5, (2, 2))
        stride, pad = rng.choice([1, 1, 2, 2, 3, 4, 6, 11], 2), rng.integers(0, 4, 2)
        plane = (taps - 1) * dilation + rng.integers(1, 12, 2)
        window = (it.tolist() for it in (taps, stride, pad, dilation))
        x = batch, groups * ins, *plane.tolist()
        passes = random_passes("float32", x, groups * outs, *window, groups)
        if rng.random() < 0.3:  # the zeros of the padding are terms too
            passes[0].ins[1].flat[0] = passes[1].ins[0].flat[0] = np.inf
        assert_bits_of_the_cpu(passes)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_position_past_32_bits_does_not_wrap_into_the_plane(gpu, groups):
    """Only the first of five taps meets x. The last lies 2**32 farther on."""
    m = Maker("float32")
    x, g, weight = m.normal(2, 4, 3, 3), m.normal(2, 4, 3, 3), m.normal(4, 4 // groups, 5, 1)

    def results(weight):
        y, dx, dweight = m.blank(*g.shape), m.blank(*x.shape), m.blank(*weight.shape)
        params = 1, 1, 0, 0, 2**30, 1, groups
        launch_on_gpu("conv2d", [y], [x, weight, None], params)
        launch_on_gpu("conv2d_dx", [dx], [g, weight], params)
        launch_on_gpu("conv2d_dw", [dweight], [g, x], params)
        return y, dx, dweight

    y, dx, dweight = results(weight[:, :, :1].copy())
    expected = y, dx, np.pad(dweight, ((0, 0), (0, 0), (0, 4), (0, 0)))
    for got, want in zip(results(weight), expected):
        assert np.array_equal(got, want)


@pytest.mark.parametrize(("channels", "side"), [(16, 32), (32, 16), (64, 8)])
def test_the_tiles_of_resnet_20_are_full_and_busy_an_h100(channels, side):
    passes = three_passes(
        unwritten, unwritten, (64, channels, side, side), channels, (3, 3), pad=(1, 1)
    )
    for case in passes:
        grid = grids_of(case)[0]
        rows, _ = tile = grid.arguments[-1]
        assert grid.blocks >= 128 and channels % rows == 0
        if case.kernel != "conv2d_dw":
            assert grid.blocks * prod(tile) == case.outs[0].size


def test_a_strided_input_gradient_takes_each_tap_in_one_phase():
    sizes = (1, 16, 32, 32), 32, (3, 3), (2, 2), (1, 1)
    (grid,) = grids_of(three_passes(unwritten, unwritten, *sizes)[1])
    for count, *phases, _ in grid.arguments[1][-2:]:
        assert count == 2 and [phase.taps.length for phase in phases] == [1, 2]


def innermost_loops(ptx):
    """The text of each loop that has a multiply-add, and no other such loop inside it."""
    labels = {found[1]: found.start() for found in re.finditer(r"^(\$\w+):", ptx, re.MULTILINE)}
    jumps = re.finditer(r"bra(?:\.uni)?\s+(\$\w+);", ptx)
    spans = [(labels[jump[1]], jump.end()) for jump in jumps]
    loops = [(start, end) for start, end in spans if "fma." in ptx[start:end]]
    return [
        ptx[start:end]
        for start, end in loops
        if not any(start < first and last <= end for first, last in loops)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "tiles"), [("conv", convolution.SWEEP_TILES), ("conv_dw", convolution.WEIGHT_TILES)]
)
def test_no_main_loop_divides_or_uses_local_memory(module, tiles):
    pytest.importorskip("cupy")
    _, ptx = compiler.compile_source(compiler.source(compiler.Module(module, 32)), 90)
    loops = innermost_loops(ptx)
    assert len(loops) >= len(tiles) + 3  # the tile of a large layer, and two depthwise loops
    for loop in loops:
        assert "ld.global" in loop and not re.search(r"\b(div|rem)\.|\.local", loop)


def batch_norm(given, blank, *shape):
    x, g, channels = given(*shape), given(*shape), shape[1]
    mean, grads = blank(channels), [g, blank(channels), blank(channels)]
    return (
        Case("batch_stats", [mean, blank(channels)], [x]),
        Case("batch_norm_grad", grads, [g, x, mean, given(channels), given(channels)]),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (37, 2, 1024),  # two rounds of chunks in a block
        (9, 3, 511),  # samples end inside a batch of loads, and with padding
        (3, 2, 4099),  # a sample is longer than a chunk
        (70, 2, 1000),  # the chunks have a grid of their own
        (33000, 1, 2),  # and are more than a block has threads
    ],
)
def test_batch_norm_has_the_bits_of_the_cpu(gpu_in_both_orders, dtype, shape):
    m = Maker(dtype)
    assert_bits_of_the_cpu(batch_norm(m.normal, m.blank, *shape))


@pytest.mark.parametrize(
    ("shape", "grids"), [((64, 16, 1024), [1, 2]), ((64, 64, 64), [1, 2]), ((64, 16, 4096), [2, 3])]
)
def test_batch_norm_spends_a_grid_on_chunks_only_for_long_channels(shape, grids):
    assert [len(grids_of(case)) for case in batch_norm(unwritten, unwritten, *shape)] == grids
