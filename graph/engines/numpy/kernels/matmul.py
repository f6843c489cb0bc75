"""The matrix product and its epilogue."""

from collections.abc import Sequence

from numpy import ndarray as Array

from graph.engines.numpy.kernels.programs import map_
from graph.engines.program import Program


def matmul(
    outs: Sequence[Array], a: Array, b: Array, extras: Sequence[Array], program: Program | None
) -> None:
    if program is None:
        outs[0][...] = a @ b
    else:
        map_(outs, [a @ b, *extras], program)


def matmul_accumulate(c: Array, a: Array, b: Array) -> None:
    c += a @ b


KERNELS = [matmul, matmul_accumulate]
