"""Draws from the graph's own generator. No rule takes a `generator`, so such a call falls back."""

from __future__ import annotations

from graph import ops
from graph.core.expansion import Operand
from graph.core.value import Value
from graph.torch.table import aten, rule


@rule(aten.dropout)
def dropout(x: Operand, p: float, train: bool) -> Value:
    return ops.dropout(x, p) if train and p else x
