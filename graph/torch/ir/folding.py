"""Computes once, when a plan is made, whatever follows from the shapes alone, such as a mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch

from graph.torch.ir.footprints import footprint_of
from graph.torch.ir.program import (
    WRITE_VIEW,
    Builtin,
    Call,
    Program,
    for_cpu,
    invoke,
    map_vars,
    results_of,
)
from graph.torch.ir.schemas import aten

MAX_ELEMENTS = 2**18
"""A larger result is made anew in each step, since every plan would keep a copy of it."""
_UNINITIALISED = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted),
    *(aten.new_empty, aten.new_empty_strided),
}
_SHAPE_ONLY = {
    *(aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
}
_SAME_EVERYWHERE = _SHAPE_ONLY | {
    *(aten.zeros, aten.ones, aten.full, aten.eye, aten.scalar_tensor, aten._to_copy, aten.clone),
    *(aten.tril, aten.triu, aten.where, aten.masked_fill, aten.cat, aten.stack, aten.index),
}
"""Common ops that only make or move floats."""

Compute = Callable[[Call], list[torch.Tensor] | None]


def fold_constants(
    program: Program, compute: Compute | None, max_elements: float = MAX_ELEMENTS
) -> Program:
    """The results of the calls that it drops become constants. The program must be specialised.

    PyTorch's rounding differs between machines, so a call that may round goes to `compute` first.
    """
    kept = []
    for call in program.calls:
        if call.op is WRITE_VIEW and _can_fold_write(call, max_elements):
            _fold_write(call)
        elif _can_fold(call, max_elements):
            results = compute(call) if compute and _may_round(call) else None
            for var, t in zip(call.results, results or _in_pytorch(call)):
                var.constant, var.call = t.to(var.dtype), None
        else:
            kept.append(call)
    return Program(program.inputs, kept, program.outputs).pruned()


def _can_fold(call: Call, max_elements: float) -> bool:
    op = call.op
    if isinstance(op, Builtin) or op.namespace != "aten" or call.written:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags or op.overloadpacket in _UNINITIALISED:
        return False
    read = call.operands[op.overloadpacket in _SHAPE_ONLY :]
    small = op.is_view or all(it.size <= max_elements for it in call.results)
    tracked = any(it.requires_grad for it in call.results)
    return small and not tracked and all(it.constant is not None for it in read)


def _may_round(call: Call) -> bool:
    exact = call.op.is_view or call.op.overloadpacket in _SAME_EVERYWHERE
    return not exact and any(it.dtype.is_floating_point for it in call.results)


def _in_pytorch(call: Call) -> list[torch.Tensor]:
    args = map_vars(
        lambda it: (
            torch.zeros((), dtype=it.dtype, device="cpu").expand(it.shape)
            if it.constant is None
            else it.constant
        ),
        for_cpu(call.args),
    )
    return results_of(invoke(call.op, call.op, args), args, ())


def _can_fold_write(call: Call, max_elements: float) -> bool:
    (result,), x = call.results, call.args["x"]
    known = all(it.constant is not None for it in (x, *call.args["values"]))
    if not known or result.requires_grad or result.size > max_elements:
        return False
    return all((it := footprint_of(x, views)) and not it.repeats for views in call.args["views"])


def _fold_write(call: Call) -> None:
    (result,), x = call.results, call.args["x"]
    t = x.constant.clone(memory_format=torch.contiguous_format)
    for value, views in zip(call.args["values"], call.args["views"]):
        reduce(lambda source, view: view(source), views, t).copy_(value.constant)
    result.constant, result.call = t, None
