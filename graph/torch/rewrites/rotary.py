"""Rotary position embedding on tables of cosines and sines that the program makes itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graph.torch.ir.program import Builtin, Var
from graph.torch.ir.schemas import aten
from graph.torch.rewrites.matching import Match, Named, Op, Pattern, Tensor, op_of
from graph.torch.rewrites.replacing import Emitter, replaces

ROTATE_HALVES = Builtin("rotate_halves")
"""(x, tables): the tables are a cosine and a sine for each half of the last axis."""


class _Half(Pattern):
    """The first or the second half of the last axis of x."""

    def __init__(self, index: int) -> None:
        self.index = index

    def match(self, item: Any, found: Match) -> Iterator[Match]:
        op = op_of(item)
        if op not in (aten.slice, aten.chunk, aten.split, aten.split_with_sizes):
            return
        args, parts = item.call.args, item.call.results
        if item.shape[-1] * 2 != (width := args["self"].shape[-1]):
            return
        if op is aten.slice:
            kept = range(width)[args["start"] : args["end"] : args["step"]]
            start = kept.start if kept.step == 1 else None
        else:
            start = sum(it.shape[-1] for it in parts[: parts.index(item)])
        if start == self.index * width // 2:
            yield from x.match(args["self"], found.extended([item.call]))


x, first, second = Tensor("x"), _Half(0), _Half(1)
cos, sin = (Tensor(name, lambda it: it.ndim and not it.requires_grad) for name in ("cos", "sin"))


def _joined(*halves: Pattern) -> Pattern:
    return Op(aten.cat, tensors=[*halves], dim=Named("dim"))


@replaces(x * cos + _joined(-second, first) * sin, aten.add)
def with_whole_tables(found: Match, emit: Emitter) -> Var | None:
    width, tables = found["x"].shape[-1], (found["cos"], found["sin"])
    if any(it.shape[-1] != width for it in tables):
        return None
    halves = [
        emit(aten.slice.Tensor, it, -1, at, at + width // 2, shape=(*it.shape[:-1], width // 2))
        for at in (0, width // 2)
        for it in tables
    ]
    return _rotated(found, emit, halves)


@replaces(_joined(first * cos - second * sin, second * cos + first * sin), aten.cat)
def with_half_tables(found: Match, emit: Emitter) -> Var | None:
    return _rotated(found, emit, [found["cos"], found["sin"]] * 2)


def _rotated(found: Match, emit: Emitter, tables: list[Var]) -> Var | None:
    x = found["x"]
    if found["dim"] % x.ndim != x.ndim - 1:
        return None
    return emit(ROTATE_HALVES, x=x, tables=tables, shape=x.shape)
