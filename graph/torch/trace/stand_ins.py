"""Corrections to what PyTorch tells the tracer of an op: the shapes that it gives, and the
arguments that it writes. Each is registered beside the op's rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graph.torch.ir.program import tensors_in
from graph.torch.trace.modes import Handler, handles

STAND_INS: dict[Any, Handler] = {}
HIDDEN_WRITES: dict[Any, Handler] = {}


def stand_in(*ops: Any) -> Callable[[Handler], Handler]:
    """The function runs on the tracer's fake tensors in place of the op, with the same arguments.
    It is for an op whose own shape rule would fix a symbolic size, or would read values."""
    return handles(STAND_INS, *ops)


def hidden_writes(*ops: Any) -> Callable[[Handler], Handler]:
    """The function takes a call's arguments as one dict, and names those that the op writes though
    its schema does not say so. The op's rule returns their next values after its results."""
    return handles(HIDDEN_WRITES, *ops)


def results_from(operands: Any, *shapes: Sequence[Any]) -> list[torch.Tensor]:
    """New fake tensors, which autograd takes to follow from the tensors among the operands. Those
    must have one dtype, as they must for PyTorch's kernels."""
    first, *others = tensors = tensors_in(operands)
    for t in others:
        if t.dtype != first.dtype:
            raise RuntimeError(f"expected scalar type {first.dtype} but found {t.dtype}")
    tracked = [t.sum() for t in tensors if t.requires_grad and torch.is_grad_enabled()]
    results = [first.new_empty(shape) for shape in shapes]
    if not tracked:
        return results
    source = torch.stack(tracked).sum()
    return [t.copy_(source) for t in results]


def check_shape(name: str, t: torch.Tensor | None, *shape: Any) -> None:
    if t is not None and tuple(t.shape) != shape:
        raise RuntimeError(f"Expected {name} to have size {[*shape]}, but got {[*t.shape]}")
