"""Launches kernels on a CUDA engine, with copies of NumPy operands in the same layouts."""

import numpy as np

from arena import Arena
from graph.engines.cuda import CudaEngine
from graph.verify.bits.operands import Mirror


class ExactEngine(CudaEngine):
    """Each buffer is an allocation of its own, so that a sanitizer sees a step outside it."""

    def __init__(self):
        super().__init__(Arena("1MiB", device="cuda"))
        self.memory.empty = self._empty

    def _empty(self, shape, dtype, label=None):
        tensor = self.memory.persistent(shape, dtype)
        self.memory.write(tensor, np.nan if dtype.kind == "f" else -1)
        return tensor


def launch_on_gpu(kernel, outs, ins, params=()):
    """Like `launch.native`: it leaves the results in `outs`."""
    mirror = Mirror(ExactEngine())
    mirror.launch(kernel, outs, ins, params)
    for out in outs:
        if out is not None:
            out[...] = mirror.read(out)
