"""Arrays over the memory of PyTorch's tensors, and tensors over that of arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from arena.devices import owner_of
from arena.devices.cuda import array_over
from graph.engines import _kernels
from graph.engines.dtypes import is_narrow
from graph.torch.tensors.dtypes import NARROW_INTEGERS, numpy_dtype


class _GpuMemory(NamedTuple):
    """The memory of a tensor on a GPU."""

    tensor: torch.Tensor
    ptr: int
    nbytes: int


def array_of(t: torch.Tensor) -> Any:
    """A view of the tensor's memory, as an array of its device's. It keeps that memory alive even
    if `t.data` is replaced. Unlike `Tensor.numpy`, it leaves the tensor free to be resized."""
    with torch._C.DisableTorchFunction():
        t = t.detach()
        if t.is_cpu:
            return _kernels.dlpack_view(t)
        size, address = t.itemsize, t.data_ptr()
        if not address and t.numel():
            raise TypeError("the tensor has no memory")
        memory = _GpuMemory(t, address, t.untyped_storage().nbytes() - t.storage_offset() * size)
        strides = tuple([stride * size for stride in t.stride()])
        return array_over(memory, t.get_device(), t.shape, numpy_dtype(t.dtype), strides)


def values_of(t: torch.Tensor) -> Any:
    """As `array_of`, but of a copy if the tensor's memory does not hold its values, or holds them
    in a dtype that a GPU's kernels do not read."""
    if t.dtype in NARROW_INTEGERS and not t.is_cpu:
        t = t.long()
    return array_of(t.clone() if t.is_neg() or t._is_zerotensor() else t)


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy`, for bfloat16 too."""
    if is_narrow(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def result_tensor(array: Any) -> torch.Tensor:
    """The tensor for a result of a step. On a GPU it was PyTorch's own from the start."""
    if type(array) is np.ndarray:
        return tensor_of(array)
    memory = owner_of(array)
    assert isinstance(memory, _GpuMemory)
    return memory.tensor


def overwrite(t: torch.Tensor, values: torch.Tensor) -> None:
    """Writes to the memory of any tensor. Autograd neither records nor checks the write."""
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        t.data.copy_(values)
