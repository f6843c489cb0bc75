"""Drops the calls that give back an operand, or that repeat an earlier call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from graph.torch.ir.folding import MAX_ELEMENTS
from graph.torch.ir.program import Builtin, Call, Program, Var, map_leaves, map_vars
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.matching import number_of, op_of
from graph.torch.tensors.arrays import values_of

# Each changes nothing if its result has the shape and the dtype of its first operand.
_LAYOUT_OPS = {
    *(aten.view, aten.reshape, aten.flatten, aten.expand, aten.slice, aten.squeeze, aten.repeat),
    *(aten.alias, aten.clone, aten.contiguous, aten.to, aten._to_copy, aten.type_as),
}


def simplified(program: Program) -> Program:
    # A builtin may ask for the gradient of a variable, which an equal one does not share.
    apart = {it for call in program.calls if isinstance(call.op, Builtin) for it in call.operands}
    same: dict[Var, Var] = {}
    known: dict[Any, list[Var]] = {}

    def first_equal(var: Var) -> Var:
        if var not in same and var.constant is not None and var.size <= MAX_ELEMENTS:
            key = var.shape, var.dtype, values_of(var.constant).tobytes()
            same[var] = var if var.requires_grad else known.setdefault(key, [var])[0]
        return same.get(var, var)

    calls = []
    for old in program.calls:
        call = replace(old, args=map_vars(first_equal, old.args))
        calls.append(call)
        if _is_pure(call) and not any(it.requires_grad and it in apart for it in call.results):
            operand = _unchanged_operand(call, apart)
            equal = [operand] if operand else known.setdefault(_expression(call), call.results)
            same.update(zip(call.results, equal))
    # An output keeps its own call, so that it shares memory with no other.
    return Program(program.inputs, calls, program.outputs).pruned()


def _is_pure(call: Call) -> bool:
    if isinstance(call.op, Builtin) or call.op.namespace != "aten" or call.written:
        return False
    if call.op is aten.dropout.default:
        return call.args["p"] == 0 or not call.args["train"]
    return torch.Tag.nondeterministic_seeded not in call.op.tags and bool(call.results)


def _expression(call: Call) -> Any:
    # Arguments are compared by their text, since 0.0 equals -0.0 and 1 equals True.
    args = map_leaves(lambda it: (id(it),) if isinstance(it, Var) else it, call.args)
    tracked = [it.requires_grad for it in call.results]
    return call.op, repr((args, tracked)), call.place.checkpoints


def _unchanged_operand(call: Call, apart: set[Var]) -> Var | None:
    result, args, op = call.results[0], call.args, op_of(call.results[0])
    candidates: list[Any] = []
    if op in _LAYOUT_OPS or op is aten.dropout:
        candidates = call.operands[:1]
    elif op is aten.cat:  # such as that of a cache that was empty
        tracked = any(it.requires_grad and not it.size for it in args["tensors"])
        candidates = [] if tracked else args["tensors"]
    elif (axes := permutation(result)) == [*range(result.ndim)]:
        candidates = [args["self"]]
    elif axes and (earlier := permutation(args["self"])) and args["self"] not in apart:
        undone = [earlier[axis] for axis in axes] == [*range(result.ndim)]
        candidates = args["self"].call.operands if undone else []
    elif (op is aten.mul and number_of(args["other"]) == 1) or (
        op is aten.where and _is_all_true(args["condition"])
    ):
        candidates = [args.get("self")]
    like = result.shape, result.dtype, result.requires_grad, False
    for it in candidates if result.size else ():
        if isinstance(it, Var) and (it.shape, it.dtype, it.requires_grad, it.is_number) == like:
            return it
    return None


def permutation(x: Any) -> list[int] | None:
    """If a transposition gives x: for each of its axes, that of the operand."""
    op, axes = op_of(x), [*range(x.ndim)]
    if op is aten.permute:
        return [axes[it] for it in x.call.args["dims"]]
    if op not in (aten.transpose, aten.mT, aten.t) or x.ndim < 2:
        return None
    a, b = x.call.args.get("dim0", -2), x.call.args.get("dim1", -1)
    axes[a], axes[b] = axes[b], axes[a]
    return axes


def _is_all_true(x: Any) -> bool:
    is_constant = isinstance(x, Var) and x.constant is not None
    return is_constant and x.dtype == torch.bool and bool(x.constant.all())
