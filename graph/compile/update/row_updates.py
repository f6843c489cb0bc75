"""Updates only the rows of a table that a step looked up, with the bits of a dense update."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from graph.compile.record.tracer import Tracer
from graph.core.context import Context
from graph.core.parameter import Parameter
from graph.core.rows import RowGradients, as_one_table, for_each_column, sum_rows
from graph.core.state import State
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT64, INT64
from graph.engines.launch import Launch
from graph.engines.modes import CumulateKind
from graph.engines.program import single
from graph.engines.tensor import Spec, Tensor
from graph.engines.update_definitions import launch_now

_NORM = "gradient norm"
# Sorting ids and moving their rows costs as much as a dense update of about this many rows each.
_ROWS_PER_ID = 4


class Rows(Tensor):
    """A table's gradient with one row for each lookup. `ids` names those rows, in rising order. The
    last of equal ids has their sum, and the others have no gradient."""

    __slots__ = ("ids",)
    ids: Tensor


def coalesced(
    takes_rows: Callable[[Parameter], bool], ctx: Context, parts: list[RowGradients], p: Parameter
) -> Rows | None:
    """None if a dense gradient is quicker, or if the step needs one."""
    count = sum(part.ids.size for part in parts)
    if not (0 < count * _ROWS_PER_ID <= p.shape[0] and takes_rows(p)):
        return None
    assert isinstance(ctx.engine, Tracer)
    start = len(ctx.engine.instructions)
    rows = _by_sorted_ids(ctx, parts, count, p)
    for it in ctx.engine.instructions[start:]:
        it.checked = True  # forward has checked the ids, and the other indices are places
    return rows


def _by_sorted_ids(ctx: Context, parts: list[RowGradients], count: int, p: Parameter) -> Rows:
    """The same sums as for the whole table, in a table of `count` rows and one for padding."""
    ids, spans, start = ctx.empty((count,), INT64), [], 0
    for part in parts:
        spans.append((start, part.ids.size))
        ctx.copy(ids.narrow(0, *spans[-1]), part.ids)
        start += part.ids.size
    in_order, places = _sorted(ctx, ids)
    spec, moved = Spec((count + 1, p.shape[1]), p.dtype), []
    for part, span in zip(parts, spans):
        own = places.narrow(0, *span)
        if part.padding is not None:
            pads = ctx.map("equal", ctx.empty(*own.spec), part.ids, part.padding)
            own = ctx.map("where", ctx.empty(*own.spec), pads, count, own)
        moved.append(RowGradients(spec, own, part.rows, None))
    sums = sum_rows(ctx, moved, p).narrow(0, 0, count)
    rows = Rows(sums.buffer, sums.offset, sums.shape, sums.strides, sums.dtype)
    rows.ids = in_order
    return rows


def _sorted(ctx: Context, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The ids in rising order, and for each as it was given, the last place that it has there."""
    n = ids.size
    order, in_order, left, before, places = [ctx.empty((1, n, 1), INT64) for _ in range(5)]
    ids = ctx.reshape(ids, (1, n, 1))
    ctx.launch("sort", (order,), (ids,), (False, False))
    ctx.launch("gather", (in_order,), (order, ids), ())
    neighbours = in_order.narrow(1, 0, n - 1), in_order.narrow(1, 1, n - 1)
    same = ctx.map("equal", ctx.empty((1, n - 1, 1), INT64), *neighbours)
    # It counts from the end, and starts again at each new id.
    ones = ctx.full((), INT64, 1).broadcast((1, n, 1))
    ctx.launch("cumulate", (left,), (ones, same), (CumulateKind.SUM, True))
    ctx.launch("arange", (ctx.reshape(before, (n,)),), (), (-1, 1))
    last = ctx.map("add", ctx.empty((1, n, 1), INT64), before, left)
    ctx.launch("scatter", (places,), (order, last), (False,))
    return ctx.reshape(in_order, (n,)), ctx.reshape(places, (n,))


class Gathered:
    """Copies of the rows that were looked up, on which an optimizer's own rule runs between the
    `gathers` and the `scatters`. A repeated row is written last from the copy that had its sum."""

    def __init__(self, engine: Engine, storage: Engine) -> None:
        self._engine, self._storage = engine, storage
        self._copies: dict[State, Tensor] = {}
        self.gathers: list[Launch] = []
        self.scatters: list[Launch] = []

    def add(self, grad: Rows, states: Iterable[State], label: str) -> None:
        indices = for_each_column(grad.ids, grad)
        launch = partial(Launch, label=label, checked=True)
        for state in states:
            table = as_one_table(state.on(self._storage))
            self._copies[state] = self._engine.memory.empty(grad.shape, table.dtype, label)
            copy = as_one_table(self._copies[state])
            self.gathers.append(launch("gather", (copy,), (indices, table)))
            self.scatters.append(launch("scatter", (table,), (indices, copy), (False,)))

    def tensor_of(self, state: State) -> Tensor:
        """What the rule updates: the copy if there is one, and otherwise the state itself."""
        return self._copies.get(state) or state.on(self._storage)


def squared_norm(engine: Engine, grads: Mapping[Parameter, Tensor]) -> Tensor:
    """It has the bits that it would have if all the gradients were dense."""
    total = engine.memory.empty((), FLOAT64, _NORM)
    ids = [it.ids if isinstance(it, Rows) else None for it in grads.values()]
    if any(ids) and engine.supports("sum_row_squares", FLOAT64):
        ins = [t for pair in zip(grads.values(), ids) for t in pair]
        engine.launch("sum_row_squares", (total,), ins, ())
    else:
        ins = [_dense(engine, p, it) if isinstance(it, Rows) else it for p, it in grads.items()]
        launch_now(engine, Launch("sum_squares", (total,), ins, (), _NORM))
    return total


def _dense(engine: Engine, p: Parameter, grad: Rows) -> Tensor:
    table = engine.memory.empty(p.shape, grad.dtype, _NORM)
    engine.launch("map", (table,), (), (single(None, table.dtype, (0,)),))
    ins = for_each_column(grad.ids, table), as_one_table(grad)
    engine.launch("scatter", (as_one_table(table),), ins, (False,))
    return table
