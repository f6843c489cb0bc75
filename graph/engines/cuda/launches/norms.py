"""Layer norm, RMS norm and batch norm."""

from __future__ import annotations

from graph.engines.cuda.lowering import CONSTANTS, WARP, Lowering, ceil_div, floats_of
from graph.engines.dtypes import FLOAT64
from graph.engines.tensor import Tensor


def norm(
    to: Lowering,
    y: Tensor,
    stats: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
) -> None:
    operands = floats_of(y), stats, *map(floats_of, (x, weight, bias))
    to.rows("norm.norm", x.dtype, x.shape, *operands, x.shape[1], eps, center)


def norm_grad(
    to: Lowering,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    g: Tensor,
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    addend: Tensor | None,
    center: bool,
) -> None:
    (rows, n), dtype, ins = x.shape, stats.dtype, (floats_of(g), floats_of(x))
    if dweight is not None or dbias is not None:
        blocks = ceil_div(rows, CONSTANTS["NORM_BLOCK_ROWS"])
        sums, outs = to.scratch((blocks, 2, n), dtype), map(floats_of, (dweight, dbias))
        to.blocks(
            "norm.norm_block_sums", dtype, blocks * ceil_div(n, WARP), sums, *ins, stats, rows, n
        )
        to.blocks("norm.norm_add_blocks", dtype, ceil_div(2 * n, WARP), *outs, sums, blocks, n)
    if dx is not None:  # last, since it may overwrite g
        operands = floats_of(dx), *ins, floats_of(weight), stats, floats_of(addend)
        to.rows("norm.norm_grad", dtype, x.shape, *operands, n, center)


def _chunk_sums(to: Lowering, g: Tensor | None, x: Tensor, mean: Tensor | None) -> Tensor:
    outer, channels, inner = x.shape
    lanes = CONSTANTS["SUM_LANES"]
    chunks = ceil_div(outer * ceil_div(inner, lanes) * lanes, CONSTANTS["SUM_CHUNK"])
    sums = to.scratch((chunks, channels, 2), FLOAT64)
    threads, ins = chunks * channels * lanes, (floats_of(g), floats_of(x), mean)
    to.threads("batch_norm.batch_chunk_sums", x.dtype, threads, sums, *ins, x.shape)
    return sums


def batch_stats(to: Lowering, mean: Tensor, variance: Tensor, x: Tensor) -> None:
    ins = _chunk_sums(to, None, x, None), floats_of(x)
    to.threads("batch_norm.batch_stats", x.dtype, mean.size, mean, variance, *ins, x.shape)


def batch_norm_grad(
    to: Lowering,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    scale: Tensor,
) -> None:
    sums, slopes = _chunk_sums(to, g, x, mean), to.scratch((mean.size, 2), mean.dtype)
    outs = slopes, dweight, dbias
    to.threads("batch_norm.batch_slopes", x.dtype, mean.size, *outs, sums, rstd, x.shape)
    if dx is not None:
        operands = *map(floats_of, (dx, g, x)), mean, slopes, scale
        to.threads("batch_norm.batch_norm_grad", x.dtype, x.size, *operands, x.shape)


LOWERINGS = [norm, norm_grad, batch_stats, batch_norm_grad]
