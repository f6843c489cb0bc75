"""The leaves of a call, which are tensors, floats and integers, and what stands for them."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from graph.torch.trace.recording import Recorder


def numbers_of(leaves: Sequence[Any]) -> list[float]:
    """The sizes of the tensors, and the other leaves themselves."""
    return [
        n for it in leaves for n in (it.shape if isinstance(it, torch.Tensor) else (_number(it),))
    ]


def kinds_of(leaves: Sequence[Any]) -> list[Any]:
    """What a trace assumes of the leaves, apart from their numbers."""
    return [
        (it.ndim, it.dtype, it.requires_grad, it.device)
        if isinstance(it, torch.Tensor)
        else isinstance(it, int)
        for it in leaves
    ]


def memory_orders(leaves: Sequence[Any]) -> list[Any]:
    return [memory_order(it) for it in leaves if isinstance(it, torch.Tensor)]


def memory_order(t: torch.Tensor) -> list[tuple[int, bool]]:
    """Its axes from the innermost in memory, each with whether elements are skipped before it. That
    decides which ops give a view and which a copy. Expanded axes are left out."""
    order, span = [], 1
    for axis in sorted(range(t.ndim), key=lambda axis: (t.stride(axis), -axis)):
        if t.stride(axis) or t.shape[axis] < 2:
            order.append((axis, t.shape[axis] > 1 and t.stride(axis) != span))
            span = t.stride(axis) * t.shape[axis] if t.shape[axis] > 1 else span
    return [] if t.is_contiguous() else order


def traced_leaf(recorder: Recorder, leaf: Any, varies: bool) -> Any:
    """A fake tensor or a number, which is symbolic if it `varies`."""
    if not isinstance(leaf, torch.Tensor):
        return recorder.symbols.add(_number(leaf), varies)
    if problem := recorder.tensor_problem(leaf):
        raise recorder.refuse(f"a tensor of the arguments {problem}")
    shape = [recorder.symbols.add(n, varies) for n in leaf.shape]
    strides, span = [0] * leaf.ndim, 1
    for axis, gap in memory_order(leaf):
        strides[axis] = span = span * 2 if gap else span
        span *= shape[axis]
    layout = None if leaf.is_contiguous() else strides
    return recorder.input(shape, leaf.dtype, leaf.requires_grad, layout, leaf.is_leaf, leaf.device)


@contextmanager
def symbolic_len() -> Iterator[None]:
    """Python's own `len` makes an integer of a size, which would fix the batch size."""
    plain = builtins.len

    def length(item: Any, /) -> Any:
        return item.shape[0] if type(item) is FakeTensor and item.ndim else plain(item)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain


def _number(leaf: Any) -> float:
    return leaf if isinstance(leaf, int) else float(leaf)
