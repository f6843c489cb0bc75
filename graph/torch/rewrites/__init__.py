"""Makes a program cheaper with the same meaning: it fuses written-out forms, by their structure
alone, and drops work that is repeated or never read."""

from __future__ import annotations

from graph.torch.ir.folding import Compute, fold_constants
from graph.torch.ir.program import Program
from graph.torch.rewrites import attention, casts, heads, layers, losses, rotary  # noqa: F401
from graph.torch.rewrites.narrowing import narrowed
from graph.torch.rewrites.replacing import replace_patterns
from graph.torch.rewrites.simplify import simplified


def rewrite(program: Program, compute: Compute) -> Program:
    """The program must be specialised. One replacement may open the way for another."""
    while replaced := replace_patterns(program := simplified(program)):
        program = fold_constants(replaced, compute)
    return narrowed(program)
