"""Replaces what a pattern matches, where that changes neither a value nor a gradient."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph.torch.ir.program import Builtin, Call, Program, Var, leaves_of
from graph.torch.ir.schemas import aten, by_name
from graph.torch.rewrites.matching import Match, Pattern, op_of
from graph.torch.tensors.dtypes import computed_in


class Emitter:
    """Collects the calls that take the place of a match."""

    def __init__(self, root: Var) -> None:
        self.root, self.calls = root, list[Call]()

    def __call__(
        self, op: Any, *args: Any, shape: Any = None, dtype: Any = None, **options: Any
    ) -> Var:
        """By default the result has the operands' broadcast shape, and the dtype of the root."""
        named = options if isinstance(op, Builtin) else by_name(op, args, options)
        operands = [it for it in leaves_of(named) if isinstance(it, Var)]
        shape = np.broadcast_shapes(*[it.shape for it in operands]) if shape is None else shape
        result = Var(tuple(shape), dtype or self.root.dtype)
        result.requires_grad = self.root.requires_grad and _would_track(result, operands)
        assert self.root.call is not None
        self.calls.append(Call(op, named, [result], self.root.call.place))
        return result

    def reshape(self, x: Var, shape: Sequence[int]) -> Var:
        return self(aten.reshape.default, x, [*shape], shape=shape, dtype=x.dtype)

    def expand(self, x: Var, shape: Sequence[int]) -> Var:
        return self(aten.expand.default, x, [*shape], shape=shape, dtype=x.dtype)

    def permute(self, x: Var, axes: Sequence[int]) -> Var:
        return self(aten.permute.default, x, [*axes], shape=[x.shape[it] for it in axes])


Replacement = Callable[[Match, Emitter], Var | None]
_PATTERNS: dict[Any, list[tuple[Pattern, Replacement]]] = {}


def replaces(pattern: Pattern, *last_ops: Any) -> Callable[[Replacement], Replacement]:
    """The pattern is tried on each result of `last_ops`. The function gives the result of the last
    call that it emits, or None if the match will not do."""

    def register(replacement: Replacement) -> Replacement:
        for op in last_ops:
            _PATTERNS.setdefault(op, []).append((pattern, replacement))
        return replacement

    return register


def replace_patterns(program: Program) -> Program | None:
    """None if nothing matches."""
    readers = Counter([*program.outputs, *[it for call in program.calls for it in call.operands]])
    calls: list[Call] = []
    dropped: set[Call] = set()
    for call in program.calls:
        old, new = _replacement(call.results[0], readers) if call.results else ((), ())
        readers.subtract([var for it in old for var in it.operands])
        readers.update([var for it in new for var in it.operands])
        dropped.update(old)
        calls += new or [call]
    kept = [call for call in calls if call not in dropped]
    return Program(program.inputs, kept, program.outputs) if dropped else None


def _replacement(root: Var, readers: Counter[Var]) -> tuple[set[Call], list[Call]]:
    """The calls to drop, and those that give `root` in their place."""
    is_float = root.dtype.is_floating_point and root.size
    for pattern, replacement in _PATTERNS.get(op_of(root), ()) if is_float else ():
        for found in pattern.match(root, Match(root)):
            old, emit = set(found.calls), Emitter(root)
            if root.call not in old or not _is_private(old, root, readers):
                continue
            result = replacement(found, emit)
            if result is None or result.shape != root.shape:
                continue
            inner = {var for call in old for var in call.results}
            if all(inner.isdisjoint(call.operands) for call in emit.calls):
                last = emit.calls.pop()
                return old, [*emit.calls, Call(last.op, last.args, [root], last.place)]
    return set(), []


def _is_private(calls: set[Call], root: Var, readers: Counter[Var]) -> bool:
    """Whether nothing else reads what the calls give on the way to `root`, and whether autograd,
    checkpoints and the dtype of the arithmetic are the same all through them."""
    assert root.call is not None
    inside = Counter([var for call in calls for var in call.operands])
    return all(
        (var is root or readers[var] == inside[var])
        and var.dtype in (root.dtype, computed_in(root.dtype))
        and call.place.checkpoints == root.call.place.checkpoints
        and (not root.requires_grad or var.requires_grad == _would_track(var, call.operands))
        for call in calls
        for var in call.results
    )


def _would_track(result: Var, operands: Sequence[Var]) -> bool:
    return result.dtype.is_floating_point and any(it.requires_grad for it in operands)
