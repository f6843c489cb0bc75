"""bfloat16 for an op that knows only float32.

Its narrow operands are widened, it runs as it would on float32, and each float result is rounded
once, unless a wider operand took part. Whatever it saves of those operands and results is pinned in
its narrow form, and widened again for backward, so the copies last only as long as the node runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graph.engines.dtypes import BOOL, compute_type, is_narrow
from graph.engines.tensor import Shape, Tensor, row_major

Cast = Callable[[Tensor, np.dtype], Tensor]


class _View(NamedTuple):
    """Where a saved tensor lay in a widened copy."""

    offset: int
    shape: Shape
    strides: Shape


def is_narrow_tensor(item: Any) -> bool:
    return isinstance(item, Tensor) and is_narrow(item.dtype)


def widening_casts(op: Any, operands: Sequence[Any]) -> dict[int, np.dtype]:
    """`op.casts`, after every narrow operand is widened but those that the op updates."""
    updated = getattr(op, "mutable", ())
    casts = {
        position: compute_type(t.dtype)
        for position, t in enumerate(operands)
        if is_narrow(getattr(t, "dtype", BOOL)) and position not in updated
    }
    wide = [
        Tensor(None, 0, t.shape, row_major(t.shape), casts[position]) if position in casts else t
        for position, t in enumerate(operands)
    ]
    return casts | op.casts(wide)


def widen(cast: Cast, items: Any) -> Any:
    """A tensor, or a tuple of tensors and Nones, with the narrow ones widened."""
    if isinstance(items, tuple):
        return tuple([widen(cast, item) for item in items])
    return cast(items, compute_type(items.dtype)) if is_narrow_tensor(items) else items


def round_results(cast: Cast, results: Sequence[Any], dtype: np.dtype) -> list[Any]:
    """The results, with those of a narrow `dtype`'s compute dtype rounded to it."""
    rounds = compute_type(dtype) if is_narrow(dtype) else None
    return [cast(t, dtype) if isinstance(t, Tensor) and t.dtype == rounds else t for t in results]


def narrow_saves(
    saves: Sequence[Any], wide: Sequence[Any], narrow: Sequence[Any], keep: Callable[[Any], Any]
) -> list[Any]:
    """What to pin in place of `saves`. Each of the `wide` tensors that is a copy of its partner in
    `narrow` gives way to `keep` of that partner. The last item says how to undo that."""
    partners = {
        id(copy.buffer): t
        for copy, t in zip(wide, narrow)
        if is_narrow_tensor(t) and copy.dtype == compute_type(t.dtype)
        if copy.offset == 0 and copy.contiguous
    }
    pinned, views = list(saves), {}
    for position, item in enumerate(saves):
        partner = partners.get(id(item.buffer)) if isinstance(item, Tensor) else None
        if partner is not None and _last_element(item) < partner.size:
            pinned[position] = keep(partner)
            views[position] = _View(item.offset, item.shape, item.strides)
    return [*pinned, views]


def widen_saves(cast: Cast, pinned: Sequence[Any]) -> tuple[Any, ...]:
    """The saves again, from what `narrow_saves` gave."""
    *saves, views = pinned
    for position, view in views.items():
        copy = widen(cast, saves[position])
        saves[position] = Tensor(copy.buffer, view.offset, view.shape, view.strides, copy.dtype)
    return tuple(saves)


def _last_element(t: Tensor) -> int:
    """Its highest offset in its buffer."""
    return t.offset + sum((n - 1) * max(stride, 0) for n, stride in zip(t.shape, t.strides))
