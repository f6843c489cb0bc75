"""Every kernel again in plain NumPy, sharing no code with the C and CUDA ones.

Each module has a dict `KERNELS` of functions `(outs, ins, params) -> None` that take arrays and
write into the outs. A bad index is `IndexError(value, limit)`.
"""

from collections.abc import Callable

from graph.engines.reference import (
    attention,
    dropout,
    gather,
    hadamard,
    images,
    map,
    matmul,
    ranges,
    rows,
    updates,
)

KERNELS: dict[str, Callable[..., None]] = {}
for _module in (
    gather,
    hadamard,
    attention,
    dropout,
    images,
    map,
    matmul,
    ranges,
    rows,
    updates,
):
    KERNELS.update(_module.KERNELS)
