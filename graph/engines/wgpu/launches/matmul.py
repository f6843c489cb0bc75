"""Matrix products, with their epilogues."""

from __future__ import annotations

from collections.abc import Sequence

from graph.engines.dtypes import FLOAT32, FLOAT64
from graph.engines.errors import GraphError
from graph.engines.gpu.lowering import ranges
from graph.engines.program import Program, single
from graph.engines.tensor import Tensor
from graph.engines.wgpu.launches.programs import mapping
from graph.engines.wgpu.launches.tiles import MAX_INNER, add_tiles
from graph.engines.wgpu.lowering import Lowering

_COPY = single(None, FLOAT32, (None,))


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
    *batch, m, n = shape = outs[0].shape
    inner = a.shape[-1]
    a, b = a.broadcast((*batch, m, inner)), b.broadcast((*batch, inner, n))
    ins = [None, *[t.broadcast(shape) for t in extras]]
    partial = [to.scratch(shape, FLOAT32)] if inner > MAX_INNER else []
    for first, count in ranges(inner, MAX_INNER):
        if first + count == inner:
            epilogue = mapping(program or _COPY, outs, ins)
        else:
            epilogue = mapping(_COPY, partial, [None])
        factors = a.narrow(a.ndim - 1, first, count), b.narrow(b.ndim - 2, first, count)
        add_tiles(
            to, "matmul", shape, *factors, partial[0] if first else start, MASKED=False, **epilogue
        )


def matmul_accumulate(to: Lowering, c: Tensor, a: Tensor, b: Tensor) -> None:
    matmul(to, [c], a, b, (), None, start=c)


LOWERINGS = [matmul, matmul_accumulate]
