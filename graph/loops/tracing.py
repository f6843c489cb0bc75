"""`scan` itself: it calls the user's body on placeholders, and makes one node of what that gave."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graph import ops
from graph.core.context import Context
from graph.core.leaves import Placeholder, apply, as_value, outputs_of
from graph.core.op import Op
from graph.core.value import Literal, Size, Value, open_checkpoints
from graph.engines.dtypes import INT64
from graph.engines.errors import GraphError
from graph.engines.tensor import Shape, Spec, Tensor
from graph.loops.body import BodyGraph, copies
from graph.loops.op import Scan
from graph.ops.arguments import check_bool, check_int
from graph.ops.common import axis_of
from graph.ops.view import Transpose


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    axis: int = 0,
    *,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = body(carry, x)` for each slice `x` of `xs` along `axis`, and returns the
    last carry and the ys, stacked along that axis. `body` is called once, on symbolic values.

    The carry, `xs` and `y` may each be None, or tuples and dicts of values. With no `xs`, `length`
    gives the count. With `reverse` it starts at the last slice, and the ys keep the order of `xs`.

    The carry keeps its shape, and its dtype widens if the body returns a wider one. Each iteration
    has its own dropout masks and draws. A body cannot update running statistics. A custom node in a
    body needs `infer`, and makes the loop run in Python, where it would otherwise run in C.
    """
    axis, reverse = check_int(axis, "scan: axis"), check_bool(reverse, "scan: reverse")
    if not callable(body):
        raise GraphError(f"scan: the body is a function of (carry, x), not {body!r}")
    initial = [as_value(it, "scan") for it in _leaves(carry)]
    sequences = [_moved(as_value(it, "scan"), axis, 0) for it in _leaves(xs)]
    if length is not None:
        if not isinstance(length, Size) and check_int(length, "scan: length") < 0:
            raise GraphError(f"scan: length must be 0 or more, not {length}")
        sequences.append(ops.arange(length))
    if not sequences:
        raise GraphError("scan: give xs or a length")

    start = Literal(None).serial
    carry_in: list[Value] = [Placeholder("the carry of a scan") for _ in initial]
    slices: list[Value] = [Placeholder("the x of a scan") for _ in sequences]
    token = open_checkpoints.set(())  # those that are open hold the whole loop
    try:
        returned = body(_like(carry, iter(carry_in)), _like(xs, iter(slices)))
    finally:
        open_checkpoints.reset(token)
    carry_out, y = _checked(returned, carry)
    results = [as_value(it, "scan") for it in _leaves((carry_out, y))]
    if not results:
        raise GraphError("scan: the body returned neither a carry nor a y")

    nodes, captured = _split(results, start, carry_in + slices)
    sources = dict.fromkeys([it.op.random_source for it in nodes if it.op and it.op.random])
    if sources:
        keys = apply(_Keys(any(op.draws for op in sources)), sequences[0])
        keys.scope = None  # each random op follows the mode of its own module
        sequences.append(keys)
        slices.append(Placeholder("the key of a scan"))
    outer: list[Value] = [Placeholder(value.name) for value in captured]
    results = copies(results, nodes, dict(zip(map(id, captured), outer)))
    graph = BodyGraph(carry_in, slices, outer, results, {op: i for i, op in enumerate(sources)})
    outputs = outputs_of(apply(Scan(graph, reverse), *initial, *sequences, *captured))
    ys = [_moved(it, 0, axis) for it in outputs[len(initial) :]]
    return _like(carry, iter(outputs)), _like(y, iter(ys))


def _split(
    results: Sequence[Value], start: int, placeholders: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """The nodes that the body made, in order, and the outer values that they read."""
    seen = set(map(id, placeholders))
    nodes, captured, pending = [], [], list(results)
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, Literal):
            continue
        seen.add(id(value))
        if value.op is None or value.serial < start:
            captured.append(value)
        else:
            nodes.append(value)
            pending += value.inputs
    nodes.sort(key=lambda it: it.serial)
    # In order of use, which is how a file tells apart parameters that share a name.
    reads = dict.fromkeys(map(id, [*(x for node in nodes for x in node.inputs), *results]))
    order = {read: at for at, read in enumerate(reads)}
    return nodes, sorted(captured, key=lambda it: order[id(it)])


def _checked(returned: Any, carry: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise GraphError(f"scan: the body must return a pair (carry, y), not {returned!r}")
    if _outline(returned[0]) != _outline(carry):
        raise GraphError(
            f"scan: the carry is {_outline(carry)}, but the body returned {_outline(returned[0])} "
            "in its place"
        )
    return returned[0], returned[1]


def _parts(item: Any) -> list[Any] | None:
    """What a container holds. None for a value or an array, which a list of numbers is too."""
    if isinstance(item, dict):
        return [item[key] for key in sorted(item, key=repr)]
    if isinstance(item, list) and item and all(map(_is_numbers, item)):
        return None
    return [] if item is None else [*item] if isinstance(item, tuple | list) else None


def _is_numbers(item: Any) -> bool:
    if isinstance(item, list):
        return all(map(_is_numbers, item))
    return isinstance(item, int | float | np.generic)


def _leaves(item: Any) -> list[Any]:
    parts = _parts(item)
    return [item] if parts is None else [leaf for part in parts for leaf in _leaves(part)]


def _like(item: Any, leaves: Iterator[Value]) -> Any:
    """The containers of `item`, around other leaves."""
    if (parts := _parts(item)) is None:
        return next(leaves)
    parts = [_like(part, leaves) for part in parts]
    if isinstance(item, dict):
        found = dict(zip(sorted(item, key=repr), parts))
        return {key: found[key] for key in item}
    return None if item is None else getattr(item, "_make", type(item))(parts)


def _outline(item: Any) -> str:
    if item is None or (parts := _parts(item)) is None:
        return "None" if item is None else "a value"
    if isinstance(item, dict):
        entries = [f"{key!r}: {_outline(item[key])}" for key in sorted(item, key=repr)]
        return f"{{{', '.join(entries)}}}"
    return f"({', '.join(map(_outline, parts))})"


class _MoveAxis(Transpose):
    name = "scan"

    def order(self, shape: Shape) -> list[int]:
        source, destination = (axis_of(axis, shape) for axis in self.axes or ())
        order = [axis for axis in range(len(shape)) if axis != source]
        order.insert(destination, source)
        return order


def _moved(x: Value, source: int, destination: int) -> Value:
    return x if source == destination else apply(_MoveAxis((source, destination)), x)


class _Keys(Op):
    """A (seed, counter) for each iteration, drawn from the step's own."""

    name = "scan_keys"
    differentiable, random = False, True

    def __init__(self, draws: bool) -> None:
        self.draws = draws

    def infer(self, xs: Tensor) -> Spec:
        return Spec((xs.shape[axis_of(0, xs.shape)], 2), INT64)

    def forward(self, ctx: Context, xs: Tensor) -> Tensor:
        if ctx.key is None:
            return ctx.full(*ctx.spec, 0)
        keys = ctx.output()
        ctx.launch("random_bits", (keys,), (ctx.key,), (ctx.stream,))
        return keys
