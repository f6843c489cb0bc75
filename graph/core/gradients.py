"""Sums the gradients that reach one value, in the order that they arrive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from graph.core.context import Context
from graph.engines.dtypes import compute_type, is_narrow, widened
from graph.engines.tensor import Spec, Tensor


class SparseGradient(ABC):
    """A gradient that is zero in most places, such as a slice's or an embedding's. Many of them
    share one dense tensor, where each would otherwise fill its own with zeros."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def add_to(self, ctx: Context, total: Tensor) -> None:
        """Adds itself, in place, to a contiguous tensor of its shape. A `ViewGradient` takes any
        float dtype there, and the others need their compute dtype."""


_Part = TypeVar("_Part", bound=SparseGradient)


class ViewGradient(SparseGradient):
    """`grad` in the view `select(total)`. If that view is one unbroken range of a single axis,
    `span` is (axis, start, stop)."""

    def __init__(
        self,
        spec: Spec,
        grad: Tensor,
        select: Callable[[Tensor], Tensor],
        span: tuple[int, int, int] | None,
    ) -> None:
        super().__init__(spec)
        self.grad, self.select, self.span = grad, select, span

    def add_to(self, ctx: Context, total: Tensor) -> None:
        view = self.select(total)
        ctx.map("add", view, view, self.grad)


def _exact_cover(parts: Sequence[SparseGradient]) -> list[ViewGradient]:
    """The parts, if they are views that cover every element exactly once."""
    views = [part for part in parts if isinstance(part, ViewGradient) and part.span]
    if len(views) < len(parts):
        return []
    spans = sorted(view.span for view in views if view.span)
    axis, reached = spans[0][0], 0
    for span in spans:
        if span[:2] != (axis, reached):
            return []
        reached = span[2]
    return views if reached == parts[0].spec.shape[axis] else []


class GradientSums:
    """The gradients of a backward pass that have yet to be used, by slot.

    A sum of narrow gradients is kept in their compute dtype. Its last term waits until the sum is
    taken, so that one launch adds it and rounds.
    """

    def __init__(self) -> None:
        self._dense: dict[int, Tensor] = {}
        self._last: dict[int, Tensor] = {}
        self._parts: dict[int, list[SparseGradient]] = {}

    def add(self, ctx: Context, slot: int, grad: Tensor | SparseGradient) -> None:
        if not isinstance(grad, Tensor):
            self._parts.setdefault(slot, []).append(grad)
        elif (earlier := self._dense.get(slot)) is None:
            self._dense[slot] = grad
        elif is_narrow(grad.dtype):
            self._dense[slot], self._last[slot] = self._summed(ctx, slot, rounds=False), grad
        else:
            self._dense[slot] = ctx.map("add", ctx.empty(grad.shape, grad.dtype), earlier, grad)

    def _summed(self, ctx: Context, slot: int, rounds: bool) -> Any:
        """Removes the slot's dense gradients, and gives their sum or None."""
        dense, last = self._dense.pop(slot, None), self._last.pop(slot, None)
        if last is None:
            return dense
        dtype = last.dtype if rounds else compute_type(last.dtype)
        return ctx.map("add", ctx.empty(last.shape, dtype), dense, last)

    def take(self, ctx: Context, slot: int) -> Tensor | None:
        dense = self._summed(ctx, slot, rounds=slot not in self._parts)
        if slot not in self._parts:
            return dense
        return densify(ctx, self._parts.pop(slot), dense)

    def only_parts(self, slot: int, kind: type[_Part]) -> list[_Part]:
        """Removes and gives the slot's gradients if they are all of this kind, and else none."""
        parts = [part for part in self._parts.get(slot, ()) if isinstance(part, kind)]
        if not parts or slot in self._dense or len(parts) < len(self._parts[slot]):
            return []
        del self._parts[slot]
        return parts

    def add_into(self, ctx: Context, slot: int, total: Tensor) -> None:
        """Like `take`, but adds the gradient to a contiguous tensor of its compute dtype."""
        if (dense := self._summed(ctx, slot, rounds=False)) is not None:
            ctx.map("add", total, total, dense)
        for part in self._parts.pop(slot, ()):
            part.add_to(ctx, total)

    def clear(self) -> None:
        self._dense.clear()
        self._last.clear()
        self._parts.clear()


def densify(
    ctx: Context, parts: Sequence[SparseGradient], dense: Tensor | None = None, zero: float = 0.0
) -> Tensor:
    shape, dtype = parts[0].spec
    if dense is None and (views := _exact_cover(parts)):
        total = ctx.empty(shape, dtype)
        for view in views:
            ctx.copy(view.select(total), view.grad)
        return total
    adds_once = dense is None and len(parts) == 1 and isinstance(parts[0], ViewGradient)
    # It starts as a copy, since other gradients may share `dense`.
    total = ctx.empty(shape, dtype if adds_once else widened(dtype))
    ctx.copy(total, zero if dense is None else dense)
    for part in parts:
        part.add_to(ctx, total)
    return ctx.cast(total, dtype)
