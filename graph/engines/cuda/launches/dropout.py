"""Random numbers and dropout."""

from __future__ import annotations

from graph.engines.cuda.lowering import CONSTANTS, Lowering, floats_of
from graph.engines.dtypes import INT64
from graph.engines.gpu.lowering import ceil_div
from graph.engines.tensor import Tensor


def random_bits(to: Lowering, out: Tensor, key: Tensor, stream: int) -> None:
    threads = ceil_div(out.size, CONSTANTS["DROPOUT_PER_THREAD"])
    to.threads("dropout.random_bits", INT64, threads, out, key, out.size, stream)


def dropout(to: Lowering, y: Tensor, x: Tensor, key: Tensor, p: float, stream: int) -> None:
    threads = ceil_div(y.size, CONSTANTS["DROPOUT_PER_THREAD"])
    to.threads(
        "dropout.dropout", y.dtype, threads, floats_of(y), floats_of(x), key, y.size, p, stream
    )


LOWERINGS = [random_bits, dropout]
