"""Runs a call for which we have no rule in PyTorch, as a node of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from graph.core.expansion import Operand
from graph.core.leaves import apply, outputs_of
from graph.torch.ir.program import Call, invoke, map_leaves, map_vars, results_of
from graph.torch.lower.operands import known
from graph.torch.lower.pytorch_node import InPyTorch

_TENSOR = object()


def run_in_pytorch(call: Call, operands: Sequence[Operand]) -> list[Operand]:
    """`operands` are the values of `call.operands`."""
    op = call.op
    # An op of the user's need not say that it draws random numbers.
    random = torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten"
    function = partial(_run, op, map_vars(lambda _: _TENSOR, call.args), call.written, call.on_cpu)
    node = InPyTorch(op.overloadpacket.__name__, function, call.operands, call.results, random)
    return [*map(known, outputs_of(apply(node, *operands)))]


def _run(
    op: Any,
    template: dict[str, Any],
    written: tuple[str, ...],
    on_cpu: frozenset[str],
    *tensors: torch.Tensor,
) -> list[torch.Tensor]:
    given = iter(tensors)
    args = map_leaves(lambda it: next(given) if it is _TENSOR else it, template)
    if tensors and not tensors[0].is_cpu:
        for name in on_cpu.intersection(args):
            args[name] = map_leaves(lambda it: it.cpu() if torch.is_tensor(it) else it, args[name])
    for name in written:
        args[name] = map_leaves(lambda it: it if it is None else it.clone(), args[name])
    return results_of(invoke(op, op, args), args, written)
