"""Computes only the rows that are read.

A classifier often reads one position of a sequence, and a sampler the last. The calls before such a
slice that treat each row alone then run on those rows only, back to the first that mixes them.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from graph.torch.ir.program import Call, Program, Var, leaves_of
from graph.torch.ir.schemas import aten, by_name
from graph.torch.rewrites.matching import op_of
from graph.torch.rewrites.simplify import permutation


class _Rows(NamedTuple):
    axis: int
    start: int
    length: int

    def of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], self.length, *shape[self.axis + 1 :])


_Needs = dict[str, _Rows]
"""By argument, the rows of it that a call reads. It reads the whole of any other."""


def narrowed(program: Program) -> Program:
    read: dict[Var, _Rows | None] = dict.fromkeys(program.outputs)  # None stands for all of it
    needs: dict[Call, _Needs] = {}
    given: dict[Var, _Rows] = {}
    for call in reversed(program.calls):
        rows = read.get(call.results[0]) if len(call.results) == 1 else None
        if rows and (found := _row_by_row(call, rows)):
            needs[call], given[call.results[0]] = found, rows
        elif found := _sliced(call):
            needs[call] = found
        for name, item in call.args.items():
            for var in [it for it in leaves_of(item) if isinstance(it, Var)]:
                wanted = found.get(name) if call in needs else None
                read[var] = wanted if read.get(var, wanted) == wanted else None
    return _rebuilt(program, needs, given) if given else program


def _sliced(call: Call) -> _Needs:
    """For a slice that keeps at most half. A larger one would not pay for its copies."""
    args, op = call.args, op_of(call.results[0]) if call.results else None
    if op not in (aten.select, aten.slice):
        return {}
    x = args["self"]
    axis = args["dim"] % x.ndim
    everything = range(x.shape[axis])
    if op is aten.select:
        rows = _Rows(axis, everything[args["index"]], 1)
    else:
        kept = everything[args["start"] : args["end"]]
        rows = _Rows(axis, kept.start, len(kept) if args["step"] == 1 else 0)
    return {"self": rows} if x.size and 0 < 2 * rows.length <= len(everything) else {}


def _row_by_row(call: Call, rows: _Rows) -> _Needs:
    """What the call needs for these rows of its result. Nothing if it mixes them."""
    result, args = call.results[0], call.args
    op, back = op_of(result), rows.axis - result.ndim
    if axes := permutation(result):
        return {"self": rows._replace(axis=axes[rows.axis])}
    if op in (aten.view, aten.reshape):
        old, here = args["self"].shape, (prod(result.shape[: rows.axis]), result.shape[back])
        same = [axis for axis, n in enumerate(old) if (prod(old[:axis]), n) == here]
        is_cast = args["self"].dtype != result.dtype or "dtype" in args
        return {"self": rows._replace(axis=same[0])} if same and not is_cast else {}
    if op is aten.linear and args["weight"].ndim == 2 and back < -1:
        names = ["input", "bias"]
    elif op in (aten.layer_norm, aten.rms_norm) and back < -len(args["normalized_shape"]):
        names = ["input"]
    elif op is aten.scaled_dot_product_attention and back == -2 and not args["is_causal"]:
        names = ["query", "attn_mask"]
    elif op is aten.dropout or (op and _is_pointwise(call.op)):
        names = [*args]
    else:
        return {}
    return {
        name: rows._replace(axis=x.ndim + back)
        for name in names
        if isinstance(x := args[name], Var) and x.ndim >= -back and x.shape[back] > 1
    }


def _is_pointwise(op: Any) -> bool:
    return op.namespace == "aten" and torch.Tag.pointwise in op.tags


def _rebuilt(program: Program, needs: dict[Call, _Needs], given: dict[Var, _Rows]) -> Program:
    """The variables in `given` give way to ones that hold only their rows."""
    calls: list[Call] = []
    parts: dict[Var, Var] = {}

    def part(x: Var, rows: _Rows, reader: Call) -> Var:
        if x in parts:
            return parts[x]
        op, result = aten.slice.Tensor, Var(rows.of(x.shape), x.dtype, x.requires_grad)
        args = by_name(op, (x, rows.axis, rows.start, rows.start + rows.length), {})
        calls.append(Call(op, args, [result], reader.place))
        return result

    for call in program.calls:
        if call not in needs or (call.results[0] not in given and call.args["self"] not in given):
            calls.append(call)
            continue
        (result,), args = call.results, dict(call.args)
        args.update({name: part(args[name], rows, call) for name, rows in needs[call].items()})
        if rows := given.get(result):
            whole, result = result, replace(result, shape=rows.of(result.shape))
            parts[whole] = result
            args.update({name: [*result.shape] for name in ("size", "shape") if name in args})
        else:
            args.update({"index": 0} if "index" in args else {"start": 0, "end": None})
        calls.append(Call(call.op, args, [result], call.place))
    return Program(program.inputs, calls, program.outputs)
