"""Recognises the written-out forms of ops that we have fused."""

from __future__ import annotations

from graph.torch.program import Program


def rewrite(program: Program) -> Program:
    return program
