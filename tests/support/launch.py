"""Launches one kernel on NumPy arrays, with no graph or arena above it."""

import numpy as np

from graph.engines import _kernels, reference
from graph.engines.tensor import Owned, Tensor


def _tensor(array):
    if array is None:
        return None
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Tensor(Owned(array), 0, array.shape, strides, array.dtype)


def _poisoned(nbytes, label):
    memory = np.full(nbytes + 64, 0xFF, np.uint8)
    return Owned(memory[-memory.ctypes.data % 64 :][:nbytes])


def native(kernel, outs, ins, params=(), threads=1):
    outs, ins = [_tensor(a) for a in outs], [_tensor(a) for a in ins]
    _kernels.launch(_kernels.KERNELS.index(kernel), outs, ins, params, threads, _poisoned)


def numpy(kernel, outs, ins, params=()):
    with np.errstate(all="ignore"):
        reference.KERNELS[kernel](outs, ins, params)
