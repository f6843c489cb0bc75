"""The engine that runs the functions of kernels/ on NumPy views of its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graph.engines.base import Engine
from graph.engines.errors import BadIndexError
from graph.engines.kernels import KERNELS
from graph.engines.launch import Operands
from graph.engines.numpy import kernels


class NumpyEngine(Engine):
    name = "numpy"

    def supports(self, kernel: str, dtype: np.dtype) -> bool:
        return kernel in kernels.KERNELS and KERNELS[kernel].runs_on("numpy", dtype)

    def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
        arrays = [[None if t is None else self.view(t) for t in group] for group in (outs, ins)]
        try:
            with np.errstate(all="ignore"):
                kernels.KERNELS[kernel](*arrays, params)
        except IndexError as fault:
            if len(fault.args) != 2:
                raise
            raise BadIndexError(KERNELS[kernel].checks, *map(int, fault.args)) from None

    def provenance(self) -> dict[str, Any]:
        facts = {"engine": self.name, "device": "cpu", "isa": None, "threads": None}
        return facts | {"portable_bits": False}
