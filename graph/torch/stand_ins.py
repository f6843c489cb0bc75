"""What the stand-ins of ops share. `table.stand_in` says what they are for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graph.torch.program import tensors_in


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
