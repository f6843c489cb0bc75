"""Parameters over the memory of PyTorch's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from arena.devices import address_of, owner_of
from arena.devices.cuda import array_over
from graph import ops
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.value import Value
from graph.engines import _kernels
from graph.engines.base import Engine
from graph.engines.dtypes import is_narrow
from graph.torch import snapshot
from graph.torch.dtypes import NARROW_INTEGERS, numpy_dtype, objection

Axes = tuple[int, ...]


class _Lent(NamedTuple):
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
        lent = _Lent(t, address, t.untyped_storage().nbytes() - t.storage_offset() * size)
        strides = tuple([stride * size for stride in t.stride()])
        return array_over(lent, t.get_device(), t.shape, numpy_dtype(t.dtype), strides)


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
    lent = owner_of(array)
    assert isinstance(lent, _Lent)
    return lent.tensor


def overwrite(t: torch.Tensor, values: torch.Tensor) -> None:
    """Writes to the memory of any tensor, with no word to autograd."""
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        t.data.copy_(values)


def dense_order(t: torch.Tensor) -> Axes | None:
    """The axes from outermost to innermost, if a graph can use the tensor where it lies."""
    if objection(t) or t.dtype in NARROW_INTEGERS or t.is_neg():
        return None
    if t.is_contiguous():
        return tuple(range(t.ndim))
    order = tuple(sorted(range(t.ndim), key=lambda axis: -t.stride(axis)))
    return order if array_of(t).transpose(order).flags.c_contiguous else None


class Borrowed(Parameter):
    """Its axes are in the tensor's `order`, so that it is contiguous, as kernels need it to be."""

    def __init__(self, t: torch.Tensor, order: Axes, engine: Engine) -> None:
        super().__init__(0.0, requires_grad=False)
        self.tensor, self.order, self.device, self.engine = t, order, t.device, engine
        self.state = State.over(self.view_of(t), engine)
        self.is_assigned = False
        """Whether some function writes to it, besides any optimizer."""
        self.requires_grad = t.requires_grad
        self.outdated = False
        """The tensor has another shape, layout, dtype or device by now."""

    def view_of(self, t: torch.Tensor) -> Any:
        """A tensor of the same shape as its own, with the axes in its order."""
        return array_of(t).transpose(self.order)

    def value(self) -> Value:
        """With the axes as PyTorch has them."""
        return _transposed(self, tuple(np.argsort(self.order).tolist()))

    def as_stored(self, value: Value) -> Value:
        """The opposite of `value`."""
        return _transposed(value, self.order)

    def follow(self) -> bool:
        """Moves to the memory that its tensor has now, and returns whether that is other memory."""
        t = self.tensor
        array = self.view_of(t) if (t.device, dense_order(t)) == (self.device, self.order) else None
        if array is None or (array.shape, array.dtype) != self.state.tensor.spec:
            self.outdated = True
        elif array.size and address_of(array) != self.state.tensor.buffer.ptr:
            self.state.move_to(array, self.engine)
            return True
        return False


def _transposed(value: Value, axes: Axes) -> Value:
    return value if axes == tuple(range(len(axes))) else ops.transpose(value, axes)


class Memory:
    """One parameter for each tensor on the engine's device, whichever trace or optimizer asks.

    PyTorch may free a tensor's memory at any time, so nothing may touch a parameter before `moved`
    has been asked, and `follow` called if need be.
    """

    def __init__(self, device: torch.device, engine: Engine) -> None:
        self.device, self.engine = device, engine
        self._borrowed: dict[int, Borrowed] = {}
        self.moved: Callable[[], object] = snapshot.perhaps
        self.version = 0
        """It rises whenever a parameter has moved, or has become outdated."""

    def borrow(self, t: torch.Tensor) -> Borrowed | None:
        is_new = id(t) not in self._borrowed and t.device == self.device
        if is_new and (order := dense_order(t)) is not None:
            self._borrowed[id(t)] = Borrowed(t, order, self.engine)
            self.moved = snapshot.perhaps
        return self._borrowed.get(id(t))

    def follow(self) -> list[Borrowed]:
        """Forgets the parameters that are outdated, and returns those that it has moved."""
        moved = [p for p in self._borrowed.values() if p.follow()]
        kept = {key: p for key, p in self._borrowed.items() if not p.outdated}
        self.version += bool(moved) or len(kept) < len(self._borrowed)
        self._borrowed = kept
        self.moved = snapshot.snapshot(snapshot.memory(p.tensor) for p in self._borrowed.values())
        return moved

    def keep_only(self, parameters: Iterable[Borrowed]) -> None:
        self._borrowed = {id(p.tensor): p for p in parameters if not p.outdated}
        self.follow()

    def copy_requires_grad(self) -> None:
        for p in self._borrowed.values():
            p.requires_grad = p.tensor.requires_grad


def overlapping(
    arrays: Sequence[Any], written: Collection[int], trained: Collection[int] = ()
) -> tuple[int, int] | None:
    """The positions of two arrays that share memory, of which one is written or both train."""
    arrays = [*map(_addresses_of, arrays)]
    bounds = [(*np.lib.array_utils.byte_bounds(it), at) for at, it in enumerate(arrays) if it.size]
    reaching: list[tuple[int, int]] = []
    for start, stop, at in sorted(bounds):
        reaching = [it for it in reaching if it[0] > start]
        for _, other in reaching:
            clash = at in written or other in written or (at in trained and other in trained)
            if clash and np.shares_memory(arrays[at], arrays[other]):
                return min(at, other), max(at, other)
        reaching.append((stop, at))
    return None


def _addresses_of(array: Any) -> np.ndarray:
    """For NumPy to compare, and never to read. The host and its GPUs have no address in common."""
    if type(array) is np.ndarray:
        return array
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
    interface = {"version": 3, "data": (address_of(array), True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if array.size else np.empty(0)
