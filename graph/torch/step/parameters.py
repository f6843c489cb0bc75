"""Parameters over the memory of PyTorch's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from arena.devices import address_of
from graph import ops
from graph.core.parameter import Parameter
from graph.core.state import State
from graph.core.value import Value
from graph.engines.base import Engine
from graph.torch.step import snapshot
from graph.torch.tensors.arrays import array_of
from graph.torch.tensors.dtypes import NARROW_INTEGERS, tensor_problem

Axes = tuple[int, ...]


def dense_order(t: torch.Tensor) -> Axes | None:
    """The axes from outermost to innermost, if a graph can use the tensor where it lies."""
    if tensor_problem(t) or t.dtype in NARROW_INTEGERS or t.is_neg():
        return None
    if t.is_contiguous():
        return tuple(range(t.ndim))
    order = tuple(sorted(range(t.ndim), key=lambda axis: -t.stride(axis)))
    return order if array_of(t).transpose(order).flags.c_contiguous else None


class Borrowed(Parameter):
    """A parameter over a tensor's memory. Its axes are permuted by `order`, which makes it
    contiguous, as kernels need it to be."""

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
        self.moved: Callable[[], object] = snapshot.not_taken
        self.version = 0
        """It rises whenever a parameter has moved, or has become outdated."""

    def borrow(self, t: torch.Tensor) -> Borrowed | None:
        is_new = id(t) not in self._borrowed and t.device == self.device
        if is_new and (order := dense_order(t)) is not None:
            self._borrowed[id(t)] = Borrowed(t, order, self.engine)
            self.moved = snapshot.not_taken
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
