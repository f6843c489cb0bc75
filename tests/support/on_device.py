"""Launches kernels on a CUDA engine, with copies of NumPy operands in the same layouts."""

import numpy as np

from arena import Arena
from graph.engines.cuda import CudaEngine
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor


class ExactEngine(CudaEngine):
    """Each buffer is an allocation of its own, so that a sanitizer sees a step outside it."""

    def __init__(self):
        super().__init__(Arena("1MiB", device="cuda"))
        self.memory.empty = self._empty

    def _empty(self, shape, dtype, label=None):
        tensor = self.memory.persistent(shape, dtype)
        self.memory.write(tensor, np.nan if dtype.kind == "f" else -1)
        return tensor


class Mirror:
    """An array is copied when it is first met, and whatever kernels then do to it is kept."""

    def __init__(self, engine):
        self.engine, self._copies = engine, {}

    def tensor(self, array):
        if array is None:
            return None
        owner = array if array.base is None else array.base
        if id(owner) not in self._copies:
            self._copies[id(owner)] = owner, self.engine.memory.upload(owner.ravel("K"))
        offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize if array.size else 0
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Tensor(self._copies[id(owner)][1].buffer, offset, array.shape, strides, array.dtype)

    def launch_of(self, kernel, outs, ins, params=()):
        return Launch(kernel, [*map(self.tensor, outs)], [*map(self.tensor, ins)], params)

    def launch(self, *call):
        it = self.launch_of(*call)
        self.engine.launch(it.kernel, it.outs, it.ins, it.params)
        self.engine.synchronize()

    def whole(self, array):
        """The copy of all the memory that `array` is a view of, and the original."""
        owner, tensor = self._copies[id(array if array.base is None else array.base)]
        return self.engine.memory.download(tensor), owner.ravel("K")

    def read(self, array):
        return self.engine.memory.download(self.tensor(array))


def launch_on_gpu(kernel, outs, ins, params=()):
    """Like `launch.native`: it leaves the results in `outs`."""
    mirror = Mirror(ExactEngine())
    mirror.launch(kernel, outs, ins, params)
    for out in outs:
        if out is not None:
            out[...] = mirror.read(out)
