"""Parameters over the memory of PyTorch's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import torch

from graph import ops
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.value import Value
from graph.engines import _kernels
from graph.engines.dtypes import is_narrow
from graph.torch import snapshot
from graph.torch.dtypes import NARROW_INTEGERS, objection

Axes = tuple[int, ...]


def array_of(t: torch.Tensor) -> np.ndarray:
    """A view of the tensor's memory, which it keeps alive even if `t.data` is replaced. Unlike
    `Tensor.numpy`, it leaves the tensor free to be resized."""
    with torch._C.DisableTorchFunction():
        return _kernels.dlpack_view(t.detach())


def values_of(t: torch.Tensor) -> np.ndarray:
    """As `array_of`, but of a copy if the tensor's memory does not hold its values."""
    return array_of(t.clone() if t.is_neg() or t._is_zerotensor() else t)


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy`, for bfloat16 too."""
    if is_narrow(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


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

    def __init__(self, t: torch.Tensor, order: Axes) -> None:
        super().__init__(0.0, requires_grad=False)
        self.tensor, self.order = t, order
        self.state = State.over(self.view_of(t))
        self.requires_grad = t.requires_grad
        self.outdated = False
        """The tensor has another shape, layout or dtype by now."""

    def view_of(self, t: torch.Tensor) -> np.ndarray:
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
        array = self.view_of(self.tensor) if dense_order(self.tensor) == self.order else None
        if array is None or (array.shape, array.dtype) != self.state.tensor.spec:
            self.outdated = True
        elif array.size and array.ctypes.data != self.state.tensor.buffer.ptr:
            self.state.move_to(array)
            return True
        return False


def _transposed(value: Value, axes: Axes) -> Value:
    return value if axes == tuple(range(len(axes))) else ops.transpose(value, axes)


class Memory:
    """One parameter for each tensor, whichever trace or optimizer asks for it.

    PyTorch may free a tensor's memory at any time, so nothing may touch a parameter before `moved`
    has been asked, and `follow` called if need be.
    """

    def __init__(self) -> None:
        self._borrowed: dict[int, Borrowed] = {}
        self.moved: Callable[[], object] = snapshot.perhaps
        self.version = 0
        """It rises whenever a parameter has moved, or has become outdated."""

    def borrow(self, t: torch.Tensor) -> Borrowed | None:
        if id(t) not in self._borrowed and (order := dense_order(t)) is not None:
            self._borrowed[id(t)] = Borrowed(t, order)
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
    arrays: Sequence[np.ndarray], written: Collection[int], trained: Collection[int] = ()
) -> tuple[int, int] | None:
    """The positions of two arrays that share memory, of which one is written or both train."""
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
