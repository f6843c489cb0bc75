"""An engine with only the primitive kernels, as a new engine starts out."""

import re

from graph.engines.base import Engine
from graph.engines.kernels import KERNELS
from graph.engines.native import NativeEngine


class PrimitiveEngine(Engine):
    """It borrows the native engine's primitives, and refuses any other launch."""

    name = "primitive"

    def __init__(self, arena):
        super().__init__(arena)
        self.native = NativeEngine(arena)

    def supports(self, kernel, dtype):
        return KERNELS[kernel].primitive

    def launch(self, kernel, outs, ins, params):
        if not KERNELS[kernel].primitive:
            raise NotImplementedError(f"{kernel} is not a primitive")
        self.native.launch(kernel, outs, ins, params)

    def provenance(self):
        return {"engine": self.name, "device": "cpu", "isa": None, "threads": None}


def definitions_in(rows):
    """The ops and kernels that some rows of a profile say ran by their definitions."""
    return {name for row in rows for name in re.findall(r"definition of (\w+)", row.detail)}
