"""Pooling."""

from __future__ import annotations

from typing import Any

from graph.engines.cuda.lowering import Lowering
from graph.engines.tensor import Tensor
from graph.engines.windows import window_axes


def _pooling(
    x: Tensor, y: Tensor, kind: int, size_h: int, size_w: int, divisor: int, **window: int
) -> tuple[Any, ...]:
    vertical, horizontal = window_axes(**window)
    down = x.shape[1], y.shape[1], size_h, *vertical
    across = x.shape[2], y.shape[2], size_w, *horizontal
    return down, across, x.shape[0], kind, divisor


def pool2d(to: Lowering, y: Tensor, x: Tensor, **window: int) -> None:
    to.threads("pool.pool2d", y.dtype, y.size, _pooling(x, y, **window), y, x)


def pool2d_grad(to: Lowering, dx: Tensor, g: Tensor, x: Tensor | None, **window: int) -> None:
    to.threads("pool.pool2d_grad", g.dtype, dx.size, _pooling(dx, g, **window), dx, g, x)


LOWERINGS = [pool2d, pool2d_grad]
