"""Checks that run inside a replay, with no wait for Python.

Every engine already ends a pass at a bad index, before anything lasting is written. So an assertion
is a gather from a table of one number, whose index is out of range when the check fails.
"""

from __future__ import annotations

from graph.engines.errors import BadIndexError
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Tensor


def assertion(out: Tensor, fails: Tensor, value: Tensor, label: str, phase: Phase) -> Launch:
    """It copies `value` to `out` if the int64 `fails` is 0, and otherwise ends the pass. All three
    are scalars."""
    result, index, table = [t.view((1, 1, 1)) for t in (out, fails, value)]
    return Launch("gather", (result,), (index, table), (), label, phase)


def raised_by(label: str, error: BadIndexError) -> bool:
    """Whether the assertion with that label raised it, in any phase."""
    return str(error).partition(": ")[0].endswith(label)
