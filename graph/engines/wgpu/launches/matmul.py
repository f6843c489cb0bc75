"""Matrix products, with their epilogues."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from graph.engines.dtypes import FLOAT32, FLOAT64
from graph.engines.errors import GraphError
from graph.engines.lowering import ceil_div
from graph.engines.program import Program, single
from graph.engines.tensor import Tensor
from graph.engines.wgpu.launches.programs import axes, mapping
from graph.engines.wgpu.lowering import MAX_STEPS, Lowering

_COPY = single(None, FLOAT32, (None,))
_MAX_INNER = MAX_STEPS // 2  # of one grid


def _product(
    to: Lowering,
    outs: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    extras: Sequence[Tensor],
    program: Program,
    start: Tensor | None,
) -> None:
    """One grid, whose chains begin from `start`."""
    *batch, m, n = shape = outs[0].shape
    a, b = a.broadcast((*batch, m, a.shape[-1])), b.broadcast((*batch, a.shape[-1], n))
    across = 16 if to.group_size == 256 else 8
    tiles = ceil_div(m, 4 * to.group_size // across) * ceil_div(n, 4 * across)
    to.groups(
        "matmul",
        prod(batch) * tiles,
        **mapping(program, outs, [None, *[t.broadcast(shape) for t in extras]]),
        a=a,
        a_strides=axes(a.strides),
        b=b,
        b_strides=axes(b.strides),
        start=start,
        start_strides=axes(start.strides if start else ()),
        inner=a.shape[-1],
        ACROSS=across,
    )


def matmul(
    to: Lowering,
    outs: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    extras: Sequence[Tensor],
    program: Program | None,
    start: Tensor | None = None,
) -> None:
    if a.dtype == FLOAT64:
        raise GraphError("the wgpu engine has no matmul in float64: cast its operands to float32")
    inner = a.shape[-1]
    partial = [to.scratch(outs[0].shape, FLOAT32)] if inner > _MAX_INNER else []
    for first in range(0, max(inner, 1), _MAX_INNER):
        count = min(_MAX_INNER, inner - first)
        factors = a.narrow(a.ndim - 1, first, count), b.narrow(b.ndim - 2, first, count)
        if first + count == inner:
            _product(to, outs, *factors, extras, program or _COPY, start)
        else:
            _product(to, partial, *factors, (), _COPY, start)
            start = partial[0]


def matmul_accumulate(to: Lowering, c: Tensor, a: Tensor, b: Tensor) -> None:
    matmul(to, [c], a, b, (), None, start=c)


LOWERINGS = [matmul, matmul_accumulate]
