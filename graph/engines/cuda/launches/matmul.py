"""Matrix products: the choice of a tile, and the form and the arguments of matmul.cu."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from graph.engines.cuda.forms import access, is_wide, macros, program_form
from graph.engines.cuda.launches.programs import mapping, operand
from graph.engines.cuda.lowering import Lowering
from graph.engines.dtypes import DTYPE_TABLE, FLOAT32, FLOAT64, widened
from graph.engines.gpu.lowering import ceil_div
from graph.engines.program import Program, single
from graph.engines.tensor import Tensor

_RUN = 4  # the most elements that a thread loads or stores at once


class Tile(NamedTuple):
    """A block has `rows` x `columns` results, and each of its threads `mr` x `nr`. A small tile has
    deep panels, so that the arithmetic on one lasts about as long as the loads of the next."""

    rows: int
    columns: int
    mr: int
    nr: int
    depth: int

    @property
    def threads(self) -> int:
        return self.rows // self.mr * (self.columns // self.nr)


_SMALL = Tile(64, 32, 4, 4, 32), Tile(16, 32, 2, 2, 64), Tile(8, 16, 1, 1, 128)
_LARGEST, _MEDIUM = Tile(128, 128, 8, 8, 16), Tile(64, 64, 4, 4, 16)
TILES = {
    FLOAT32: (_LARGEST, Tile(128, 64, 8, 4, 16), _MEDIUM, *_SMALL),
    # Here each number takes two registers, and twice the shared memory.
    FLOAT64: (_MEDIUM, *[it._replace(depth=it.depth // 2) for it in _SMALL]),
}

_LINE_COST = 12  # about what it takes to bring one element of a factor to a block, in multiply-adds


@lru_cache(maxsize=1024)
def best_tile(tiles: tuple[Tile, ...], batch: int, m: int, n: int, multiprocessors: int) -> Tile:
    """The tile that leaves the busiest multiprocessor the least work. No result depends on it."""

    def work(tile: Tile) -> int:
        blocks = batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
        each = tile.rows * tile.columns + _LINE_COST * (tile.rows + tile.columns)
        return ceil_div(blocks, multiprocessors) * each

    return min(tiles, key=work)


class _FactorForm(NamedTuple):
    """As in factor.cuh."""

    dtype: int
    along_inner: bool
    wide: bool


def _factor_form(t: Tensor) -> _FactorForm:
    """How threads fetch a factor (..., lines, k), whose lines are a's rows or b's columns."""
    axis = -1 if t.shape[-2] == 1 or abs(t.strides[-1]) <= abs(t.strides[-2]) else -2
    wide = t.shape[axis] % _RUN == 0 and is_wide(t, axis, _RUN)
    return _FactorForm(DTYPE_TABLE[t.dtype].id, axis == -1, wide)


def matmul(
    to: Lowering,
    outs: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    extras: Sequence[Tensor],
    program: Program | None,
    accumulates: bool = False,
) -> None:
    if not outs[0].size:
        return
    *batch, m, n = shape = outs[0].shape
    k, dtype = a.shape[-1], widened(a.dtype)
    program = program or single(None, dtype, (None,))
    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    extras = [t.broadcast(shape) for t in extras]
    tile = best_tile(TILES[dtype], prod(batch), m, n, to.multiprocessors)

    run = min(tile.nr, _RUN)
    stores, loads = (tuple([access(t, run, n % run == 0) for t in it]) for it in (outs, extras))
    factors = _factor_form(a), _factor_form(b.swapped())
    # A long epilogue is compiled for one run at a time. The largest tile's sums take half of the
    # registers that let two blocks share a multiprocessor, so only the plainest forms get two.
    is_short = len(extras) <= 2 and len(outs) <= 2 and len(program.steps) <= 4
    is_wide_only = all(it.wide for it in factors) and all(it.wide for it in stores + loads)
    is_plain = is_short and is_wide_only and not accumulates
    is_largest = tile == _LARGEST
    form = program_form(program, len(shape), stores, loads) + macros(
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        MR=tile.mr,
        NR=tile.nr,
        DEPTH=tile.depth,
        A_FORM=factors[0],
        B_FORM=factors[1],
        ACCUMULATES=accumulates,
        WIDE_START=accumulates and stores[0].wide,
        RUNS_AT_ONCE=(2 if is_largest else 4) if is_short else 1,
        RESIDENT=2 if is_largest and is_plain else 1,
    )
    grid = *batch, ceil_div(m, tile.rows), ceil_div(n, tile.columns)
    arguments = mapping(program, grid, outs, extras), operand(a), operand(b), m, n, k
    to.blocks("matmul.matmul", dtype, prod(grid), *arguments, threads=tile.threads, form=form)


def matmul_accumulate(to: Lowering, c: Tensor, a: Tensor, b: Tensor) -> None:
    matmul(to, [c], a, b, (), None, accumulates=True)


LOWERINGS = [matmul, matmul_accumulate]
