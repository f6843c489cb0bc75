"""Random numbers and dropout. The key is read from device memory, so a replay draws new ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from graph.engines.gpu.lowering import ceil_div
from graph.engines.tensor import Tensor
from graph.engines.wgpu.lowering import Lowering

_DRAWS = 8  # for each thread, since mixing the key costs more than a draw


def _draw(to: Lowering, function: str, out: Tensor, stream: int, **arguments: Any) -> None:
    arguments |= {"out": out, "count": out.size, "stream": np.int64(stream)}
    to.threads(function, ceil_div(out.size, _DRAWS), **arguments)


def random_bits(to: Lowering, out: Tensor, key: Tensor, stream: int) -> None:
    _draw(to, "random_bits", out, stream, key=key)


def dropout(to: Lowering, y: Tensor, x: Tensor, key: Tensor, p: float, stream: int) -> None:
    _draw(to, "dropout", y, stream, key=key, x=x, p=np.float64(p))


LOWERINGS = [random_bits, dropout]
