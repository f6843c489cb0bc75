"""Layer norm, RMS norm and batch norm."""

from __future__ import annotations

from typing import Any

from graph.engines.cuda.lowering import CONSTANTS, THREADS, WARP, Lowering, floats_of
from graph.engines.dtypes import FLOAT64
from graph.engines.gpu.lowering import ceil_div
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


def _by_channel(
    to: Lowering, name: str, g: Tensor | None, x: Tensor, mean: Tensor | None, *arguments: Any
) -> None:
    """A grid with a block for each channel, which adds the sums of its chunks. Where channels are
    few and long, an earlier grid spreads the chunks over the multiprocessors."""
    outer, channels, inner = x.shape
    lanes = CONSTANTS["SUM_LANES"]
    chunks = ceil_div(outer * ceil_div(inner, lanes) * lanes, CONSTANTS["SUM_CHUNK"])
    terms, sums = (x.shape, floats_of(g), floats_of(x), mean), None
    if chunks * lanes > 2 * THREADS and channels < 2 * to.multiprocessors:
        sums = to.scratch((chunks, channels, 2), FLOAT64)
        to.threads("batch_norm.batch_chunk_sums", x.dtype, chunks * channels * lanes, sums, terms)
    threads = min(max(ceil_div(chunks * lanes, WARP), 1) * WARP, THREADS)
    to.blocks(name, x.dtype, channels, *arguments, sums, terms, threads=threads)


def batch_stats(to: Lowering, mean: Tensor, variance: Tensor, x: Tensor) -> None:
    _by_channel(to, "batch_norm.batch_stats", None, x, None, mean, variance)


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
    slopes = to.scratch((mean.size, 2), mean.dtype)
    _by_channel(to, "batch_norm.batch_slopes", g, x, mean, slopes, dweight, dbias, rstd)
    if dx is not None:
        terms = x.shape, floats_of(g), floats_of(x), mean
        threads = ceil_div(x.size, CONSTANTS["BATCH_NORM_PER_THREAD"])
        arguments = floats_of(dx), slopes, scale, terms
        to.threads("batch_norm.batch_norm_grad", x.dtype, threads, *arguments)


LOWERINGS = [norm, norm_grad, batch_stats, batch_norm_grad]
