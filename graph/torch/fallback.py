"""Runs a call in PyTorch, as a custom node."""

from __future__ import annotations

from collections.abc import Sequence

from graph.core.expansion import Operand
from graph.torch.errors import Refused
from graph.torch.program import Call


def run_in_pytorch(call: Call, operands: Sequence[Operand]) -> list[Operand]:
    """`operands` are the values of `call.operands`."""
    raise Refused(f"{call} has no rule")
