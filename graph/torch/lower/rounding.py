"""Rounds a bfloat16 result once, as PyTorch's kernels do.

Each of our ops computes in float32 and rounds its own result. So a rule that is one op, among any
that only move elements, keeps its bfloat16 operands, and any other must run on widened ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from graph.core.expansion import Operand
from graph.core.value import Value
from graph.core.widening import is_narrow_tensor
from graph.torch.ir.program import Builtin, Call, Var, map_leaves
from graph.torch.lower.operands import cast, dry_run
from graph.torch.tensors.dtypes import computed_in

_MOVES = {
    *("input", "constant", "full", "stop_gradient", "overwrite", "ties", "scale_grad_by_freq"),
    *("reshape", "flatten", "squeeze", "expand_dims", "transpose", "swapaxes", "broadcast_to"),
    *("slice", "concatenate", "stack", "tile", "repeat", "flip", "pad", "where"),
    *("embedding", "take", "take_along_axis", "scatter", "as_strided", "write"),
}
"""The names of the ops that give elements of their operands."""


def rounds_twice(call: Call, results: Sequence[Operand | None], start: int) -> bool:
    """Whether any of the call's results is rounded more than once, by the values that have been
    made since the serial number `start`."""
    if isinstance(call.op, Builtin):
        return False
    if all(it.dtype != torch.bfloat16 for it in (*call.results, *call.operands)):
        return False
    return any(_roundings(it, start) > 1 for it in results if it is not None)


def _roundings(result: Value, start: int) -> int:
    made: dict[int, Value] = {}
    pending = [result]
    while pending:
        if (it := pending.pop()).serial > start and id(it) not in made:
            made[id(it)] = it
            pending += it.inputs
    tensors: dict[int, Any] = {}
    computed = [it for it in made.values() if it.op and it.op.name not in _MOVES]
    return sum([is_narrow_tensor(dry_run(it, tensors)) for it in computed])


def widened_call(
    call: Call, operand_of: Callable[[Var], Operand]
) -> tuple[Call, dict[Var, Operand]]:
    """The same call with float32 in place of bfloat16, and the value of each of its operands."""
    wide: dict[Var, Var] = {}

    def widened(item: Any) -> Any:
        if not isinstance(item, Var):
            return computed_in(item) if isinstance(item, torch.dtype) else item
        if item.dtype != torch.bfloat16:
            return item
        constant = None if item.constant is None else item.constant.float()
        return wide.setdefault(item, replace(item, dtype=torch.float32, constant=constant))

    operands = {it: operand_of(it) for it in call.operands}
    args, results = map_leaves(widened, call.args), [replace(widened(it)) for it in call.results]
    operands |= {wide[it]: cast(x, torch.float32) for it, x in operands.items() if it in wide}
    return replace(call, args=args, results=results), operands
