"""Runs a linear head and its cross-entropy in tiles of rows, so that the logits never exist whole.

This file finds the heads and sizes their tiles, and `tiling.py` does the rest. Ops on the logits
that treat each row alone, such as a cast, a shift or a soft cap, run on the tiles too. The logits
stay whole if the step returns them, or if a custom node or a sum over rows reads them. The gradient
of a short bias is such a sum.

The count of the targets moves before the tiles, and the sum of the losses after them, so that
backward can run on a tile while it exists. The weight's gradient continues its sums from one tile
to the next, and so keeps its bits. The tiles are written out in the trace, so that later passes
need know nothing of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from graph.compile.ir import Trace, buffers, flops_of, is_kernel
from graph.compile.passes.axes import CONTINUED_BY
from graph.compile.passes.splitting import Cuts
from graph.compile.passes.tiling import tiled
from graph.compile.record.tracer import planned
from graph.engines.base import Engine
from graph.engines.dtypes import widened
from graph.engines.launch import Launch
from graph.engines.native import NativeEngine
from graph.engines.row_losses import ROW_LOSSES
from graph.engines.tensor import Tensor


class Tiling(NamedTuple):
    least_logits: int
    """Logits of no more bytes than this stay whole."""
    least_bytes: int
    """A tile has at least this many."""
    rows: int
    """A tile's number of rows is a multiple of this."""
    features: int
    """A tile has at least `rows` rows for every this many features of the input. Each tile reads
    the weight twice and rewrites its gradient, so a wider head needs taller tiles."""
    most_tiles: int


TILINGS = Tiling(16 << 20, 4 << 20, 120, 256, 32), Tiling(2 << 20, 256 << 10, 24, 256, 128)
"""The first costs little time. The second is for a budget that the first cannot meet."""
_GPU_ROWS = 8
"""A GPU first tries tiles of this many times the rows. No product splits its sums, so a short
tile's input gradient would leave most of its multiprocessors idle."""


def with_tiled_heads(trace: Trace, engine: Engine) -> Iterator[Trace]:
    """The trace under the first tiling, and then under each that makes a difference."""
    small = min(it.least_logits for it in TILINGS) // 2  # a loss may read a slice of its logits
    losses = [it for it in trace.instructions if it.kernel in ROW_LOSSES]
    losses = [it for it in losses if it.ins[0].nbytes > small]
    products = {it: _product_before(it, trace) for it in losses if _keeps_bits(engine, it)}
    taller = TILINGS[0]._replace(rows=_GPU_ROWS * TILINGS[0].rows)
    last = None
    for tiling in TILINGS if engine.memory.device.host_visible else (taller, *TILINGS):
        heads = {
            loss: (product.outs[0], cuts)
            for loss, product in products.items()
            if product and (cuts := _cuts(product, tiling))
        }
        if heads != last and ((result := _tiled(trace, heads)) is not trace or last is None):
            yield result
        last = heads


def _keeps_bits(engine: Engine, loss: Launch) -> bool:
    """Whether its results stay the same when a launch is cut. Those of NumPy's matmul do not."""
    ordered = isinstance(engine, NativeEngine) or engine.provenance().get("portable_bits", False)
    dtype = widened(loss.ins[0].dtype)
    return ordered and all(engine.supports(it, dtype) for it in CONTINUED_BY.values())


def _product_before(loss: Launch, trace: Trace) -> Launch | None:
    """The product that made its logits, found by following each launch's largest input."""
    buffer = loss.ins[0].buffer
    for it in reversed(trace.instructions):
        if buffer in buffers(it.outs):
            if it.kernel in CONTINUED_BY:
                return it
            if not is_kernel(it) or flops_of(it):
                break
            buffer = max(buffers(it.ins), key=lambda source: source.nbytes, default=None)
    return None


def _cuts(product: Launch, tiling: Tiling) -> Cuts | None:
    """None if its result is not worth tiling."""
    logits, features = product.outs[0], product.ins[0].shape[-1]
    if logits.nbytes <= tiling.least_logits:
        return None
    classes = logits.shape[-1]
    count = logits.size // classes
    least = count * max(tiling.least_bytes / logits.nbytes, 1 / tiling.most_tiles)
    rows = tiling.rows * ceil(max(least / tiling.rows, features / tiling.features))
    step = rows * classes
    return Cuts(classes, range(step, logits.size, step)) if 2 * rows <= count else None


def _tiled(trace: Trace, heads: dict[Launch, tuple[Tensor, Cuts]]) -> Trace:
    """The trace itself, if no head can be tiled."""
    if not heads:
        return trace
    code: list[Launch] = []
    for it in trace.instructions:
        code += ROW_LOSSES[it.kernel](it, planned) if it in heads else [it]
    result = start = replace(trace, instructions=code)
    for logits, cuts in heads.values():
        result = tiled(result, logits, cuts) or result
    return trace if result is start else result
