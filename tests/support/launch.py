"""Launches one kernel on NumPy arrays, with no graph or arena above it."""

import numpy as np

from graph.engines import _kernels
from graph.engines.kernels import KERNELS
from graph.engines.numpy import kernels as reference
from graph.engines.tensor import Owned, Tensor


def tensor_of(array):
    if array is None:
        return None
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Tensor(Owned(array), 0, array.shape, strides, array.dtype)


def _poisoned(nbytes, label):
    memory = np.full(nbytes + 64, 0xFF, np.uint8)
    return Owned(memory[-memory.ctypes.data % 64 :][:nbytes])


def native(kernel, outs, ins, params=(), threads=1, isa=None):
    """`isa` names an instruction set, to use in place of the process's default."""
    outs, ins = [tensor_of(a) for a in outs], [tensor_of(a) for a in ins]
    isa = None if isa is None else _kernels.ISAS.index(isa)
    _kernels.launch(KERNELS[kernel].id, outs, ins, params, threads, _poisoned, isa)


def numpy(kernel, outs, ins, params=()):
    with np.errstate(all="ignore"):
        reference.KERNELS[kernel](outs, ins, params)
