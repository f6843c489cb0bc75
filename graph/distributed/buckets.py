"""Gathers gradients into buckets: flat tensors, each of which the ranks sum as one.

Backward finishes gradients in the reverse of the order in which forward uses the parameters, so
buckets are filled in that order. All ranks take the order of rank 0, and so have the same buckets.
bfloat16 gradients are sent and summed as float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graph.compile.ir import ALIGNMENT, buffers
from graph.compile.passes.hoisting import hoisted
from graph.compile.record.recorder import Gradients, Recorder
from graph.compile.update.window import sum_spec
from graph.core.parameter import Parameter
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor

BUCKET_BYTES = 2 << 20
"""A bucket is full at this size, or at a larger one if that would make too many."""
_MOST_BUCKETS = 32


class Buckets(NamedTuple):
    tensors: list[Tensor]
    early: int
    """How many of the first ones are to be summed while backward runs."""
    views: Gradients


def split(parameters: Sequence[Parameter]) -> tuple[list[list[Parameter]], list[list[Parameter]]]:
    """The full buckets in order, and the rest in one for each dtype. A bucket is not closed if
    little comes after it, so a small model has none that is full."""
    left = sum(map(_nbytes, parameters))
    limit = max(BUCKET_BYTES, left // _MOST_BUCKETS)
    full: list[list[Parameter]] = []
    rest: dict[np.dtype, list[Parameter]] = {}
    sizes: dict[np.dtype, int] = {}
    for p in parameters:
        dtype, nbytes = sum_spec(p).dtype, _nbytes(p)
        rest.setdefault(dtype, []).append(p)
        sizes[dtype], left = sizes.get(dtype, 0) + nbytes, left - nbytes
        if sizes[dtype] >= limit and 2 * left >= limit:
            full.append(rest.pop(dtype))
            sizes[dtype] = 0
    return full, [*rest.values()]


def gather(recorder: Recorder, grads: Gradients, parameters: Sequence[Parameter]) -> Buckets:
    """`parameters` are in the order in which backward is expected to finish with them."""
    ctx, (full, rest), tensors, views = recorder.ctx, split(parameters), [], {}
    for members in (*full, *rest):
        sizes = {p: p.state.tensor.size for p in members}
        bucket, start = ctx.empty((sum(sizes.values()),), sum_spec(members[0]).dtype), 0
        # Odd sizes go last, so that the others stay aligned.
        for p in sorted(members, key=lambda p: _nbytes(p) % ALIGNMENT > 0):
            part = ctx.reshape(bucket.narrow(0, start, sizes[p]), p.shape)
            views[p] = ctx.copy(part, grads.get(p, -0.0))  # adding -0.0 changes no bit
            start += sizes[p]
        tensors.append(bucket)
    early = len(full) if recorder.tracer.phase is Phase.BACKWARD else 0  # a flush has no backward
    if early:
        _fill_during_backward(recorder.tracer.instructions, recorder.walker.end_of_nodes)
    return Buckets(tensors, early, views)


def _fill_during_backward(code: list[Launch], end_of_nodes: int) -> None:
    """Moves up all that follows the last node's backward: the sums of gradients, their weights and
    their copies. A launch that depends on no other, such as a fill, moves with the next."""
    runs: list[list[Launch]] = [[]]
    for it in code[end_of_nodes:]:
        runs[-1].append(it)
        if buffers(it.ins):
            runs.append([])
    start = [it.phase for it in code].index(Phase.BACKWARD)
    code[:] = hoisted(code, filter(None, runs), start)


def _nbytes(p: Parameter) -> int:
    return p.state.tensor.size * sum_spec(p).dtype.itemsize
