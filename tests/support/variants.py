"""The variants of the CUDA kernels, and the cases that together run them all."""

import re
from typing import NamedTuple

from graph.engines.cuda.launches import attention, convolution, matmul
from graph.verify.bits.edge_cases import row_edges
from graph.verify.bits.kernel_cases import FAMILIES
from graph.verify.bits.operands import Case


class Variant(NamedTuple):
    """Code that some launches run and others do not."""

    kernel: str
    bits: int
    tile: tuple = ()


def _matmul_tile(grid):
    macros = (rf"#define {field.upper()} (\d+)" for field in matmul.Tile._fields)
    return tuple(int(re.search(macro, grid.module.form)[1]) for macro in macros)


def _in_both_widths(tiles):
    return dict.fromkeys((32, 64), tiles)


_ATTENTION = lambda grid: (grid.arguments[1].tile,), _in_both_widths([*zip(attention.TILES)])
TILED = {
    "matmul_kernel": (_matmul_tile, {8 * it.itemsize: matmul.TILES[it] for it in matmul.TILES}),
    "conv2d_kernel": (lambda grid: grid.arguments[-1], _in_both_widths(convolution.SWEEP_TILES)),
    "conv2d_dw_kernel": (
        lambda grid: grid.arguments[-1],
        _in_both_widths(convolution.WEIGHT_TILES),
    ),
    "attention_dots_kernel": _ATTENTION,
    "attention_sums_kernel": _ATTENTION,
}
"""For each kernel that has tiles: how to tell a grid's, and all that it has for each width."""


def variant_of(grid):
    tile = TILED[grid.kernel][0](grid) if grid.kernel in TILED else ()
    return Variant(grid.kernel, grid.module.bits, tile)


def whole_tiles(m):
    """With two multiprocessors, operands of nearly two tiles get that tile."""
    for tile in matmul.TILES[m.dtype]:
        rows, n = 2 * tile.rows - 1, tile.columns - 1
        yield Case("matmul", [m.blank(rows, n)], [m.normal(rows, 9), m.normal(9, n)], (None,))
    window = 1, 1, 0, 0, 1, 1, 1
    for outs, pixels in convolution.SWEEP_TILES:
        x, y = m.normal(1, 3, 2, pixels - 1), m.blank(1, outs - 1, 2, pixels - 1)
        yield Case("conv2d", [y], [x, m.normal(outs - 1, 3, 1, 1), None], window)
    for outs, ins in convolution.WEIGHT_TILES:
        g, x = m.normal(2, outs - 1, 1, 5), m.normal(2, ins - 1, 1, 5)
        yield Case("conv2d_dw", [m.blank(outs - 1, ins - 1, 1, 1)], [g, x], window)
    for tile in attention.TILES:
        q, k, v, g = (m.normal(2, tile - 1, tile - 3) for _ in range(4))
        out, *grads = (m.blank(*q.shape) for _ in range(4))
        stats, params = m.blank(2, 1, tile - 1, 2), (1, 1, 1, 0.1, 0.0, 0)
        yield Case("attention", [out, stats], [q, k, v, None, None, None], params)
        yield Case("attention_grad", [*grads, None], [g, q, k, v, stats, None, None, None], params)


def long_channels(m):
    yield Case("batch_stats", [m.blank(1), m.blank(1)], [m.normal(70, 1, 1000)])


VARIANT_FAMILIES = [*FAMILIES, row_edges, whole_tiles, long_channels]
