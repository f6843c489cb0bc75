"""Recognises the written-out forms of ops that we have fused, by their structure alone."""

from __future__ import annotations

from graph.torch.folding import fold_constants
from graph.torch.program import Program
from graph.torch.rewrites import attention, layers, losses, rotary  # noqa: F401  (they register)
from graph.torch.rewrites.replacing import replace_patterns
from graph.torch.rewrites.simplify import simplified


def rewrite(program: Program) -> Program:
    """The program must be specialised. One replacement may open the way for another."""
    while replaced := replace_patterns(program := simplified(program)):
        program = fold_constants(replaced)
    return program
