"""The matrix product and its epilogue."""

from collections.abc import Sequence

import numpy as np

from graph.engines.program import Program
from graph.engines.reference.map import run_program


def matmul(
    outs: Sequence[np.ndarray], ins: Sequence[np.ndarray], params: Sequence[Program | None]
) -> None:
    a, b, *extras = ins
    (program,) = params
    if program is None:
        outs[0][...] = a @ b
    else:
        run_program(program, outs, [a @ b, *extras])


KERNELS = {"matmul": matmul}
