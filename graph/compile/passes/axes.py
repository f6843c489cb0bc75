"""The axes along which a launch may be cut into smaller ones that give the same bits.

Each operand's axes are named, as in einsum. A launch on one range of a named axis reads and writes
only that range of the operands that have the axis. None stands for an axis that cannot be cut.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.engines.kernels import KERNELS

Names = tuple[int | None, ...]

SUMMED = 1
"""The axis that a product sums over. The outputs lack it, so its ranges must come in order."""
CONTINUED_BY = {name: it.continued_by for name, it in KERNELS.items() if it.continued_by}
"""For a product, the kernel that adds a later range of that axis to a matrix."""


def broadcast_names(ndim: int) -> Names:
    return tuple(range(-ndim, 0))


def axis_names(kernel: str, outs: Sequence[Any], ins: Sequence[Any]) -> list[Names]:
    """For each output and then each input. An axis of length 1 broadcasts, whatever its name."""
    ranks = [0 if t is None else t.ndim for t in (*outs, *ins)]
    if KERNELS[kernel].by_rows:
        return [(0, *[None] * rank)[:rank] for rank in ranks]
    if not (kernel in CONTINUED_BY or KERNELS[kernel].elementwise):
        return [(None,) * rank for rank in ranks]
    names = [*map(broadcast_names, ranks)]
    if kernel in CONTINUED_BY:
        a, b = len(outs), len(outs) + 1
        names[a], names[b] = (*names[a][:-1], SUMMED), (*names[b][:-2], SUMMED, -1)
    return names
