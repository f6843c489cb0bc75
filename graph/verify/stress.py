"""An engine that keeps its results only in the arena, as a GPU's does, and needs no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.engines.dtypes import is_float
from graph.engines.kernels import KERNELS
from graph.engines.launch import Operands
from graph.engines.numpy import NumpyEngine
from graph.engines.tensor import Tensor


class StressEngine(NumpyEngine):
    """NumPy computes each result on the ordinary heap, and it is then moved into the arena.

    The arena holds the only copy, poison is forced on, and the numbers are the NumPy engine's. So
    any difference from that engine comes from memory that was freed too soon, never from rounding.
    """

    name = "stress"

    def __init__(self, arena: Any) -> None:
        super().__init__(arena)
        arena.poison = True

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        updates = KERNELS[kernel].updates
        staged = [None if out is None else self._stage(out, updates) for out in outs]
        super().launch(kernel, staged, ins, params)
        for out, result in zip(outs, staged):
            if out is not None and result is not None:
                self.memory.write(out, self.view(result))

    def _stage(self, out: Tensor, updates: bool) -> Tensor:
        if updates:
            return Tensor.of(self.memory.download(out))
        return Tensor.of(
            np.full(out.shape, np.nan if is_float(out.dtype) else -1).astype(out.dtype)
        )
