"""The Walsh-Hadamard transform."""

from __future__ import annotations

from graph.engines.cuda.lowering import CONSTANTS, Lowering
from graph.engines.gpu.lowering import ceil_div
from graph.engines.tensor import Tensor


def hadamard(to: Lowering, y: Tensor, x: Tensor, scale: float) -> None:
    n, chunk, pairs = x.shape[1], CONSTANTS["HADAMARD_CHUNK"], x.size // 2

    def factor(done: int) -> float:
        return scale if done == n else 1.0

    done, blocks = min(n, chunk), ceil_div(x.size, chunk)
    to.blocks("hadamard.hadamard", x.dtype, blocks, y, x, x.size, done, factor(done))
    while done < n:
        to.threads("hadamard.hadamard_stage", x.dtype, pairs, y, pairs, done, factor(2 * done))
        done *= 2


LOWERINGS = [hadamard]
