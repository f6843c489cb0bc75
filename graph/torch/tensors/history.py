"""Walks the nodes that autograd has recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def nodes_behind(tensors: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Each node that a backward from these tensors would reach."""
    pending: list[Any] = [t.grad_fn for t in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [it for it, _ in node.next_functions]
            yield node


def leaves_behind(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The other tensors whose `.grad` a backward from these would add to."""
    return [it.variable for it in nodes_behind(tensors) if hasattr(it, "variable")]
